#!/bin/sh
# Four forms of the AIS loss, on observations with 16 useless numbers. Run it from the root of a clone; any arguments
# go to `sb3-ais benchmark`.
set -e
for noise in white=0 drifting=0.95; do
    wrapper="env_wrapper=[{benchmarks.distractors.Distractors: {persistence: ${noise#*=}}}]"
    for form in observation:ais_lambda=0.5 z:policy_kwargs.ais_target=z reward:ais_lambda=1 off:ais_coef=0; do
        PYTHONPATH=. sb3-ais benchmark --conf-dir benchmarks/defaults -n 80000 --seeds 100 200 300 --eval-episodes 50 \
            --envs popgym-RepeatPreviousEasy-v0 CartPoleNoVel-v1 --window 50 \
            --variant "${noise%=*}_${form%:*}" algo=ais_ppo n_envs=8 "$wrapper" "${form#*:}" "$@"
    done
done

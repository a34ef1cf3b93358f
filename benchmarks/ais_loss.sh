#!/bin/sh
# The defaults with and without the AIS loss, on 8 envs: the steps to a return, and then the return after 50,000 steps.
# Run it from the root of a clone; any arguments go to `sb3-ais benchmark`.
set -e
export PYTHONPATH=.
sweep="sb3-ais benchmark --gym-packages benchmarks.tasks --conf-dir benchmarks/defaults --seeds 100 200 300 --window 50"
# What tune.py finds best without the loss, for continuous and for discrete actions, apart from the step size
tuned() {
    case $1 in
    *Hopper* | *Pendulum*) echo clip_range=0.16 vf_coef=1.4 ;;
    *) echo n_steps=32 gae_lambda=0.85 clip_range=0.13 barrier_coef=0.003 ent_coef=0.002 vf_coef=0.29 ;;
    esac
}
tasks() { python -c "from benchmarks.tasks import *; print(*$1, sep='\n')"; }

tasks "(f'{task} {target}' for task, target in MEMORY_BOUND.items())" | while read -r task target; do
    $sweep --envs "$task" -n 400000 --target="$target" --stop-at-target --eval-episodes 1 \
        --variant race algo=ais_ppo n_envs=8 --variant race_same algo=ais_ppo n_envs=8 $(tuned "$task") \
        --variant race_off algo=ais_ppo n_envs=8 ais_coef=0 $(tuned "$task") "$@" </dev/null
done
for task in $(tasks "TEST + [task.id for tasks in TUNING.values() for task in tasks]"); do
    $sweep --envs "$task" -n 50000 --eval-episodes 25 \
        --variant on algo=ais_ppo n_envs=8 --variant off algo=ais_ppo n_envs=8 ais_coef=0 "$@"
done

#!/bin/sh
# The algorithms that learn from replay, with their defaults on one env, beside SB3's SAC and AISPPO.
# Run it from the root of a clone; any arguments go to `sb3-ais benchmark`.
set -e
export PYTHONPATH=.
sweep="sb3-ais benchmark --gym-packages benchmarks.tasks --seeds 100 200 300"
ours="$sweep --conf-dir benchmarks/defaults"

$ours --envs bench/PendulumAngle-v0 --algos ais_sac -n 5000 --eval-episodes 100 "$@"
$ours --envs bench/PendulumVelocity-v0 --algos ais_sac -n 6000 --eval-episodes 100 "$@"

# A task, and a return to reach as the mean of so many training episodes
while read -r task target window; do
    $ours --envs "bench/$task-v0" --algos ais_sac ais_ppo -n 50000 --eval-episodes 20 --target="$target" \
        --window "$window" "$@" </dev/null
    $sweep --conf-dir benchmarks/stock --envs "bench/$task-v0" --algos sac --eval-episodes 20 --window 20 "$@" </dev/null
done <<END
HopperPositions 500 20
HalfCheetahPositions 2000 3
Walker2dPositions 500 20
HalfCheetahDropped 500 3
END

while read -r task target; do
    race="$ours --envs popgym-$task-v0 --target=$target --window 50 --stop-at-target --eval-episodes 100"
    $race --algos ais_dqn -n 100000 "$@" </dev/null
    $race --algos ais_ppo -n 400000 "$@" </dev/null
done <<END
RepeatPreviousEasy 0.8
RepeatFirstEasy 0.8
MultiarmedBanditEasy 0.2
MineSweeperEasy 0
END

#!/bin/sh
# Defaults against defaults on the test tasks: at 50,000 steps, and then for 25 CPU seconds each. Run it from the root of
# a clone; any arguments go to `sb3-ais benchmark`.
set -e
export PYTHONPATH=.
tasks=$(python -c "from benchmarks.tasks import TEST; print(*TEST)")
sweep="sb3-ais benchmark --gym-packages benchmarks.tasks --envs $tasks --seeds 100 200 300 --eval-episodes 50 --window 20"
$sweep --conf-dir benchmarks/defaults --algos ais_ppo -n 50000 "$@"
$sweep --conf-dir benchmarks/stock --algos ppo ppo_lstm "$@"
$sweep --conf-dir benchmarks/defaults --time-limit 25 --variant timed algo=ais_ppo "$@"
for algo in ppo ppo_lstm; do
    $sweep --conf-dir benchmarks/stock --time-limit 25 --variant timed algo=$algo n_timesteps=1000000000 "$@"
done

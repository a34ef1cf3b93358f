#!/bin/sh
# Defaults against defaults on the test tasks: at 50,000 steps, and then for 25 CPU seconds each. Run it from the root of
# a clone; any arguments go to `sb3-ais benchmark`.
set -e
export PYTHONPATH=.
tasks=$(python -c "from benchmarks.tasks import TEST; print(*TEST)")
sweep="sb3-ais benchmark --gym-packages benchmarks.tasks --envs $tasks --seeds 100 200 300 --eval-episodes 50 --window 20"
$sweep --conf-dir benchmarks/stock --algos ais_ppo ppo ppo_lstm -n 50000 --gym-packages benchmarks.tasks benchmarks.quick_recurrent "$@"
# In one sweep, so that they take turns on a machine whose speed varies
$sweep --conf-dir benchmarks/stock -n 1000000000 --time-limit 25 "$@" \
    --variant timed algo=ais_ppo --variant timed algo=ppo --variant timed algo=ppo_lstm

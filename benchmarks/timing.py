"""Timing contenders in turns, so that a machine whose speed swings treats them alike."""

import time

import numpy as np

ROUNDS = 7


def race(contenders, seconds=0.5, rounds=ROUNDS):
    """Call each function in turn for at least ``seconds``. Return each one's calls per second in each round."""
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            start, calls = time.perf_counter(), 0
            while calls == 0 or time.perf_counter() - start < seconds:
                function()
                calls += 1
            rates[name].append(calls / (time.perf_counter() - start))
    return {name: np.array(values) for name, values in rates.items()}


def spread(ratios):
    return {"median": np.median(ratios), "low": ratios.min(), "high": ratios.max()}

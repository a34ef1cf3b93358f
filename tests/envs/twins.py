"""Comparing a batched VecEnv with its twin, a ``DummyVecEnv``."""

import numpy as np


def step_both(fast, plain, actions):
    results = fast.step(np.array(actions)), plain.step(np.array(actions))
    for *_, infos in results:
        for info in infos:
            info.get("episode", {}).pop("t", None)
    np.testing.assert_equal(*results)
    for ours, theirs in zip(*(result[:3] for result in results), strict=True):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
    return results[0]

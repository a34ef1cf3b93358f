"""
The reference update suits an accelerator. Tensors on the meta device have shapes but no numbers, so that reading one
fails, as does an operation whose shape depends on them, or one that mixes devices.
"""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_ais import AISPPO, AISActorCritic, backends
from sb3_ais.backends import reference
from sb3_ais.objectives import Term
from tests.toys import ACTION_SPACES, BOX, Masked, Noise, small, vec

META = th.device("meta")
MIXED = spaces.Dict(a=BOX, b=spaces.MultiDiscrete([3, 5]), c=spaces.Box(0, 255, (1, 36, 36), np.uint8))


class Trace(TorchDispatchMode):
    """Lists each operation on the device, with the shapes of its results."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if shapes := [part.shape for part in tree_leaves(result) if isinstance(part, th.Tensor) and part.is_meta]:
            self.operations.append((function, shapes))
        return result


def updates(model, objective=None):
    """The operations of an epoch on each of two rollouts."""
    model.learn(1)
    learner, epochs = model.make_learner(), []
    for seed in range(2):
        model.learn(1, reset_num_timesteps=False)
        epochs.append(list(model.rollout_buffer.epochs(20, 1, np.random.default_rng(seed), META)))
    policy, traces = model.policy.to(META), []
    policy.make_optimizer(list(policy.parameters()), 1e-3)
    learner.objective = objective or learner.objective
    assert backends.select(policy) is reference
    for batches in (epochs[0], *epochs):  # The first builds the optimiser's state
        with Trace() as trace:
            learner.steps(batches, reference)
        traces.append(trace.operations)
    return traces[1:]


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        (AISPPO, lambda: vec(Noise, 3, observation_space=MIXED), {"clip_range_vf": 1}),
        (
            AISPPO,
            lambda: vec(Noise, 3, action_space=ACTION_SPACES[2]),
            {"ipm": "mmd", "policy_kwargs": {"memory": "gru"}},
        ),
        (AISPPO, lambda: vec(Masked, 3, action_space=ACTION_SPACES[4]), {"policy_kwargs": {"ais_target": "z"}}),
        (AISPPO, lambda: gym.make("MiniGrid-Empty-5x5-v0"), {"policy_kwargs": {"enable_critic_lstm": True}}),
        (
            AISActorCritic,
            lambda: vec(Noise, 3, action_space=ACTION_SPACES[5]),
            {"policy_kwargs": {"memory": "legendre"}},
        ),
    ],
)
def test_an_update_reads_nothing_and_has_fixed_shapes(algo, env, options):
    first, second = updates(small(algo, env(), n_steps=10, bptt_steps=4, **options))
    assert len(first) > 100 and first == second


@pytest.mark.parametrize("read", [lambda z: z * z.max().item(), lambda z: z[z > 0]])
def test_the_meta_device_would_notice(read):
    with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta"):
        updates(small(AISPPO, Noise()), lambda summary, _: {"loss": Term(1, read(summary.z).mean())})

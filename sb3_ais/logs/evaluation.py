"""The value of a policy, from logs alone: fitted Q evaluation (Le, Voloshin and Yue, ICML 2019) on its own z."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_ais._checks import number
from sb3_ais.algorithms.base import AISAlgorithm, policy_of
from sb3_ais.data.log import Log
from sb3_ais.logs.summaries import summarise
from sb3_ais.threads import few_threads

#: The most rows of a log to use, and the most features of z and an action
MAX_ROWS, N_FEATURES = 100_000, 512
#: The penalty on the weights, in steps' worth of evidence
RIDGE = 1.0
#: It stops when what is left to add is this share of the value, or after so many steps of the horizon.
PRECISION, MAX_HORIZON = 0.01, 2_000


def _features(z: th.Tensor, codes: list[th.Tensor]) -> list[th.Tensor]:
    """A random ReLU layer on z and each of several actions, with a constant."""
    generator, size = th.Generator().manual_seed(0), min(N_FEATURES, max(16, len(z) // 16))
    inputs = [z - z.mean(0), codes[0] - codes[0].mean(0)]
    spreads = [part.square().sum(1).mean().sqrt().clamp(min=1e-6) for part in inputs]
    of_z, of_action = (
        th.randn(part.shape[1], size, generator=generator) / spread
        for part, spread in zip(inputs, spreads, strict=True)
    )
    shared = inputs[0] @ of_z + th.randn(size, generator=generator)
    shared[:, 0], of_action[:, 0] = 100, 0
    return [shared.addmm(code - codes[0].mean(0), of_action).relu_() for code in codes]


@th.no_grad()
def estimate_value(model: AISAlgorithm, episodes: Any, gamma: float | None = None) -> float:
    """
    Estimate the discounted return of a model's likeliest actions, from the logs' starts and with no time limit.

    Use it to rank policies. It is only as good as the logs' cover of what the policy does.

    :param model: Any of this package's
    :param episodes: See ``AIS.fit``. They need rewards.
    :param gamma: The discount; by default the model's
    """
    policy = policy_of(model)
    gamma = number("gamma", model.gamma if gamma is None else gamma, high=1)
    log = Log(episodes, policy.layout, policy.actions)
    if not log.has_rewards:
        raise ValueError("The episodes have no rewards, so they say nothing about a policy's value.")
    with few_threads(policy.is_small):
        seen, device = summarise(policy, log, MAX_ROWS), policy.device
        masks = None if seen.allowed is None else th.as_tensor(seen.allowed, device=device)
        chosen = policy.choose(seen.z.to(device), masks, deterministic=True)
        logged = th.as_tensor(seen.actions, device=device).to(chosen.dtype)
        taken, own = _features(seen.z, [policy.actions.encode(actions).cpu() for actions in (logged, chosen)])
        taken, rewards = taken[seen.steps], th.from_numpy(seen.rewards[seen.steps])
        gram = sum(part.double().T @ part.double() for part in taken.split(4096)) + RIDGE * th.eye(taken.shape[1])
        factor, discounts = th.linalg.cholesky(gram), th.from_numpy(gamma * ~seen.terminated[seen.steps]).float()
        low, high = min(rewards.min().item(), 0), max(rewards.max().item(), 0)
        values, horizon = th.zeros(len(own)), 0.0
        longest = (
            math.log(PRECISION) / math.log(gamma)
            if 0 < gamma < 1
            else gamma * np.diff([*log.firsts, len(log.rows)]).max()
        )
        for _ in range(min(math.ceil(longest) + 1, MAX_HORIZON)):
            targets, horizon = rewards + discounts * values[seen.steps + 1], 1 + gamma * horizon
            mean = targets.mean()
            weights = th.cholesky_solve(((targets - mean) @ taken).double()[:, None], factor)[:, 0].float()
            values = (own @ weights + mean).clamp(low * horizon, high * horizon)
    return values[seen.starts].mean().item()

"""Acting and descending in plain torch: for any policy and any device, and the twin of every other backend."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch as th

from sb3_ais.layout import Arrays
from sb3_ais.networks.policies import AISPolicy

#: The actions, what the actor and the critic knew, and the next state
Step: TypeAlias = tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]
#: Takes observations, states and any action masks
Actor: TypeAlias = Callable[[Arrays, np.ndarray, np.ndarray | None], Step]
#: Takes a gradient step on a loss
Descent: TypeAlias = Callable[[th.Tensor], None]


def make_actor(policy: AISPolicy, rng: np.random.Generator, generator: th.Generator) -> Actor:
    """``policy.decide`` from arrays to arrays, with noise from either source. Build one per rollout."""

    @th.inference_mode()
    def act(arrays: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Step:
        device = policy.device
        inputs = th.as_tensor(state, device=device), None if masks is None else th.as_tensor(masks, device=device)
        actions, summary, after = policy.decide(policy.ais.tensors(arrays), *inputs, generator=generator)
        return actions.cpu().numpy(), tuple(part.cpu().numpy() for part in summary), after.cpu().numpy()

    return act


def require_finite_norm(norm: float) -> None:
    if not math.isfinite(norm):
        raise ValueError("The gradient is NaN or infinite, so the weights were left alone: lower the learning rate.")


def make_descent(optimizer: th.optim.Optimizer, max_norm: float) -> Descent:
    """Steps of an optimiser, each group's gradient clipped to ``max_norm`` on its own. Build one per update."""

    def descend(loss: th.Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        for group in optimizer.param_groups:
            require_finite_norm(float(th.nn.utils.clip_grad_norm_(group["params"], max_norm)))
        optimizer.step()

    return descend

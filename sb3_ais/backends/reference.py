"""
Acting and learning in plain torch: for any policy and any device, and the twin of every other backend.

The state stays on the device from step to step, and an update reads nothing back until it is over.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th

from sb3_ais.data.sequences import Block
from sb3_ais.layout import Arrays
from sb3_ais.networks.memory import erase
from sb3_ais.networks.overrides import overrides
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.objectives.cloning import Cloning
from sb3_ais.objectives.policy_gradient import PolicyGradient
from sb3_ais.objectives.values import QLearning, SoftActorCritic

#: For each batch of a block: gives the parameters their gradients, yields the logs as numbers or tensors, and descends
type Steps = Callable[[Block], Iterator[dict[str, Any]]]


class Actor:
    """
    ``policy.decide`` on arrays. A state is an array or a tensor, and the one that comes back is the backend's choice.

    :param policy: The policy
    :param generator: The source of the actions' noise
    """

    def __init__(self, policy: AISPolicy, generator: th.Generator | None = None):
        self.policy, self.generator, self.pending = policy, generator, list[Any]()

    def _observation(self, arrays: Arrays) -> Arrays:
        if not self.policy.value_scale.is_cpu:  # Where the encoder cannot look
            self.policy.layout.require_in_space(arrays)
        return arrays

    def is_stale(self) -> bool:
        """Whether the weights have changed in a way that takes a new actor."""
        return False

    def decide(self, arrays: Arrays, given: dict[str, Any]) -> tuple[Any, ...]:
        """From the arguments of ``act`` to the next state, z, what the critic knows, the choices and the masks."""
        policy = self.policy
        own = {name: th.as_tensor(array, device=policy.device) for name, array in given.items()}
        state, masks = erase(own["state"], own["starts"]), own.get("masks")
        choices, summary, state = policy.decide(
            policy.ais.tensors(arrays), state, masks, False, self.generator, own.get("choices")
        )
        return state, *summary, choices, masks

    @th.inference_mode()
    def act(
        self, arrays: Arrays, state: Any, starts: np.ndarray, masks: np.ndarray | None, choices: Any = None
    ) -> tuple[np.ndarray, Any]:
        """Take a step, with these ``choices`` if any. Return the choices and the next state."""
        given = {"state": state, "starts": starts, "masks": None if masks is None else masks.copy(), "choices": choices}
        state, *step = self.decide(
            self._observation(arrays), {n: part for n, part in given.items() if part is not None}
        )
        self.pending.append(step)
        return step[2].cpu().numpy().copy(), state

    @th.inference_mode()
    def estimates(self) -> np.ndarray:
        """The log-probabilities, V and Q of the steps since the last call, (3, steps, n_envs)."""
        *parts, masks = zip(*self.pending, strict=True)
        z, critic, choices = map(th.cat, parts)
        given = next((mask for mask in masks if mask is not None), None)
        allowed = None if given is None else th.cat([th.ones_like(given) if mask is None else mask for mask in masks])
        results = self.policy.score(z, choices, allowed).log_prob, *self.policy.appraise(critic, choices)
        self.pending = []
        return th.stack(results).view(3, len(masks), -1).cpu().numpy()

    @th.inference_mode()
    def values(self, arrays: Arrays, state: Any) -> np.ndarray:
        """V after one more observation each."""
        policy = self.policy
        observation = policy.ais.tensors(self._observation(arrays))
        summary, _ = policy.step(observation, th.as_tensor(state, device=policy.device))
        return policy.appraise(summary.critic)[0].cpu().numpy()


def require_finite_gradient(finite: Any) -> None:
    if not finite:
        raise ValueError("The gradient is NaN or infinite, so it was dropped: lower the learning rate.")


def require_a_gradient(found: Any) -> None:
    if not found:
        raise ValueError("No parameter of the optimiser has a gradient: they are frozen, or no longer the policy's.")


class Descent:
    """
    Steps of an optimiser, each group's gradient clipped on its own. ``finish`` tells if one was not finite.

    :param optimizer: The optimiser
    :param max_norm: Largest norm of a group's gradient
    """

    def __init__(self, optimizer: th.optim.Optimizer, max_norm: float):
        self.optimizer, self.max_norm = optimizer, max_norm
        self.finite: Any = True

    def step(self) -> None:
        groups = [[part for part in group["params"] if part.grad is not None] for group in self.optimizer.param_groups]
        require_a_gradient(any(groups))
        for group in filter(None, groups):
            self.finite &= th.nn.utils.clip_grad_norm_(group, self.max_norm).isfinite()
        dropped = th.as_tensor(self.finite).logical_not()
        for parameter in (parameter for group in groups for parameter in group):
            parameter.grad.masked_fill_(dropped, 0.0)
        self.optimizer.step()

    def finish(self) -> None:
        require_finite_gradient(self.finite)


def make_actor(policy: AISPolicy, rng: np.random.Generator, generator: th.Generator) -> Actor:
    """An actor for one rollout, with noise from either source."""
    return Actor(policy, generator)


def make_answerer(policy: AISPolicy) -> Any:
    """A faster way from observations and states to the actor's outputs and the next states, if there is one."""
    return None


def is_standard(learner: Any) -> bool:
    """Whether a ``Learner``'s loss holds no code of a user's."""
    objective = learner.objective
    ours = type(objective) in (PolicyGradient, Cloning, QLearning, SoftActorCritic)
    known = objective is None or (ours and objective.policy is learner.policy)
    return known and not overrides(learner, "loss")


def make_steps(learner: Any, descent: Any) -> Steps:
    """The steps on a ``Learner``'s loss, for one update."""

    def compute(block: Block) -> Iterator[dict[str, Any]]:
        for batch in block.batches():
            loss, logs = learner.loss(batch, learner.sample(batch))
            learner.policy.optimizer.zero_grad()
            loss.backward()
            yield logs
            descent.step()

    return compute


def make_descent(optimizer: th.optim.Optimizer, max_norm: float) -> Descent:
    """The descent of one update."""
    return Descent(optimizer, max_norm)

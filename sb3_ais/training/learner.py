"""The one loop over batches: sequences in, gradient steps and logs out."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch as th

from sb3_ais import backends
from sb3_ais._checks import number
from sb3_ais.data.sequences import Block, Sequences
from sb3_ais.networks.encoders import observe_inputs
from sb3_ais.networks.policies import AISPolicy, Summary
from sb3_ais.networks.requests import checked
from sb3_ais.objectives import Term, total
from sb3_ais.objectives.scores import check_ipm
from sb3_ais.threads import few_threads
from sb3_ais.training.randomness import Randomness

#: From the summary of a batch's valid steps, and the batch, to named terms of the loss and plain figures to log
type Objective = Callable[[Summary, Sequences], Mapping[str, Term | th.Tensor | float]]
type Stop = Callable[[dict[str, float]], bool]


def _as_floats(logs: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in logs.items()}


def check_learning(settings: Any) -> None:
    """Check and convert the attributes that a ``Learner`` and an algorithm both have."""
    check_ipm(settings.ipm)
    for name, high in {"ais_coef": math.inf, "ais_lambda": 1, "transition_share": 1, "max_grad_norm": math.inf}.items():
        if (name, getattr(settings, name)) != ("max_grad_norm", math.inf):
            setattr(settings, name, number(name, getattr(settings, name), high=high))
    if settings.transition_share == 0:
        raise ValueError("transition_share must be above 0. To drop the transition loss, set ais_lambda=1.")


@dataclass
class Learner:
    """
    Trains a policy, with its own optimiser, on an objective plus the AIS loss. ``AISPPO`` documents the other settings.

    :param policy: The policy
    :param objective: What to minimise beside the AIS loss; by default nothing
    :param backend: By default the one that the policy is on
    :param randomness: The source of dropout and of the sample of transitions
    """

    policy: AISPolicy
    objective: Objective | None = None
    ais_coef: float = 3.0
    ais_lambda: float = 0.5
    ipm: str = "kl"
    transition_share: float = 1.0
    max_grad_norm: float = 0.5
    backend: str | None = None
    randomness: Randomness | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.policy, AISPolicy):
            raise TypeError(f"A Learner takes a policy, such as model.policy, not {type(self.policy).__name__}.")
        check_learning(self)
        self._randomness = self.randomness or Randomness(None, self.policy.device)

    @property
    def rng(self) -> np.random.Generator:
        return self._randomness.rng

    def ais_weights(self) -> dict[str, float]:
        """The weight of each term of the AIS loss that is on."""
        ais = self.policy.ais
        shares = ais.loss_weights(self.ais_lambda) if self.ais_coef and not ais.frozen else {}
        return {name: self.ais_coef * share for name, share in shares.items()}

    def sample(self, batch: Sequences | int) -> np.ndarray | None:
        """Draw the valid steps of a batch, or of so many, on which to measure the transition loss. None is all."""
        if self.transition_share == 1 or "ais_transition_loss" not in self.ais_weights():
            return None
        count = batch if isinstance(batch, int) else batch.n_steps
        return self.rng.permutation(count)[: math.ceil(self.transition_share * count)]

    def loss(self, batch: Sequences, sample: Any = None) -> tuple[th.Tensor, dict[str, Any]]:
        """The whole loss on a batch, and its terms and figures by name, as numbers or tensors."""
        summary, ais = self.policy.unroll(batch), self.policy.ais
        results = dict(self.objective(summary, batch)) if self.objective else {}
        if weights := self.ais_weights():
            own = ais.loss_terms(batch, summary.z, self.ais_lambda, self.ipm, sample, bool(results))
            results |= {name: Term(weights[name], term.value) for name, term in own.items()}
        terms = {name: result for name, result in results.items() if isinstance(result, Term)}
        if loose := [name for name, result in results.items() if getattr(result, "requires_grad", False)]:
            raise ValueError(f"The objective's {loose[0]!r} would not be trained on: return Term(weight, value).")
        if not terms:
            raise ValueError("There is nothing to learn: the objective gave no Term, and the AIS loss is off.")
        loss = total(terms)
        logs = {name: r.value.detach().double() * r.unit if isinstance(r, Term) else r for name, r in results.items()}
        return loss, logs | {"loss": loss.detach()}

    def steps(
        self, batches: Iterable[Sequences | Block], backend: Any, stop: Stop | None = None
    ) -> tuple[list[Any], Any]:
        """Take the steps of ``train``, and return the logs and the descent. Only ``stop`` reads from the device."""
        descent, history = backend.make_descent(self.policy.optimizer, self.max_grad_norm), []
        for logs in chain.from_iterable(map(backend.make_steps(self, descent), map(Block.of, batches))):
            history.append(logs)
            if stop and stop(_as_floats(logs)):
                break
        return history, descent

    def train(
        self, batches: Iterable[Sequences | Block], stop: Stop | None = None, observe: bool = True
    ) -> list[dict[str, float]]:
        """
        Take a gradient step on each batch, and return the logs of each.

        :param batches: Any sequences
        :param stop: Is given each batch's logs, and returns True to stop before its step
        :param observe: First check the batches, and bring all statistics up to date. Turn it off if their source has.
        """
        policy = self.policy
        batches = (Block(block.sequences.to(policy.device), block.edges) for block in map(Block.of, batches))
        if observe:
            batches = list(batches)
            if not (
                given := [
                    checked(policy.ais, block.sequences, sum(policy.state_sizes)) for block in map(Block.of, batches)
                ]
            ):
                raise ValueError("There are no batches to train on.")
            observe_inputs(policy, map(policy.ais.inputs_to_observe, given), settle=True)
            policy.ais.observe(given)
        policy.set_training_mode(True)
        if policy.ais.frozen:
            policy.ais.eval()
        with self._randomness.lent(), few_threads(policy.is_small), th.inference_mode(False), th.enable_grad():
            history, descent = self.steps(batches, backends.select(policy, self.backend), stop)
        descent.finish()
        history = [_as_floats(logs) for logs in history]
        policy.ais.heads.note_training({name for logs in history for name, value in logs.items() if value})
        return history

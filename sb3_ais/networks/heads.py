"""The AIS heads: from z and an action, the reward, the chance of termination and the law of the next observation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ais.layout import Key, Layout, Leaf
from sb3_ais.networks.scaling import RewardStandardiser, Standardiser
from sb3_ais.objectives.scores import categorical_score, mixture_score, reward_loss

#: The narrowest Gaussian, in deviations of the data. It keeps the log score, and its gradient, bounded.
MIN_STD = 0.1
#: Added to the head's output for a width, so that a Gaussian starts about as wide as the data
WIDTH_SHIFT = 0.3
#: Images are predicted after averaging down to at most this many cells a side.
IMAGE_SIDE = 8
#: Gaussians per entry. Arrays of more than ``MAX_MIXTURE_ENTRIES`` get one, or the head would outweigh the agent.
N_COMPONENTS, MAX_MIXTURE_ENTRIES = 3, 64


class Prediction(NamedTuple):
    """
    What an action will bring, a row per history. A part is None if its head was never trained.

    :param reward: The expected reward, in the env's units
    :param termination: The probability that the episode ends for good
    :param next_observation: The law of each entry; see ``sb3_ais.analysis.Insight``
    :param next_z: In its place with ``ais_target="z"``, the law of the next z
    """

    reward: th.Tensor | None
    termination: th.Tensor | None
    next_observation: Any
    next_z: dict[str, th.Tensor] | None


class Law(nn.Module, ABC):
    """The predicted law of one array of the observation. Entries are independent, given z and the action."""

    leaf: Leaf
    #: Number of entries that it predicts, and of its parameters
    size: int
    width: int

    @abstractmethod
    def targets(self, outcome: th.Tensor) -> th.Tensor:
        """The entries as they are predicted, (batch, size). 0 is always a possible one."""

    @abstractmethod
    def score(self, ipm: str, parameters: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's mean score over the entries."""

    @abstractmethod
    def describe(self, parameters: th.Tensor) -> dict[str, th.Tensor]:
        """The law in the env's units."""

    def observe(self, outcome: th.Tensor) -> None:
        """Gather a batch for any running statistics."""


class CategoricalLaw(Law):
    """A softmax per entry. Entries with equally many categories are scored in one call."""

    order: th.Tensor
    first: th.Tensor

    def __init__(self, leaf: Leaf):
        super().__init__()
        self.leaf = leaf
        counts = leaf.counts[: leaf.n_changing]
        order = counts.argsort(kind="stable")
        self.sizes, self.repeats = (part.tolist() for part in np.unique(counts, return_counts=True))
        self.size, self.width = len(counts), int(counts.sum())
        self.register_buffer("order", th.as_tensor(order), persistent=False)
        self.register_buffer("first", th.as_tensor(leaf.first[order]), persistent=False)

    def _groups(self, parameters: th.Tensor) -> list[th.Tensor]:
        """Logits, each (batch, categories, entries)."""
        parts = parameters.split([size * n for size, n in zip(self.sizes, self.repeats, strict=True)], 1)
        return [part.unflatten(1, (size, -1)) for part, size in zip(parts, self.sizes, strict=True)]

    def targets(self, outcome: th.Tensor) -> th.Tensor:
        return outcome.reshape(len(outcome), -1).long().gather(1, self.order.expand(len(outcome), -1)) - self.first

    def score(self, ipm: str, parameters: th.Tensor, targets: th.Tensor) -> th.Tensor:
        groups = zip(self._groups(parameters), targets.split(self.repeats, 1), strict=True)
        scores = [categorical_score(ipm, *group) for group in groups]
        return (scores[0] if len(scores) == 1 else th.cat(scores, 1)).mean(1)

    def describe(self, parameters: th.Tensor) -> dict[str, th.Tensor]:
        groups = [
            F.pad(logits.softmax(1).mT, (0, self.sizes[-1] - logits.shape[1])) for logits in self._groups(parameters)
        ]
        return {"probs": th.cat(groups, 1)[:, self.order.argsort()]}


class MixtureLaw(Law):
    """A Gaussian mixture per entry, in units of the entry's running deviation."""

    spread: th.Tensor

    def __init__(self, leaf: Leaf):
        super().__init__()
        self.leaf = leaf
        self.cells = tuple(min(side, IMAGE_SIDE) for side in leaf.image_shape[1:])
        self.size = leaf.image_shape[0] * math.prod(self.cells) if leaf.kind == "image" else leaf.size
        self.components = N_COMPONENTS if self.size <= MAX_MIXTURE_ENTRIES else 1
        self.width = 3 * self.components * self.size
        self.standardiser = Standardiser(self.size, clip=5.0)
        # Components that start in the same place get the same gradient, and would stay there.
        spread = 0.5 * (th.arange(self.components) - (self.components - 1) / 2)
        self.register_buffer("spread", spread[:, None], persistent=False)

    def _target(self, outcome: th.Tensor) -> th.Tensor:
        if self.leaf.kind == "image":
            # As floats a whole batch would leave the cache, and take longer to allocate than to pool.
            size = max(1, 2**18 // self.leaf.size) if outcome.is_cpu else len(outcome)
            parts = self.leaf.channels_first(outcome).split(size)
            outcome = th.cat([F.adaptive_avg_pool2d(part.float(), self.cells) for part in parts])  # type: ignore[arg-type]
        return outcome.reshape(-1, self.size)

    def _mixture(self, parameters: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        logits, mean, width = parameters.unflatten(1, (3, self.components, -1)).unbind(1)
        return logits, mean + self.spread, MIN_STD + F.softplus(width + WIDTH_SHIFT)

    def observe(self, outcome: th.Tensor) -> None:
        self.standardiser.update(self._target(outcome))

    def targets(self, outcome: th.Tensor) -> th.Tensor:
        return self.standardiser(self._target(outcome))

    def score(self, ipm: str, parameters: th.Tensor, targets: th.Tensor) -> th.Tensor:
        score = mixture_score(ipm, *self._mixture(parameters), targets).mean(1)
        # Measured from the best possible log score, so that every transition loss is 0 for a perfect prediction.
        return score - math.log(MIN_STD * math.sqrt(2 * math.pi)) if ipm == "kl" else score

    def describe(self, parameters: th.Tensor) -> dict[str, th.Tensor]:
        logits, mean, std = self._mixture(parameters)
        standardiser = self.standardiser
        return {
            "weights": logits.softmax(1).mT,
            "means": standardiser.restore(mean).mT,
            "stds": standardiser.restore_width(std).mT,
        }


def _head(input_dim: int, hidden_size: int, output_dim: int) -> nn.Sequential:
    output = nn.Linear(hidden_size, output_dim)
    # Start at the law that knows nothing, so that any fall of the loss is something learnt.
    output.weight.data *= 0.1
    output.bias.data.zero_()
    return nn.Sequential(nn.Linear(input_dim, hidden_size), nn.ReLU(), output)


class AISHeads(nn.Module):
    """
    Predict the reward (property P1), termination, and the next observation (P2b) or z (P2), from z and an action.

    :param layout: The layout of that observation or z
    :param z_dim: Size of z
    :param code_dim: Size of the code
    :param hidden_size: Width of the transition head's hidden layer; the reward head's is half of it
    :param reward_per_action: Give the reward head a further output for each entry of the code. Then it need not learn
        to multiply z by the action, which is slow when the reward is for naming something remembered.
    """

    #: Whether the heads for the reward, the transition and termination have had a gradient step
    trained: th.Tensor

    def __init__(self, layout: Layout, z_dim: int, code_dim: int, hidden_size: int, reward_per_action: bool = True):
        super().__init__()
        laws = [
            (CategoricalLaw if leaf.kind == "categorical" else MixtureLaw)(leaf)
            for leaf in layout.leaves
            if leaf.n_changing
        ]
        self.laws: Any = nn.ModuleList(laws)
        self.widths = [law.width for law in laws]
        self.keeps_statistics = any(isinstance(law, MixtureLaw) for law in laws)
        self.reward_standardiser = RewardStandardiser()
        self.register_buffer("trained", th.zeros(3))
        self.z_dim, self.reward_per_action = z_dim, reward_per_action
        self.reward = _head(z_dim + code_dim, max(1, hidden_size // 2), 1 + code_dim if reward_per_action else 1)
        self.transition = _head(z_dim + code_dim, hidden_size, sum(self.widths)) if laws else nn.Sequential()
        self.termination = nn.Linear(z_dim + code_dim, 1)  # It starts at a chance of 2%
        self.termination.weight.data.zero_()
        self.termination.bias.data.fill_(-4.0)

    def _outcomes(self, inputs: th.Tensor, read_out: bool = False) -> tuple[th.Tensor, th.Tensor]:
        """The standardised reward and the logit of termination, each (batch, 1)."""
        reward = self.reward(inputs)
        if self.reward_per_action:
            reward = (reward * F.pad(inputs[:, self.z_dim :].detach(), (1, 0), value=1.0)).sum(1, keepdim=True)
        return reward, self.termination(inputs.detach() if read_out else inputs)

    def _laws(self, inputs: th.Tensor) -> Any:
        if not self.laws:
            return []
        parameters = self.transition(inputs)
        return zip(self.laws, [parameters] if len(self.widths) == 1 else parameters.split(self.widths, 1), strict=True)

    def observe(self, observation: Any) -> None:
        """Gather a batch of next observations for the running statistics."""
        for law in self.laws:
            law.observe(law.leaf.of(observation))

    def settle(self) -> None:
        """Put the statistics to use. A predicted z has none, since it is of unit size already."""
        for module in self.modules():
            if isinstance(module, Standardiser) and not module.blank:
                module.settle()

    def note_training(self, terms: Container[str]) -> None:
        """Record that a gradient step has been taken on the terms of these names."""
        for head, name in enumerate(("ais_reward_loss", "ais_transition_loss", "ais_termination_loss")):
            if name in terms:
                self.trained[head] = 1

    def outcome_losses(
        self, inputs: th.Tensor, rewards: th.Tensor, terminated: th.Tensor, read_out: bool
    ) -> tuple[th.Tensor, th.Tensor]:
        """The squared error of the predicted reward, in units of a typical reward, and the log score of termination."""
        reward, logit = self._outcomes(inputs, read_out)
        ending = F.binary_cross_entropy_with_logits(logit, terminated.float()[:, None])
        return reward_loss(reward, self.reward_standardiser(rewards[:, None])), ending

    def transition_loss(self, ipm: str, inputs: th.Tensor, next_observation: Any, known: th.Tensor) -> th.Tensor:
        """The mean score per entry over the ``known`` rows, with equal weight for each array of the observation."""
        unknown, scores = known.logical_not(), []
        for law, parameters in self._laws(inputs):
            targets = law.targets(law.leaf.of(next_observation)).masked_fill(unknown[:, None], 0)
            scores.append(law.score(ipm, parameters, targets))
        return th.stack(scores).mean(0).masked_fill(unknown, 0).sum() / known.count_nonzero().clamp(min=1)

    def expected_reward(self, inputs: th.Tensor) -> th.Tensor:
        """In the env's units."""
        return self.reward_standardiser.restore(self._outcomes(inputs)[0])[:, 0]

    def predict(self, inputs: th.Tensor) -> tuple[th.Tensor, th.Tensor, dict[Key, dict[str, th.Tensor]]]:
        """The expected reward, the chance of termination, and the law of each next array, in the env's units."""
        reward, logit = self._outcomes(inputs)
        laws = {law.leaf.key: law.describe(parameters) for law, parameters in self._laws(inputs)}
        return self.reward_standardiser.restore(reward)[:, 0], logit[:, 0].sigmoid(), laws

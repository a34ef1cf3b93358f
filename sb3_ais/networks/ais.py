"""The approximate information state as an object: its generator, its heads, its statistics and its loss."""

import copy
import inspect
import os
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import get_device, polyak_update
from torch import nn

from sb3_ais._checks import flag, own_copy
from sb3_ais.data.sequences import Sequences, each
from sb3_ais.layout import CHANGES, Arrays, Key, Layout, with_channels_first
from sb3_ais.networks.changes import Changes
from sb3_ais.networks.encoders import ObservationEncoder, Preprocessed, observe_inputs
from sb3_ais.networks.extractor import ACTION_GAIN, AISFeaturesExtractor
from sb3_ais.networks.heads import AISHeads, Prediction
from sb3_ais.networks.memory import Memory, erase
from sb3_ais.networks.migration import FORMAT_VERSION, require_known_format
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.networks.requests import checked
from sb3_ais.objectives import Term, total
from sb3_ais.objectives.scores import check_ipm
from sb3_ais.saving import replace_safely

#: With ``ais_target="z"``, the share of the way to the generator that its slow copy moves before each update
SLOW_RATE = 0.05


class AIS(nn.Module):
    """
    A compression z of the history, with heads that predict from it the reward, termination and the next observation.

    A state is flat, (n_envs, size): the memory first, and the previous observation's numbers and action's code last.
    All zeros starts an episode. An agent takes these same arguments in its ``policy_kwargs``.

    :param observation_space: The observation space. As in SB3, images of bytes are taken with their channels first.
    :param action_space: The action space
    :param memory: ``"lstm"``, ``"gru"``, ``"mingru"``, ``"legendre"``, ``"lookup"`` or a subclass of ``Memory``
    :param lstm_hidden_size: Width of the memory
    :param n_lstm_layers: Its number of layers
    :param lstm_kwargs: Its other options: ``horizon``; ``dropout`` and ``bias`` for the gated ones; ``channels`` and
        ``order`` for the Legendre memory; ``keys`` for the lookup memory
    :param normalize_memory: See ``AISFeaturesExtractor``
    :param action_gain: Likewise
    :param read_changes: Whether the default encoder also reads, and the heads predict, how much each number of the
        observation has changed since the step before
    :param reward_per_action: See ``AISHeads``
    :param ais_target: What the transition head predicts: the next ``"observation"``, or the next ``"z"`` as a slowly
        moving copy of the generator computes it
    :param ais_hidden_size: Width of the transition head's hidden layer
    :param features_extractor_class: The encoder of one observation; any SB3 features extractor
    :param features_extractor_kwargs: Its arguments
    :param normalize_images: Whether to divide images by 255
    :param ortho_init: Whether the generator's linear layers start orthogonal
    :param plain_images: Take images just as SB3 does: a CNN for bytes alone, with no padding and no normalising
    :param id_counts: See ``Layout``; set by an agent
    :param normaliser: What a ``VecNormalize`` did to the observations in training; likewise
    """

    #: The ``FitReport`` of the last ``fit``
    report: Any = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        memory: str | type[Memory] = "lstm",
        lstm_hidden_size: int = 128,
        n_lstm_layers: int = 1,
        lstm_kwargs: dict[str, Any] | None = None,
        normalize_memory: bool = True,
        action_gain: float = ACTION_GAIN,
        read_changes: bool = True,
        reward_per_action: bool = True,
        ais_target: str = "observation",
        ais_hidden_size: int = 128,
        features_extractor_class: type[BaseFeaturesExtractor] = ObservationEncoder,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        ortho_init: bool = True,
        plain_images: bool = False,
        id_counts: dict[Key, np.ndarray] | None = None,
        normaliser: Normaliser | None = None,
    ):
        if id_counts is None:  # An agent's spaces have been through SB3 already
            observation_space, id_counts = with_channels_first(observation_space), {}
        options = own_copy({name: value for name, value in locals().items() if name in OPTIONS})
        super().__init__()
        if issubclass(features_extractor_class, AISFeaturesExtractor):
            raise ValueError("The AIS builds its own AISFeaturesExtractor: pass the extractor that it should wrap.")
        for name in ("normalize_memory", "read_changes", "reward_per_action", "normalize_images", "plain_images"):
            flag(name, options[name])
        if not isinstance(lstm_kwargs, dict | None):
            raise ValueError(f"lstm_kwargs must be a dict, not {lstm_kwargs!r}.")
        if ais_target not in ("observation", "z"):
            raise ValueError(f"Unknown ais_target {ais_target!r}: choose 'observation' or 'z'.")
        self.observation_space, self.action_space, self._options = observation_space, action_space, options
        self.normaliser = normaliser or Normaliser()
        self.layout = Layout(observation_space, id_counts, not normalize_images, not plain_images)
        self.changes = Changes(self.layout, read_changes and features_extractor_class is ObservationEncoder)
        predicted = self.changes.layout
        self.generator = self.make_generator(self.make_encoder())
        self.initialised(self.generator if isinstance(memory, str) else self.generator.encoder)
        self.z_dim, self.slow_generator = self.generator.features_dim, None
        if ais_target == "z":
            self.slow_generator = copy.deepcopy(self.generator).requires_grad_(False)
            predicted = Layout(spaces.Box(-np.inf, np.inf, (self.z_dim,)))
        self.heads = AISHeads(predicted, self.z_dim, self.generator.actions.width, ais_hidden_size, reward_per_action)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that build an AIS of the same form."""
        return self._options | {"normaliser": self.normaliser}

    @property
    def device(self) -> th.device:
        return self.heads.trained.device

    @property
    def frozen(self) -> bool:
        """Whether ``requires_grad_(False)`` has stopped its learning. Then its statistics stay as they are too."""
        return not self.heads.termination.weight.requires_grad

    @property
    def predicts_rewards(self) -> bool:
        """Whether it has been trained to predict the reward."""
        return bool(self.heads.trained[0])

    @property
    def predicts_observations(self) -> bool:
        """Whether it has been trained to predict the next observation."""
        return bool(self.heads.trained[1]) and self.slow_generator is None

    def make_encoder(self) -> BaseFeaturesExtractor:
        """A new encoder like the generator's."""
        space, options = self.observation_space, self._options
        cls, kwargs = options["features_extractor_class"], options["features_extractor_kwargs"] or {}
        if issubclass(cls, ObservationEncoder):
            kwargs = ({"plain_images": True} if options["plain_images"] else {}) | kwargs
            return cls(space, layout=self.changes.layout, normalize_images=options["normalize_images"], **kwargs)
        return Preprocessed(cls(space, **kwargs), space, options["normalize_images"])

    def make_generator(self, encoder: BaseFeaturesExtractor) -> AISFeaturesExtractor:
        """A new generator like this one's, round ``encoder``."""
        options = self._options
        layers = {} if options["n_lstm_layers"] == 1 else {"n_layers": options["n_lstm_layers"]}
        memory = options["lstm_hidden_size"], options["memory"], layers | (options["lstm_kwargs"] or {})
        switches = {name: options[name] for name in ("normalize_memory", "action_gain")}
        return AISFeaturesExtractor(self.observation_space, self.action_space, encoder, *memory, **switches)

    def initialised(self, module: Any) -> Any:
        """Give a module the first weights that SB3 gives a features extractor."""
        return module.apply(partial(BasePolicy.init_weights, gain=2**0.5)) if self._options["ortho_init"] else module

    def tensors(self, arrays: Arrays) -> Any:
        """Put a batch of observations on the device, in their own dtype."""
        device = self.device
        return self.layout.join({key: th.as_tensor(array, device=device) for key, array in arrays.items()})

    def initial_state(self, n_envs: int) -> th.Tensor:
        """The state at the start of an episode."""
        sizes = self.generator.memory.state_dim, self.changes.state_dim, self.generator.actions.width
        return th.zeros(n_envs, sum(sizes), device=self.device)

    @property
    def memo(self) -> slice:
        """The columns of a state that are for ``changes``."""
        width = self.generator.actions.width
        return slice(-width - self.changes.state_dim, -width)

    def read(self, observation: Any, state: th.Tensor) -> tuple[Any, th.Tensor]:
        """What an encoder takes for one observation per env, and the state with that observation noted."""
        if not self.changes.size:
            return observation, state
        place = self.memo
        extended, memo = self.changes.step(observation, state[:, place])
        return extended, th.cat([state[:, : place.start], memo, state[:, place.stop :]], 1)

    def read_batch(self, batch: Sequences) -> Any:
        """What an encoder takes for every step, padding included, (time * batch, ...)."""
        state = self.initial_state(batch.rewards.shape[1]) if batch.state is None else batch.state
        return self.changes.along(batch, state[:, self.memo])

    def step(
        self, observation: Any, state: th.Tensor, features: th.Tensor | None = None
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        Take in one observation per env, as tensors. Return z, and a state for ``remember`` to complete.

        :param features: What the generator's encoder makes of the observation, if ``read`` has been called already
        """
        generator = self.generator
        size, width = generator.memory.state_dim, generator.actions.width
        if features is None:
            observation, state = self.read(observation, state)
            features = generator.encoder(observation)
        z, memory = generator.step(features, state[:, -width:], state[:, :size])
        return z, th.cat([memory, state[:, size:]], 1)

    def remember(self, state: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Put into a state the actions that were taken, as ``Sequences`` holds them."""
        kind = self.generator.actions
        return th.cat([state[:, : -kind.width], kind.encode(actions)], 1)

    def previous_codes(self, batch: Sequences) -> th.Tensor:
        """The code of the action before each step, (time * batch, width)."""
        kind, size = self.generator.actions, batch.rewards.shape[1]
        codes = kind.encode(batch.actions.flatten(0, 1))
        first = codes.new_zeros(size, kind.width) if batch.state is None else batch.state[:, -kind.width :]
        return erase(th.cat([first, codes[:-size]]), batch.starts)

    def unroll(self, batch: Sequences, features: th.Tensor | None = None, slow: bool = False) -> th.Tensor:
        """Compute z at every step, padding included, (time * batch, z_dim); if ``slow``, by the slow generator."""
        generator: Any = self.slow_generator if slow else self.generator
        state = self.initial_state(batch.rewards.shape[1]) if batch.state is None else batch.state
        features = generator.encoder(self.read_batch(batch)) if features is None else features
        memory = state[:, : generator.memory.state_dim]
        return generator.unroll(features, self.previous_codes(batch), memory, batch.starts.bool())

    def state_after(self, batch: Sequences) -> th.Tensor:
        """The state after each sequence of a batch that has one before them."""
        generator, state = self.generator, batch.state
        assert state is not None
        inputs = generator.encoder(self.read_batch(batch)), self.previous_codes(batch)
        _, memory = generator.advance(*inputs, state[:, : generator.memory.state_dim], batch.starts.bool())
        _, state = self.read(each(itemgetter(-1), batch.observations), state)
        return self.remember(th.cat([memory, state[:, memory.shape[1] :]], 1), batch.actions[-1])

    def predict(self, z: th.Tensor, actions: th.Tensor) -> Prediction:
        """Predict what follows from one action for each row of z."""
        reward, termination, laws = self.heads.predict(th.cat([z, self.generator.actions.encode(actions)], 1))
        knows_reward, knows_next, knows_end = self.heads.trained.tolist()
        laws.pop(CHANGES, None)
        following = self.layout.join(laws) if knows_next else None
        nexts = (following, None) if self.slow_generator is None else (None, following)
        return Prediction(reward if knows_reward else None, termination if knows_end else None, *nexts)

    def inputs_to_observe(self, batch: Sequences) -> Any:
        """A batch as the statistics of an encoder take it."""
        return batch.steps(self.changes.after(batch, start=True))

    def observe(self, batches: Iterable[Sequences]) -> None:
        """Bring the statistics of what the heads predict up to date, and any slow generator, once per update."""
        if self.frozen:
            return
        rewards = []
        for batch in batches:
            rewards.append(batch.steps(batch.reward_targets))
            if self.slow_generator is None and self.heads.keeps_statistics:
                following = batch.steps(self.changes.after(batch))
                known = th.ones(1, dtype=th.bool) if batch.followed is None else batch.steps(batch.followed).bool()
                if known.any():
                    self.heads.observe(following if known.all() else each(itemgetter(known), following))
        self.heads.reward_standardiser.update(th.cat(rewards))
        self.heads.settle()
        self.follow()

    def follow(self) -> None:
        """Move any slow generator a little towards the generator."""
        if self.slow_generator is not None:
            polyak_update(self.generator.parameters(), self.slow_generator.parameters(), SLOW_RATE)
            for slow, present in zip(self.slow_generator.buffers(), self.generator.buffers(), strict=True):
                slow.copy_(present)

    def loss_weights(self, ais_lambda: float) -> dict[str, float]:
        """The weight of each term of ``loss`` that has any."""
        weights = dict.fromkeys(("ais_reward_loss", "ais_termination_loss"), ais_lambda)
        weights["ais_transition_loss"] = 1 - ais_lambda if self.heads.laws else 0.0
        return {name: weight for name, weight in weights.items() if weight}

    def loss_terms(
        self,
        batch: Sequences,
        z: th.Tensor,
        ais_lambda: float = 0.5,
        ipm: str = "kl",
        sample: Any = None,
        read_out: bool = False,
    ) -> dict[str, Term]:
        """
        The terms of ``loss``, given z at the valid steps.

        :param sample: Those of them on which to measure the transition loss; by default all
        :param read_out: Let termination train only its own output. Training z on it slows an agent under sparse reward.
        """
        heads, weights, values = self.heads, self.loss_weights(ais_lambda), list[th.Tensor]()
        inputs = th.cat([z, self.generator.actions.encode(batch.steps(batch.actions))], 1)
        if "ais_reward_loss" in weights:  # Rewards can be rare, so all steps are used
            values += heads.outcome_losses(
                inputs, batch.steps(batch.reward_targets), batch.steps(batch.terminated), read_out
            )
        if "ais_transition_loss" in weights:
            following = self.changes.after(batch)
            known = th.ones_like(batch.starts) if batch.followed is None else batch.followed
            if self.slow_generator is not None:
                with th.no_grad():
                    following = self.unroll(batch, slow=True).unflatten(0, known.shape).roll(-1, 0)
                known = batch.has_successor()
            some = [inputs, *map(batch.steps, (following, known))]
            if sample is not None:
                some = [
                    each(partial(th.index_select, dim=0, index=th.as_tensor(sample, device=z.device)), v) for v in some
                ]
            values.append(heads.transition_loss(ipm, *some))
        return {name: Term(weight, value) for (name, weight), value in zip(weights.items(), values, strict=True)}

    def loss(self, batch: Sequences, ais_lambda: float = 0.5, ipm: str = "kl") -> th.Tensor:
        """
        ``λ * (reward loss + termination loss) + (1 - λ) * transition loss``, for an optimiser of your own.

        With gradients on, the batch first enters the statistics. See ``AISPPO`` for the arguments.
        """
        check_ipm(ipm)
        checked(self, batch)
        if not 0 <= ais_lambda <= 1:
            raise ValueError(f"ais_lambda must be a number between 0 and 1, not {ais_lambda!r}.")
        if th.is_grad_enabled():
            observe_inputs(self, [self.inputs_to_observe(batch)], settle=True)
            self.observe([batch])
        terms = self.loss_terms(batch, batch.valid_rows(self.unroll(batch)), ais_lambda, ipm)
        if th.is_grad_enabled():
            self.heads.note_training({name for name, term in terms.items() if term.value})
        return total(terms) if terms else th.zeros((), requires_grad=True)

    def fit(
        self,
        episodes: Any,
        max_steps: int = 3_000_000,
        held_out: float = 0.1,
        bptt_steps: int = 32,
        progress_bar: bool = True,
        seed: int | None = None,
    ) -> Self:
        """
        Train on logged episodes until the loss on held-out ones stops falling. Then ``report`` says what memory gains.

        :param episodes: A Minari dataset, the id of a local one, or a list of dicts with the fields of ``Episodes``
        :param max_steps: The most logged steps to train on, repeats included
        :param held_out: The share to hold out. With 0 it stops by the training loss.
        :param bptt_steps: Steps through which gradients flow back
        :param progress_bar: Show one, on a terminal or in a notebook
        :param seed: That of the order of the steps
        """
        from sb3_ais.training.fitting import fit  # Which builds on this module

        self.report = fit(self, episodes, max_steps, held_out, bptt_steps, progress_bar, seed)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the AIS alone, as a zip file. If that fails, a file that was already at ``path`` stays whole."""
        arguments = {"observation_space": self.observation_space, "action_space": self.action_space} | self.options
        with replace_safely(path, ".zip") as file:
            save_to_zip_file(file, {"ais": arguments, "version": FORMAT_VERSION}, {"ais": self.state_dict()})  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: th.device | str = "cpu") -> Self:
        """Read a file of ``save``."""
        data, weights, _ = load_from_zip_file(os.fspath(path), device=device)
        if not data or "ais" not in data:
            raise ValueError(f"{path} was not written by AIS.save. For an agent's file, use AISPPO.load(path).ais.")
        require_known_format(data["version"])
        ais = cls(**data["ais"])
        ais.load_state_dict(weights["ais"])  # type: ignore[arg-type]
        return ais.to(get_device(device))


#: The names in ``policy_kwargs`` that belong to the AIS
OPTIONS = frozenset(list(inspect.signature(AIS).parameters)[2:])


def as_ais(ais: AIS | str | os.PathLike[str]) -> AIS:
    """Take an AIS, or the path of its file."""
    if isinstance(ais, str | os.PathLike):
        return AIS.load(ais)
    if not isinstance(ais, AIS):
        raise TypeError(f"Expected an AIS, such as model.ais, or the path of its file, not {ais!r}.")
    return ais

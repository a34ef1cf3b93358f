"""An actor and a critic on an AIS."""

import copy
import math
import warnings
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_ais.data.sequences import Sequences, each
from sb3_ais.networks import migration
from sb3_ais.networks.actions import BoxActions, DiscreteActions, Score, make_actions
from sb3_ais.networks.ais import AIS, OPTIONS
from sb3_ais.networks.memory import erase
from sb3_ais.networks.requests import Request, kept_state, read_actions, read_masks, read_request, read_state
from sb3_ais.saving import replace_safely
from sb3_ais.threads import few_threads, is_small

#: Calls of ``predict`` in a row, with no state although no episode starts, that are taken for a forgetful loop
FORGETFUL_CALLS = 3


def _backends() -> Any:
    from sb3_ais import backends  # Which builds on this module

    return backends


class Summary(NamedTuple):
    """What the actor (the AIS z) and the critic know of a history, each (batch, size)."""

    z: th.Tensor
    critic: th.Tensor


class Decision(NamedTuple):
    """One step of a policy: its actions as it holds them, what it knew, and its next state."""

    actions: th.Tensor
    summary: Summary
    state: th.Tensor


def _critic_layout(shared_lstm: bool | None, enable_critic_lstm: bool | None, share_features_extractor: bool) -> str:
    """Read RecurrentPPO's three switches. If none is set, one memory is trained by every loss."""
    if shared_lstm and (enable_critic_lstm or not share_features_extractor):
        raise ValueError("shared_lstm=True needs enable_critic_lstm=False and share_features_extractor=True.")
    if shared_lstm:
        return "reads"
    if shared_lstm is None and enable_critic_lstm is None and share_features_extractor:
        return "trains"
    return "memoryless" if enable_critic_lstm is False else "own"


class AISPolicy(ActorCriticPolicy):
    """
    The class behind all three policy names. It takes the arguments of ``ActorCriticPolicy`` and of ``AIS``, and these.

    Its state is that of the AIS, with any memory of the critic in the middle.

    :param shared_lstm: As in RecurrentPPO, the critic reads the actor's memory without training it
    :param enable_critic_lstm: Give the critic a memory of its own (True) or none (False)
    :param action_values: Whether the critic estimates Q(z, a) beside V(z); set by the algorithm
    """

    value_scale: th.Tensor
    actions_in_range_units: th.Tensor
    trained_with_masks: th.Tensor
    _stateless_calls = 0
    #: From this many observations on, a backend's own step repays checking that it still fits the policy
    large_batch: float = 128

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        *,
        share_features_extractor: bool = True,
        shared_lstm: bool | None = None,
        enable_critic_lstm: bool | None = None,
        action_values: bool = False,
        **kwargs: Any,
    ):
        # Set before SB3's constructor, which calls ``make_features_extractor`` and ``_build``.
        self.critic_layout = _critic_layout(shared_lstm, enable_critic_lstm, share_features_extractor)
        self._ais_options = {name: kwargs.pop(name) for name in OPTIONS & set(kwargs)}
        self._options = {"shared_lstm": shared_lstm, "enable_critic_lstm": enable_critic_lstm}
        self._options |= {"share_features_extractor": share_features_extractor, "action_values": action_values}
        kwargs |= {name: self._ais_options.get(name, True) for name in ("ortho_init", "normalize_images")}
        net_arch = {"pi": [64], "vf": [64]} if net_arch is None else net_arch
        in_range_units = "log_std_init" not in kwargs
        kwargs.setdefault("log_std_init", math.log(0.5))  # A quarter of the range
        super().__init__(observation_space, action_space, lr_schedule, net_arch, **kwargs)
        # A user who gives a deviation gives it in the env's units, and gets SB3's way with them.
        self.actions_in_range_units.fill_(in_range_units)
        migration.keep_action_units(self, None)
        self.register_load_state_dict_pre_hook(migration.upgrade_weights)
        self.register_load_state_dict_post_hook(migration.keep_action_units)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """Build the AIS. SB3 gets only the size of z, or it would hold the generator under three more names."""
        self.ais = AIS(self.observation_space, self.action_space, **self._ais_options)
        return BaseFeaturesExtractor(self.observation_space, self.ais.z_dim)

    def _build(self, lr_schedule: Schedule) -> None:
        for name, value in {"value_scale": 1.0, "actions_in_range_units": 1.0, "trained_with_masks": 0.0}.items():
            self.register_buffer(name, th.tensor(value))
        super()._build(lr_schedule)
        ais, generator = self.ais, self.ais.generator
        del self.features_extractor, self.pi_features_extractor, self.vf_features_extractor
        vars(self)["features_extractor"], self.layout = generator, ais.layout
        self.actions = generator.actions = make_actions(self.action_space, self.squash_output)
        self.share_features_extractor = bool(self._options["share_features_extractor"])
        self.state_sizes = [generator.memory.state_dim, 0, ais.changes.state_dim + self.actions.width]
        if self.critic_layout in ("own", "memoryless"):
            shared = self.share_features_extractor
            self.critic_encoder = generator.encoder if shared else ais.initialised(ais.make_encoder())
            if self.critic_layout == "own":
                self.critic_extractor = ais.make_generator(self.critic_encoder)
                self.state_sizes[1] = self.critic_extractor.memory.state_dim
            else:
                self.critic_projection = nn.Linear(self.critic_encoder.features_dim, self.features_dim)
        self.advantage_net = None
        if self._options["action_values"]:
            self.advantage_net = nn.Linear(self.mlp_extractor.latent_dim_vf, self.actions.width)
            self.init_weights(self.advantage_net, 0.01)
        self.is_small = is_small(self)
        self.make_optimizer(list(self.parameters()), lr_schedule(1))

    def make_optimizer(self, parameters: list[Any], learning_rate: float) -> None:
        """Build the optimiser over parameters or groups of them."""
        self.optimizer = self.optimizer_class(parameters, lr=learning_rate, **self.optimizer_kwargs)  # type: ignore[call-arg]
        self.optimizer.register_load_state_dict_pre_hook(partial(migration.upgrade_optimizer, self))

    @property
    def device(self) -> th.device:
        return self.value_scale.device

    @property
    def expects_masks(self) -> bool:
        """Whether training obeyed action masks that the observation does not hold, so that callers must pass them."""
        return bool(self.trained_with_masks)

    def initial_state(self, n_envs: int) -> th.Tensor:
        """The state at the start of an episode."""
        return th.zeros(n_envs, sum(self.state_sizes), device=self.device)

    def _critic_features(self, observation: Any, features: th.Tensor) -> th.Tensor:
        return features if self.share_features_extractor else self.critic_encoder(observation)

    def _without_own_memory(self, observation: Any, features: th.Tensor, z: th.Tensor) -> th.Tensor:
        if self.critic_layout == "memoryless":
            return self.critic_projection(self._critic_features(observation, features))
        return z.detach() if self.critic_layout == "reads" else z

    def step(self, observation: Any, state: th.Tensor) -> tuple[Summary, th.Tensor]:
        """Take in one observation per env. Return the summary, and a state for ``ais.remember`` to complete."""
        observation, state = self.ais.read(observation, state)
        features = self.ais.generator.encoder(observation)
        z, after = self.ais.step(observation, state, features)
        if self.critic_layout != "own":
            return Summary(z, self._without_own_memory(observation, features, z)), after
        _, own, last = state.split_with_sizes(self.state_sizes, 1)
        code = last[:, -self.actions.width :]
        critic, own = self.critic_extractor.step(self._critic_features(observation, features), code, own)
        return Summary(z, critic), th.cat([after[:, : self.state_sizes[0]], own, last], 1)

    def unroll(self, batch: Sequences) -> Summary:
        """Summarise each valid step of a batch, in the order of ``batch.steps``."""
        observation = self.ais.read_batch(batch)
        features = self.ais.generator.encoder(observation)
        z = self.ais.unroll(batch, features)
        if self.critic_layout != "own":
            critic = self._without_own_memory(observation, features, z)
        else:
            state = self.initial_state(batch.rewards.shape[1]) if batch.state is None else batch.state
            inputs = self._critic_features(observation, features), self.ais.previous_codes(batch)
            critic = self.critic_extractor.unroll(*inputs, state.split(self.state_sizes, 1)[1], batch.starts.bool())
        return Summary(batch.valid_rows(z), batch.valid_rows(critic))

    def choose(
        self,
        z: th.Tensor,
        masks: th.Tensor | None = None,
        deterministic: bool = False,
        generator: th.Generator | None = None,
    ) -> th.Tensor:
        """Pick actions. This builds no ``torch.distributions`` object, which would cost more than the networks."""
        latent = self.mlp_extractor.forward_actor(z)
        return self._pick(self.action_net(latent), latent, masks, deterministic, generator)

    def _pick(self, outputs: th.Tensor, latent: Any, masks: Any, deterministic: bool, generator: Any) -> th.Tensor:
        if isinstance(self.actions, DiscreteActions):
            return self.actions.choose(outputs, masks, deterministic, generator)
        if not deterministic:
            if isinstance(self.action_dist, StateDependentNoiseDistribution):
                outputs = outputs + self.action_dist.get_noise(latent)
            else:
                outputs = outputs.addcmul(th.empty_like(outputs).normal_(generator=generator), self.log_std.exp())
        return outputs.tanh() if self.squash_output else outputs

    def score(self, z: th.Tensor, actions: th.Tensor, masks: th.Tensor | None = None) -> Score:
        """Score each action, and the law that it was drawn from. Densities are per unit of the env's actions."""
        latent = self.mlp_extractor.forward_actor(z)
        if isinstance(self.actions, DiscreteActions):
            return self.actions.score(self.action_net(latent), masks, actions)
        if self.use_sde:
            distribution = self._get_action_dist_from_latent(latent)
            log_prob, entropy = distribution.log_prob(actions), distribution.entropy()
        else:  # Not by ``torch.distributions``, whose checks wait for the device
            errors = (actions - self.action_net(latent)) / self.log_std.exp()
            size = self.log_std.sum() + 0.5 * math.log(2 * math.pi) * self.actions.width
            log_prob, entropy = -0.5 * errors.square().sum(1) - size, (size + 0.5 * self.actions.width).expand(len(z))
        if self.actions.log_volume:
            assert entropy is not None
            log_prob, entropy = log_prob - self.actions.log_volume, entropy + self.actions.log_volume
        return Score(log_prob, -log_prob if entropy is None else entropy)

    def appraise(self, critic: th.Tensor, actions: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """Return V(z) and Q(z, a), each (batch,), in the units of the reward. Q is V if either lacks the action."""
        latent = self.mlp_extractor.forward_critic(critic)
        values = self.value_net(latent).view(-1) * self.value_scale
        if self.advantage_net is None or actions is None:
            return values, values
        # A table over discrete actions; first order in a continuous one, which is all that the gradient needs.
        return values, values + (self.advantage_net(latent) * self.actions.encode(actions)).sum(1) * self.value_scale

    def decide(
        self,
        observation: Any,
        state: th.Tensor,
        masks: th.Tensor | None = None,
        deterministic: bool = False,
        generator: th.Generator | None = None,
        actions: th.Tensor | None = None,
    ) -> Decision:
        """The whole step, on tensors: summarise, choose unless ``actions`` are given, and remember the actions."""
        summary, state = self.step(observation, state)
        if actions is None:
            actions = self.choose(summary.z, masks, deterministic, generator)
        return Decision(actions, summary, self.ais.remember(state, actions))

    def answer(self, request: Request, deterministic: bool) -> tuple[np.ndarray, tuple[np.ndarray]]:
        """Return the env's actions and the next state."""
        if len(request.state) >= self.large_batch and (answerer := _backends().select(self).make_answerer(self)):
            outputs, state = answerer(request.observation, request.state)
            chosen = self._pick(outputs, None, request.masks, deterministic, None)
            state[:, -self.actions.width :] = self.actions.encode(chosen)
        else:
            chosen, _, state = self.decide(request.observation, request.state, request.masks, deterministic)
        actions = self.actions.to_env(chosen.cpu().numpy())
        return actions if request.batched else actions.squeeze(0), (state.cpu().numpy(),)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """
        Act on one observation, or on one per env.

        :param observation: As the env gives it
        :param state: What the last call returned; None at first. sb3-contrib's maskable helpers drop it, so calls with
            ``action_masks``, no state and the very same ``episode_start`` array go on from each other.
        :param episode_start: True for each env whose episode has just begun
        :param deterministic: Take the likeliest action
        :param action_masks: True for each action that may be taken
        :return: The action, and the state to pass next time
        """
        kept = None
        if state is None and action_masks is not None and isinstance(episode_start, np.ndarray):
            kept = kept_state(self, episode_start)
            state = kept[0]
        if self._stateless_calls < FORGETFUL_CALLS:
            forgets = state is None and (episode_start is None or not np.all(episode_start))
            self._stateless_calls = self._stateless_calls + 1 if forgets else 0
            if self._stateless_calls == FORGETFUL_CALLS:
                warnings.warn(
                    "predict keeps being called without a state, so the agent has no memory. "
                    "Write: action, state = model.predict(obs, state, episode_start), or use sb3_ais.Agent.",
                    stacklevel=3,
                )
        with few_threads(self.is_small), th.inference_mode():
            request = read_request(self, observation, state, episode_start, action_masks)
            actions, next_state = self.answer(request, deterministic)
        if kept:
            kept[0] = next_state[0].copy()
        return actions, next_state

    def memory_state(self, state: Any) -> tuple[np.ndarray, ...]:
        """Unpack the AIS's memory from a state. An LSTM gives (h, c), each (layers, n_envs, width)."""
        memory = read_state(self, state)[:, : self.state_sizes[0]]
        return tuple(part.numpy(force=True) for part in self.ais.generator.memory.parts(memory))

    def with_action(self, state: Any, action: Any) -> tuple[np.ndarray, ...]:
        """Return ``state`` with the action that it remembers replaced, for when the env was given another."""
        state = read_state(self, state)
        return (self.ais.remember(state, read_actions(self, action, len(state))).numpy(force=True),)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        arrays, batched = self.layout.as_batch(observation)
        return self.ais.tensors(arrays), batched

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """Encode observations with no memory: one tensor, or the actor's and the critic's if they do not share it."""
        obs, _ = self.ais.read(obs, self.initial_state(len(self.layout.leaves[0].of(obs))))
        features = self.ais.generator.encoder(obs)
        return features if self.share_features_extractor else (features, self.critic_encoder(obs))

    def _state_before(self, obs: Any, states: Any, episode_starts: th.Tensor) -> th.Tensor:
        state = read_state(self, states, len(self.layout.leaves[0].of(obs)))
        return erase(state, th.as_tensor(episode_starts, device=self.device))

    def forward(  # type: ignore[override]
        self,
        obs: Any,
        lstm_states: Any,
        episode_starts: th.Tensor,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor, tuple[th.Tensor]]:
        """Take one step. Return the actions, their values (n_envs, 1), their log-probabilities and the next state."""
        masks = read_masks(self, obs, action_masks)
        chosen, (z, critic), state = self.decide(
            obs, self._state_before(obs, lstm_states, episode_starts), masks, deterministic
        )
        log_prob = self.score(z, chosen.detach(), masks).log_prob
        return self.actions.in_env_units(chosen), self.appraise(critic)[0][:, None], log_prob, (state,)

    def get_distribution(  # type: ignore[override]
        self, obs: Any, lstm_states: Any, episode_starts: th.Tensor
    ) -> tuple[Distribution, tuple[th.Tensor]]:
        """
        Return SB3's distribution over actions, before any mask, and the next state.

        That state remembers the likeliest action. If you take another, pass the state through ``with_action``.
        """
        state = self._state_before(obs, lstm_states, episode_starts)
        _, summary, state = self.decide(obs, state, self.actions.masks(obs), deterministic=True)
        law: Any = copy.copy(self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(summary.z)))
        if isinstance(self.actions, BoxActions) and not self.squash_output:
            normal, radius = law.distribution, summary.z.new_tensor(self.actions.radius)
            law.distribution = th.distributions.Normal(self.actions.in_env_units(normal.loc), normal.scale * radius)
            if isinstance(law, StateDependentNoiseDistribution):
                law.exploration_mat = law.exploration_mat * radius
                law.exploration_matrices = law.exploration_matrices * radius
        return law, (state,)

    def predict_values(self, obs: Any, lstm_states: Any, episode_starts: th.Tensor) -> th.Tensor:  # type: ignore[override]
        """Return the value of one observation per env, (n_envs, 1)."""
        return self.appraise(self.step(obs, self._state_before(obs, lstm_states, episode_starts))[0].critic)[0][:, None]

    def evaluate_actions(  # type: ignore[override]
        self, obs: Any, actions: th.Tensor, lstm_states: Any, episode_starts: th.Tensor, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """
        Return the values, log-probabilities and entropies along sequences.

        As in RecurrentPPO the sequences are equally long and laid end to end, one for each row of the state.
        """
        state = read_state(self, lstm_states)
        if len(actions) % len(state):
            raise ValueError(f"{len(actions)} steps do not divide into {len(state)} sequences, one per row of state.")
        fields = obs, self.actions.in_own_units(actions), episode_starts.float().flatten()
        seen, taken, starts = (each(lambda part: part.unflatten(0, (len(state), -1)).swapaxes(0, 1), f) for f in fields)
        summary = self.unroll(Sequences(seen, taken, 0 * starts, seen, starts=starts, state=state))
        z, critic = (part.unflatten(0, starts.shape).swapaxes(0, 1).flatten(0, 1) for part in summary)
        log_prob, entropy, _ = self.score(z, fields[1], read_masks(self, obs, action_masks))
        return self.appraise(critic)[0][:, None], log_prob, entropy

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._options | self.ais.options

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        """Read a file of ``save``."""
        saved = th.load(path, map_location="cpu", weights_only=False)
        migration.upgrade_policy_arguments(saved["data"])
        policy = cls(**saved["data"])
        policy.load_state_dict(saved["state_dict"])
        _backends().select(policy.to(get_device(device)))
        return policy

    def save(self, path: str) -> None:
        with replace_safely(path) as file:
            super().save(file)  # type: ignore[arg-type]

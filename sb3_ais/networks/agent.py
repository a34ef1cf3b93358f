"""The policy's networks, and the lean calls that the training loops make."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_ais.layout import Arrays, Key, Layout
from sb3_ais.networks import fast
from sb3_ais.networks.actions import BoxActions, DiscreteActions, Score, make_actions
from sb3_ais.networks.encoders import ObservationEncoder, Preprocessed
from sb3_ais.networks.extractor import ACTION_GAIN, AISFeaturesExtractor
from sb3_ais.networks.heads import AISHeads
from sb3_ais.networks.memory import erase
from sb3_ais.networks.migration import upgrade_weights
from sb3_ais.networks.runtime import has_hooks
from sb3_ais.networks.scaling import Standardiser

#: Up to this many parameters, and with no convolution, a second thread costs more than it saves.
SMALL_MODEL = 2_000_000
#: What a subclass may override: training, ``predict``, ``inspect`` and export all go through these.
OPEN_METHODS = ("step", "unroll", "choose", "score", "appraise", "next_state")


class Summary(NamedTuple):
    """What the actor (the AIS z) and the critic know of a history, each (batch, size)."""

    z: th.Tensor
    critic: th.Tensor


def _critic_layout(shared_lstm: bool | None, enable_critic_lstm: bool | None, share_encoder: bool) -> str:
    """Read RecurrentPPO's three switches. If none is set, one memory is trained by every loss."""
    if shared_lstm and (enable_critic_lstm or not share_encoder):
        raise ValueError("shared_lstm=True needs enable_critic_lstm=False and share_features_extractor=True.")
    if shared_lstm:
        return "reads"
    if shared_lstm is None and enable_critic_lstm is None and share_encoder:
        return "trains"
    return "memoryless" if enable_critic_lstm is False else "own"


def _apply_action_units(policy: "AISNetworks", _: Any) -> None:
    if isinstance(policy.actions, BoxActions):
        policy.actions.use_units(of_range=bool(policy.actions_in_range_units))


class AISNetworks(ActorCriticPolicy):
    """
    An actor, a critic and the AIS heads on a recurrent extractor. Takes ``ActorCriticPolicy``'s arguments, and these.

    A state is flat, (n_envs, state_dim): the AIS's memory, the critic's if it has one, then the code of the previous
    action. All zeros starts an episode.

    :param lstm_hidden_size: Width of the memory
    :param n_lstm_layers: Its number of layers
    :param shared_lstm: As in RecurrentPPO, the critic reads the actor's memory without training it
    :param enable_critic_lstm: Give the critic a memory of its own (True) or none (False)
    :param lstm_kwargs: Options of the memory: ``horizon``; ``dropout`` and ``bias`` for the LSTM and GRU;
        ``channels`` and ``order`` for the Legendre memory
    :param memory: ``"lstm"``, ``"gru"`` or ``"legendre"``
    :param normalize_memory: See ``AISFeaturesExtractor``
    :param action_gain: Likewise
    :param reward_per_action: See ``AISHeads``
    :param ais_target: What the transition head predicts: the next ``"observation"``, or the next ``"z"`` as a slowly
        moving copy of the extractor computes it
    :param ais_hidden_size: Width of the transition head's hidden layer
    :param action_values: Whether the critic estimates Q(z, a) beside V(z); set by the algorithm
    :param id_counts: See ``Layout``; set by the algorithm
    :param float_images: Likewise
    """

    features_extractor: AISFeaturesExtractor
    value_scale: th.Tensor
    actions_in_range_units: th.Tensor
    trained_with_masks: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        *,
        features_extractor_class: type[BaseFeaturesExtractor] = ObservationEncoder,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        lstm_hidden_size: int = 128,
        n_lstm_layers: int = 1,
        shared_lstm: bool | None = None,
        enable_critic_lstm: bool | None = None,
        lstm_kwargs: dict[str, Any] | None = None,
        memory: str = "lstm",
        normalize_memory: bool = True,
        action_gain: float = ACTION_GAIN,
        reward_per_action: bool = True,
        ais_target: str = "observation",
        ais_hidden_size: int = 128,
        action_values: bool = False,
        id_counts: dict[Key, np.ndarray] | None = None,
        float_images: bool = True,
        **kwargs: Any,
    ):
        if issubclass(features_extractor_class, AISFeaturesExtractor):
            raise ValueError("The policy builds its own AISFeaturesExtractor: pass the extractor that it should wrap.")
        if ais_target not in ("observation", "z"):
            raise ValueError(f"Unknown ais_target {ais_target!r}: choose 'observation' or 'z'.")
        # Set before SB3's constructor, which calls ``make_features_extractor`` and ``_build``.
        self.layout = Layout(observation_space, id_counts, not normalize_images, float_images)
        self.critic_layout = _critic_layout(shared_lstm, enable_critic_lstm, share_features_extractor)
        self.options: dict[str, Any] = {
            "share_features_extractor": share_features_extractor,
            "lstm_hidden_size": lstm_hidden_size,
            "n_lstm_layers": n_lstm_layers,
            "shared_lstm": shared_lstm,
            "enable_critic_lstm": enable_critic_lstm,
            "lstm_kwargs": lstm_kwargs,
            "memory": memory,
            "normalize_memory": normalize_memory,
            "action_gain": action_gain,
            "reward_per_action": reward_per_action,
            "ais_target": ais_target,
            "ais_hidden_size": ais_hidden_size,
            "action_values": action_values,
            "id_counts": id_counts,
            "float_images": float_images,
        }
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            {"pi": [64], "vf": [64]} if net_arch is None else net_arch,
            features_extractor_class=features_extractor_class,
            normalize_images=normalize_images,
            **kwargs,
        )
        if "log_std_init" in kwargs and isinstance(self.actions, BoxActions) and not self.squash_output:
            # As in SB3, a deviation that the user gives is in the env's units.
            stretch = th.as_tensor(np.log(self.actions.radius), dtype=th.float32)
            self.log_std.data -= stretch if self.log_std.shape[-1] == len(stretch) else stretch.mean()
            if self.use_sde:
                self.reset_noise()
        self.register_load_state_dict_pre_hook(upgrade_weights)
        self.register_load_state_dict_post_hook(_apply_action_units)

    def overrides(self, name: str) -> bool:
        """Whether a subclass, or an assignment to this object, has replaced one of our methods."""
        owner = next((cls for cls in type(self).__mro__ if name in vars(cls)), AISNetworks)
        return name in vars(self) or not (owner.__module__.startswith("sb3_ais.") or issubclass(AISNetworks, owner))

    def _make_encoder(self) -> BaseFeaturesExtractor:
        space, kwargs = self.observation_space, self.features_extractor_kwargs
        if issubclass(self.features_extractor_class, ObservationEncoder):
            return self.features_extractor_class(
                space, layout=self.layout, normalize_images=self.normalize_images, **kwargs
            )
        return Preprocessed(self.features_extractor_class(space, **kwargs), space, self.normalize_images)

    def make_features_extractor(self, encoder: BaseFeaturesExtractor | None = None) -> AISFeaturesExtractor:
        options = self.options
        layers = {} if options["n_lstm_layers"] == 1 else {"n_layers": options["n_lstm_layers"]}
        return AISFeaturesExtractor(
            self.observation_space,
            self.action_space,
            encoder or self._make_encoder(),
            options["lstm_hidden_size"],
            options["memory"],
            layers | (options["lstm_kwargs"] or {}),
            normalize_memory=options["normalize_memory"],
            action_gain=options["action_gain"],
        )

    def _build(self, lr_schedule: Schedule) -> None:
        self.register_buffer("value_scale", th.ones(()))
        self.register_buffer("actions_in_range_units", th.ones(()))
        self.register_buffer("trained_with_masks", th.zeros(()))
        super()._build(lr_schedule)
        ais, options = self.features_extractor, self.options
        # SB3's two aliases would store the extractor three times over.
        del self.pi_features_extractor, self.vf_features_extractor
        self.actions = ais.actions = make_actions(self.action_space, self.squash_output)
        self.share_features_extractor = options["share_features_extractor"]
        self.state_sizes = [ais.memory.state_dim, 0, self.actions.width]

        if self.critic_layout in ("own", "memoryless"):
            encoder = ais.encoder if self.share_features_extractor else self._make_encoder()
            if self.ortho_init and encoder is not ais.encoder:
                encoder.apply(lambda module: self.init_weights(module, 2**0.5))
            self.critic_encoder = encoder
            if self.critic_layout == "own":
                self.critic_extractor = self.make_features_extractor(encoder)
                self.state_sizes[1] = self.critic_extractor.memory.state_dim
            else:
                self.critic_projection = nn.Linear(encoder.features_dim, self.features_dim)
        self.advantage_net = None
        if options["action_values"]:
            self.advantage_net = nn.Linear(self.mlp_extractor.latent_dim_vf, self.actions.width)
            self.init_weights(self.advantage_net, 0.01)
        self.slow_extractor, predicted = None, self.layout
        if options["ais_target"] == "z":
            self.slow_extractor = copy.deepcopy(ais).requires_grad_(False)
            predicted = Layout(spaces.Box(-np.inf, np.inf, (self.features_dim,)))
        self.heads = AISHeads(
            predicted, self.features_dim, self.actions.width, options["ais_hidden_size"], options["reward_per_action"]
        )

        convolutional = any(isinstance(module, nn.Conv2d) for module in self.modules())
        self.is_small = not convolutional and sum(p.numel() for p in self.parameters()) <= SMALL_MODEL
        self.optimizer = self.make_optimizer(list(self.parameters()), lr_schedule(1))

    def make_optimizer(self, parameters: list[Any], learning_rate: float) -> th.optim.Optimizer:
        """Build the optimiser over parameters or groups of them."""
        return self.optimizer_class(parameters, lr=learning_rate, **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.options

    @property
    def device(self) -> th.device:
        return self.value_scale.device

    def initial_state(self, n_envs: int) -> th.Tensor:
        """The state at the start of an episode."""
        return th.zeros(n_envs, sum(self.state_sizes), device=self.device)

    def tensors(self, arrays: Arrays) -> Any:
        """Put a batch of observations on the device, in their own dtype."""
        device = self.device
        return self.layout.join({key: th.as_tensor(array, device=device) for key, array in arrays.items()})

    def observe(self, observation: Any) -> None:
        """Gather a batch for the encoders' running statistics."""
        for module in self.modules():
            if isinstance(module, ObservationEncoder):
                module.observe(observation)

    def input_statistics(self) -> list[Standardiser]:
        """The encoders' running statistics."""
        encoders = [module for module in self.modules() if isinstance(module, ObservationEncoder)]
        return [module for encoder in encoders for module in encoder.modules() if isinstance(module, Standardiser)]

    def _critic_features(self, observation: Any, features: th.Tensor) -> th.Tensor:
        return features if self.share_features_extractor else self.critic_encoder(observation)

    def _without_own_memory(self, observation: Any, features: th.Tensor, z: th.Tensor) -> Summary:
        if self.critic_layout == "memoryless":
            return Summary(z, self.critic_projection(self._critic_features(observation, features)))
        return Summary(z, z.detach() if self.critic_layout == "reads" else z)

    def step(self, observation: Any, state: th.Tensor) -> tuple[Summary, list[th.Tensor]]:
        """Take in one observation per env. Return the summary, and the memories for ``next_state``."""
        ais = self.features_extractor
        memory, critic_memory, action_code = state.split_with_sizes(self.state_sizes, 1)
        features = ais.encoder(observation)
        z, memory = ais.step(features, action_code, memory)
        if self.critic_layout != "own":
            return self._without_own_memory(observation, features, z), [memory]
        features = self._critic_features(observation, features)
        critic, critic_memory = self.critic_extractor.step(features, action_code, critic_memory)
        return Summary(z, critic), [memory, critic_memory]

    def next_state(self, memories: list[th.Tensor], actions: th.Tensor) -> th.Tensor:
        """Complete the state that ``step`` began with the actions taken."""
        return th.cat([*memories, self.actions.encode(actions)], 1)

    def _before_each_step(self, action_codes: th.Tensor, state: th.Tensor, starts: th.Tensor) -> tuple[th.Tensor, ...]:
        """The two memories at the start of the sequences, and the code of the action before each step."""
        memory, critic_memory, first_code = state.split_with_sizes(self.state_sizes, 1)
        return memory, critic_memory, erase(th.cat([first_code, action_codes[: -len(state)]]), starts)

    def unroll(self, observation: Any, action_codes: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> Summary:
        """
        Summarise every step of a batch of sequences.

        :param observation: Time-major and flat, (time * batch, ...)
        :param action_codes: Codes of the actions taken after those observations, (time * batch, width)
        :param state: The state before the first step
        :param episode_starts: (time, batch)
        """
        ais = self.features_extractor
        memory, critic_memory, previous = self._before_each_step(action_codes, state, episode_starts)
        features = ais.encoder(observation)
        z = ais.unroll(features, previous, memory, episode_starts)
        if self.critic_layout != "own":
            return self._without_own_memory(observation, features, z)
        features = self._critic_features(observation, features)
        return Summary(z, self.critic_extractor.unroll(features, previous, critic_memory, episode_starts))

    @th.no_grad()
    def slow_z(self, observation: Any, action_codes: th.Tensor, state: th.Tensor, starts: th.Tensor) -> th.Tensor:
        """The z that the slow copy of the extractor makes of ``unroll``'s arguments."""
        slow = self.slow_extractor
        assert slow is not None
        memory, _, previous = self._before_each_step(action_codes, state, starts)
        return slow.unroll(slow.encoder(observation), previous, memory, starts)

    def actor_modules(self) -> list[Any]:
        """What leads from z to the logits or mean actions."""
        return [*self._hidden_layers("policy_net", self.mlp_extractor.forward_actor), self.action_net]

    def _hidden_layers(self, name: str, whole: Any) -> list[Any]:
        """One of the two networks of the ``MlpExtractor``: layer by layer, unless someone has changed what it does."""
        net = getattr(self.mlp_extractor, name) if type(self.mlp_extractor) is MlpExtractor else None
        return list(net) if type(net) is nn.Sequential and not has_hooks(net) else [whole]

    def choose(
        self,
        z: th.Tensor,
        masks: th.Tensor | None = None,
        deterministic: bool = False,
        generator: th.Generator | None = None,
    ) -> th.Tensor:
        """Pick actions. This builds no ``torch.distributions`` object, which would cost more than the networks."""
        *hidden, last = self.actor_modules()
        latent = fast.mlp(hidden, z)
        outputs, actions = last(latent), self.actions
        if isinstance(actions, DiscreteActions):
            return actions.choose(outputs, masks, deterministic, generator)
        if not deterministic:
            if isinstance(self.action_dist, StateDependentNoiseDistribution):
                outputs = outputs + self.action_dist.get_noise(latent)
            else:
                outputs = outputs.addcmul(th.empty_like(outputs).normal_(generator=generator), self.log_std.exp())
        return outputs.tanh() if self.squash_output else outputs

    def score(self, z: th.Tensor, actions: th.Tensor, masks: th.Tensor | None = None) -> Score:
        """Score each action, and the law that it was drawn from. Densities are per unit of the env's actions."""
        modules = self.actor_modules()
        if isinstance(self.actions, DiscreteActions):
            return self.actions.score(fast.mlp(modules, z), masks, actions)
        distribution = self._get_action_dist_from_latent(fast.mlp(modules[:-1], z))
        log_prob, entropy = distribution.log_prob(actions), distribution.entropy()
        if self.actions.log_volume:
            assert entropy is not None
            log_prob, entropy = log_prob - self.actions.log_volume, entropy + self.actions.log_volume
        return Score(log_prob, -log_prob if entropy is None else entropy)

    def appraise(self, critic: th.Tensor, action_codes: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """Return V(z) and Q(z, a), each (batch,), in the units of the reward. Q is V if either lacks the action."""
        hidden = self._hidden_layers("value_net", self.mlp_extractor.forward_critic)
        if self.advantage_net is None or action_codes is None:
            values = fast.mlp([*hidden, self.value_net], critic).view(-1) * self.value_scale
            return values, values
        latent = fast.mlp(hidden, critic)
        values = self.value_net(latent).view(-1) * self.value_scale
        # A table over discrete actions; first order in a continuous one, which is all that the gradient needs.
        return values, values + (self.advantage_net(latent) * action_codes).sum(1) * self.value_scale

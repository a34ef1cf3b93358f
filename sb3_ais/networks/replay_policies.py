"""The policies that learn from replay. Their critics work in units of ``value_scale`` rewards."""

import math
from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution, SquashedDiagGaussianDistribution
from stable_baselines3.common.type_aliases import Schedule
from torch import nn
from torch.nn import functional as F

from sb3_ais.networks.actions import MASKED, Score
from sb3_ais.networks.policies import AISPolicy

#: The middle and the half-width of the range of a log deviation, into which it is squashed
LOG_STD_MIDDLE, LOG_STD_REACH = -1.5, 3.5
#: The factor by which an action enters a critic. At the size of one number of z it would be slow to matter.
CRITIC_ACTION_GAIN = 3.0
_SIZES = {"lstm_hidden_size": 64, "ais_hidden_size": 64}


def _arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Fill in the defaults, and refuse a critic with a memory of its own."""
    for name, only in {"share_features_extractor": True, "shared_lstm": None, "enable_critic_lstm": None}.items():
        if kwargs.get(name, only) != only:
            raise ValueError(f"An agent that learns from replay has one memory for all its parts: remove {name}.")
    return _SIZES | {"activation_fn": nn.ReLU} | kwargs


def _widths(net_arch: Any, **defaults: list[int]) -> dict[str, list[int]]:
    if net_arch is None or not isinstance(net_arch, dict):
        return defaults if net_arch is None else dict.fromkeys(defaults, net_arch)
    if unknown := net_arch.keys() - defaults.keys():
        raise ValueError(f"net_arch has no part {min(unknown)!r} here: use {' and '.join(map(repr, defaults))}.")
    return defaults | net_arch


class QPolicy(AISPolicy):
    """
    Dueling Q-values, played ε-greedily: V(z), plus an advantage for each choice of the action.

    :param net_arch: The hidden layers of both streams, or by ``"pi"`` (the advantages) and ``"vf"``
    """

    exploration_rate: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        **kwargs: Any,
    ):
        widths = _widths(net_arch, pi=[128], vf=[64])
        super().__init__(observation_space, action_space, lr_schedule, widths, **_arguments(kwargs))
        self.register_buffer("exploration_rate", th.zeros(()))
        self.value_net.weight.data *= 0.01

    def value_layers(self) -> list[Any]:
        """The layers to which its values are proportional."""
        return [self.value_net, self.action_net]

    def _options_of(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        kind: Any = self.actions
        return kind.options(outputs, masks).view(len(outputs), len(kind.counts), -1)

    def advantages(self, z: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
        """Those of every option, (batch, choices, options)."""
        return self._options_of(self.action_net(self.mlp_extractor.forward_actor(z)), masks)

    def q_values(self, z: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Q(z, a), (1, batch)."""
        taken = self.advantages(z).gather(2, actions.long().view(len(z), -1, 1)).sum((1, 2))
        return self.value_net(self.mlp_extractor.forward_critic(z)).T + taken

    def appraise(self, critic: th.Tensor, actions: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        best = self.advantages(critic).argmax(2)
        values = self.q_values(critic, best)[0] * self.value_scale
        return values, values if actions is None else self.q_values(critic, actions)[0] * self.value_scale

    def exploring(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """Outputs under which the draws of ``DiscreteActions`` are ε-greedy, each choice on its own."""
        kind: Any = self.actions
        options = self._options_of(outputs, masks)
        allowed, greedy = options > MASKED / 2, F.one_hot(options.argmax(2), options.shape[2])
        rate = self.exploration_rate
        logs = (rate / allowed.sum(2, keepdim=True).clamp(min=1) + (1 - rate) * greedy).clamp(min=1e-30).log()
        return kind.outputs(logs)

    def _pick(self, outputs: th.Tensor, latent: Any, masks: Any, deterministic: bool, generator: Any) -> th.Tensor:
        logits = outputs if deterministic else self.exploring(outputs, masks)
        return super()._pick(logits, latent, masks, deterministic, generator)

    def score(self, z: th.Tensor, actions: th.Tensor, masks: th.Tensor | None = None) -> Score:
        kind: Any = self.actions
        return kind.score(self.exploring(self.action_net(self.mlp_extractor.forward_actor(z)), masks), masks, actions)

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        return self.action_dist.proba_distribution(self.exploring(self.action_net(latent_pi), None))


class SoftPolicy(AISPolicy):
    """
    A squashed Gaussian actor, and critics of z and the action with LayerNorm.

    :param net_arch: The hidden layers of all of them, or by ``"pi"`` and ``"qf"``
    :param n_critics: The number of critics
    """

    action_dist: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        *,
        n_critics: int = 2,
        **kwargs: Any,
    ):
        if not (isinstance(n_critics, int) and n_critics >= 1):
            raise ValueError(f"n_critics must be a positive integer, not {n_critics!r}.")
        self._own: dict[str, Any] = {"net_arch": _widths(net_arch, pi=[64, 64], qf=[128, 128]), "n_critics": n_critics}
        if "features_extractor_class" not in kwargs:
            kwargs.setdefault("features_extractor_kwargs", {"features_dim": 64})
        kwargs = {"log_std_init": -3.0} | _arguments(kwargs) | {"squash_output": kwargs.get("use_sde", False)}
        super().__init__(observation_space, action_space, lr_schedule, {"pi": self._own["net_arch"]["pi"]}, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        self._squash_output = True
        super()._build(lr_schedule)
        del self.value_net
        width, own = self.actions.width, self._own
        if self.use_sde:
            self.action_dist.learn_features = True
        else:
            del self.log_std
            self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, 2 * width)
            self.init_weights(self.action_net, 0.01)
            self.action_net.bias.data[width:] = math.atanh((math.log(0.7) - LOG_STD_MIDDLE) / LOG_STD_REACH)
        sizes = [self.features_dim + width, *own["net_arch"]["qf"]]
        self.critics: Any = nn.ModuleList(self._critic(sizes) for _ in range(own["n_critics"]))
        self.make_optimizer(list(self.parameters()), lr_schedule(1))

    def _critic(self, sizes: list[int]) -> nn.Sequential:
        blocks = [(nn.Linear(*pair), nn.LayerNorm(pair[1]), self.activation_fn()) for pair in pairwise(sizes)]
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(sizes[-1], 1))

    def value_layers(self) -> list[Any]:
        """The layers to which its values are proportional."""
        return [critic[-1] for critic in self.critics]

    def _law(self, outputs: th.Tensor, latent: Any) -> tuple[th.Tensor, th.Tensor]:
        """The mean and the log deviation before the tanh. With gSDE they are those over all draws of its noise."""
        if self.use_sde:
            return outputs, 0.5 * (latent.square() @ self.get_std().square() + 1e-6).log()
        mean, width = outputs.chunk(2, 1)
        return mean, LOG_STD_MIDDLE + LOG_STD_REACH * width.tanh()

    def get_std(self) -> th.Tensor:
        """The deviations of gSDE's weights."""
        return self.action_dist.get_std(self.log_std)

    def sample(self, z: th.Tensor, noise: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Turn standard normal noise into actions and their log-densities, both with gradients."""
        latent = self.mlp_extractor.forward_actor(z)
        mean, log_std = self._law(self.action_net(latent), latent)
        drawn = mean + log_std.exp() * noise
        squeeze = 2 * (math.log(2) - drawn - F.softplus(-2 * drawn))  # The log of the slope of the tanh
        return drawn.tanh(), -(0.5 * noise.square() + log_std + 0.5 * math.log(2 * math.pi) + squeeze).sum(1)

    def q_values(self, z: th.Tensor, actions: th.Tensor, constant: bool = False) -> th.Tensor:
        """Each critic's Q(z, a), (critics, batch). If ``constant``, their weights get no gradient."""
        inputs = th.cat([z, CRITIC_ACTION_GAIN * actions], 1)
        if not constant:
            return th.stack([critic(inputs)[:, 0] for critic in self.critics])
        fixed = [{name: part.detach() for name, part in critic.named_parameters()} for critic in self.critics]
        return th.stack(
            [th.func.functional_call(*pair, inputs)[:, 0] for pair in zip(self.critics, fixed, strict=True)]
        )

    def appraise(self, critic: th.Tensor, actions: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        values = self.q_values(critic, self.choose(critic, deterministic=True)).amin(0) * self.value_scale
        return values, values if actions is None else self.q_values(critic, actions).amin(0) * self.value_scale

    def _pick(self, outputs: th.Tensor, latent: Any, masks: Any, deterministic: bool, generator: Any) -> th.Tensor:
        if self.use_sde:
            return super()._pick(outputs, latent, masks, deterministic, generator)
        if deterministic:
            return outputs[:, : self.actions.width].tanh()
        mean, log_std = self._law(outputs, latent)
        return mean.addcmul(th.empty_like(mean).normal_(generator=generator), log_std.exp()).tanh()

    def score(self, z: th.Tensor, actions: th.Tensor, masks: th.Tensor | None = None) -> Score:
        log_prob = self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(z)).log_prob(actions)
        return Score(log_prob, -log_prob)

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        law = SquashedDiagGaussianDistribution(self.actions.width)
        return law.proba_distribution(*self._law(self.action_net(latent_pi), latent_pi))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._own

"""The recurrent AIS generator."""

import inspect
import math
from numbers import Integral
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch.nn import functional as F

from sb3_ais._checks import flag
from sb3_ais.networks.actions import make_actions
from sb3_ais.networks.encoders import ObservationEncoder, Preprocessed
from sb3_ais.networks.legendre import LegendreMemory
from sb3_ais.networks.lookup import LookupMemory
from sb3_ais.networks.memory import GRUMemory, LSTMMemory, Memory, MinGRUMemory, erase
from sb3_ais.networks.migration import upgrade_weights

MEMORIES: dict[str, Any] = {
    "lstm": LSTMMemory,
    "gru": GRUMemory,
    "mingru": MinGRUMemory,
    "legendre": LegendreMemory,
    "lookup": LookupMemory,
}
#: A one-hot action is one input beside a hundred features. At their size the memory would hardly learn to use it.
ACTION_GAIN = 5.0
#: Added to the variance of the memory's output before that is normalised
NORM_EPSILON = 1e-5
_NEEDS_A_STATE = (
    "AISFeaturesExtractor is recurrent, and SB3's own algorithms pass it no action and no state. Train a stock "
    "algorithm on sb3_ais.envs.VecAIS(venv, ais), whose observation is z, or use AISPPO."
)


def make_memory(memory: str | type[Memory], input_dim: int, hidden_size: int, options: dict[str, Any]) -> Memory:
    """Build a memory from its name or class, refusing options that it does not have."""
    cls = MEMORIES.get(memory) if isinstance(memory, str) else memory
    if not (isinstance(cls, type) and issubclass(cls, Memory)):
        raise ValueError(f"Unknown memory {memory!r}: choose {', '.join(map(repr, MEMORIES))} or a subclass of Memory.")
    known = dict(list(inspect.signature(cls).parameters.items())[2:])
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    for option, value in (options | {"hidden_size": hidden_size}).items():
        if option not in (*known, "hidden_size") and not takes_any:
            typed = "n_lstm_layers" if option == "n_layers" else option
            raise ValueError(f"The {cls.__name__} has no option {typed!r}: remove it. It has {list(known)}.")
        if isinstance(memory, str) and option == "bias":
            flag(option, value)
        is_size = option == "hidden_size" or (isinstance(memory, str) and option not in ("bias", "dropout"))
        if is_size and not (isinstance(value, Integral) and int(value) >= 1):
            raise ValueError(f"The memory's {option} must be a positive integer, not {value!r}.")
    built = cls(input_dim, hidden_size, **options)  # type: ignore[call-arg]
    if not isinstance(memory, str):
        sizes = [getattr(built, name, 0) for name in ("output_dim", "state_dim")]
        if [part.shape for part in built.step(th.zeros(3, input_dim), th.zeros(3, sizes[1]))] != [
            (3, n) for n in sizes
        ]:
            raise ValueError(f"{cls.__name__}.step must return an output and a state, of its output_dim and state_dim.")
    return built


class AISFeaturesExtractor(BaseFeaturesExtractor):
    """
    Compress a history recursively: (observation, previous action, state) -> (z, state).

    z is the memory's output beside the encoded observation, so the present is there without being remembered.

    :param observation_space: The observation space
    :param action_space: The action space
    :param encoder: Any SB3 features extractor; by default an ``ObservationEncoder``
    :param hidden_size: Width of the memory
    :param memory: ``"lstm"``, ``"gru"``, ``"mingru"``, ``"legendre"``, ``"lookup"`` or a subclass of ``Memory``
    :param memory_kwargs: Options of the memory
    :param normalize_images: Whether to divide images by 255
    :param normalize_memory: Whether the memory's output enters z with mean 0 and variance 1. Otherwise it starts ten
        times fainter than the observation, and noisy gradients can shut its gates before it has been of use.
    :param action_gain: The factor by which the code of the previous action enters the memory
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space | None = None,
        encoder: BaseFeaturesExtractor | None = None,
        hidden_size: int = 128,
        memory: str | type[Memory] = "lstm",
        memory_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        normalize_memory: bool = True,
        action_gain: float = ACTION_GAIN,
    ):
        if action_space is None:
            raise ValueError(_NEEDS_A_STATE)
        if not (isinstance(action_gain, int | float) and 0 <= action_gain < math.inf):
            raise ValueError(f"action_gain must be a number of at least 0, not {action_gain!r}.")
        if encoder is None:
            encoder = ObservationEncoder(observation_space, normalize_images=normalize_images)
        elif not isinstance(encoder, ObservationEncoder | Preprocessed):
            encoder = Preprocessed(encoder, observation_space, normalize_images)
        actions = make_actions(action_space)
        recurrence = make_memory(memory, encoder.features_dim + actions.width, hidden_size, memory_kwargs or {})
        if normalize_memory and recurrence.output_dim < 3:
            raise ValueError("Normalising would erase a memory with under 3 outputs: set normalize_memory=False.")
        super().__init__(observation_space, recurrence.output_dim + encoder.features_dim)
        self.encoder, self.actions, self.memory = encoder, actions, recurrence
        self.normalize_memory, self.action_gain = normalize_memory, action_gain
        self.register_load_state_dict_pre_hook(upgrade_weights)

    def initial_state(self, n_envs: int) -> th.Tensor:
        """The state at the start of an episode, (n_envs, state_dim)."""
        return th.zeros(n_envs, self.memory.state_dim, device=next(self.parameters()).device)

    def forward(
        self, observation: Any, previous_action: Any = None, state: Any = None, episode_starts: th.Tensor | None = None
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        Take one step.

        :param observation: A batch of observations as tensors, not preprocessed
        :param previous_action: The actions that led to them
        :param state: From ``initial_state`` or the last call
        :param episode_starts: True where the state and the previous action are to be ignored, (n_envs,)
        :return: z, (n_envs, features_dim), and the next state
        """
        if state is None:
            raise ValueError(_NEEDS_A_STATE)
        code = self.actions.encode(self.actions.in_own_units(previous_action))
        if episode_starts is not None:
            code, state = erase(code, episode_starts), erase(state, episode_starts)
        return self.step(self.encoder(observation), code, state)

    def _inputs(self, features: th.Tensor, action_codes: th.Tensor) -> th.Tensor:
        return th.cat([features, action_codes * self.action_gain], 1)

    def _summary(self, outputs: th.Tensor, features: th.Tensor) -> th.Tensor:
        if self.normalize_memory:
            outputs = F.layer_norm(outputs, (self.memory.output_dim,), eps=NORM_EPSILON)
        return th.cat([outputs, features], 1)

    def step(self, features: th.Tensor, action_code: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Take one step from an encoded observation and previous action."""
        output, state = self.memory.step(self._inputs(features, action_code), state)
        return self._summary(output, features), state

    def advance(self, features: th.Tensor, action_codes: th.Tensor, state: th.Tensor, starts: th.Tensor) -> Any:
        """The memory's outputs along sequences, and its last state. The arguments are those of ``unroll``."""
        return self.memory(self._inputs(features, action_codes).view(*starts.shape, -1), state, starts)

    def unroll(
        self, features: th.Tensor, action_codes: th.Tensor, state: th.Tensor, episode_starts: th.Tensor
    ) -> th.Tensor:
        """Compute z along sequences. The inputs and z are (time * batch, ...); ``episode_starts`` is (time, batch)."""
        return self._summary(self.advance(features, action_codes, state, episode_starts)[0].flatten(0, 1), features)

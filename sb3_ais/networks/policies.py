"""The policy as users call it: RecurrentPPO's methods, with their arguments checked."""

import copy
import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution
from stable_baselines3.common.utils import get_device

from sb3_ais.layout import ACTION_MASK, Arrays
from sb3_ais.networks.actions import BoxActions, DiscreteActions
from sb3_ais.networks.agent import OPEN_METHODS, AISNetworks, Summary
from sb3_ais.networks.kept_states import kept_state
from sb3_ais.networks.memory import erase
from sb3_ais.networks.migration import upgrade_policy_arguments
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.networks.runtime import FewThreads
from sb3_ais.saving import replace_safely

#: Calls of ``predict`` in a row, with no state although no episode starts, that are taken for a forgetful loop
FORGETFUL_CALLS = 3
#: RecurrentPPO trains or acts through these. Here they only serve callers, so overriding one would change nothing.
CLOSED_METHODS = (
    "forward",
    "evaluate_actions",
    "get_distribution",
    "predict_values",
    "extract_features",
    "obs_to_tensor",
    "scale_action",
    "unscale_action",
    "_predict",
    "_get_action_dist_from_latent",
)


class Request(NamedTuple):
    """The arguments of ``predict``, checked and on the device."""

    observation: Any
    state: th.Tensor
    masks: th.Tensor | None
    batched: bool


class AISPolicy(AISNetworks):
    """The one class behind ``"MlpLstmPolicy"``, ``"CnnLstmPolicy"`` and ``"MultiInputLstmPolicy"``."""

    _stateless_calls = 0

    def __init__(self, *args: Any, normaliser: Normaliser | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        #: The ``VecNormalize`` of training. As in SB3, ``predict`` takes what comes out of it.
        self.normaliser = normaliser or Normaliser()
        self.check_overrides()

    def check_overrides(self) -> None:
        """Refuse a change of the policy that training would ignore, wholly or in part."""
        for name in CLOSED_METHODS:
            if self.overrides(name):
                raise ValueError(
                    f"{type(self).__name__} overrides {name}, which training never calls. Move the change into the "
                    f"methods that everything goes through: {', '.join(OPEN_METHODS)}."
                )
        if self.overrides("step") != self.overrides("unroll"):
            raise ValueError(
                f"{type(self).__name__} overrides one of step, which acts, and unroll, which trains. Override both."
            )

    @property
    def expects_masks(self) -> bool:
        """Whether training obeyed action masks that the observation does not hold, so that callers must pass them."""
        return bool(self.trained_with_masks)

    @expects_masks.setter
    def expects_masks(self, value: bool) -> None:
        self.trained_with_masks.fill_(float(value))

    def as_state(self, state: Any, n_envs: int | None = None) -> th.Tensor:
        """Check a state from ``predict``, as arrays or tensors, and return it as one tensor."""
        parts = state if isinstance(state, tuple | list) else [state]
        shapes = [tuple(np.shape(part)) for part in parts]
        expected = (shapes[0][0] if n_envs is None and shapes and shapes[0] else n_envs, sum(self.state_sizes))
        if shapes != [expected]:
            raise ValueError(
                f"The state has shape {', '.join(map(str, shapes))}; expected one array of shape {expected}, a row per "
                "env. Pass the state that predict returned for these envs, or None to start afresh."
            )
        return th.as_tensor(parts[0], dtype=th.float32, device=self.device)

    def masks_in(self, obs: Any) -> Any:
        """The action masks that a batch of observations holds, if any; an array for arrays, a tensor for tensors."""
        if not (isinstance(obs, dict) and ACTION_MASK in obs and isinstance(self.actions, DiscreteActions)):
            return None
        masks = obs[ACTION_MASK].reshape(obs[ACTION_MASK].shape[0], -1)
        if masks.shape[1] % self.actions.width:
            return None
        # ``VecFrameStack`` puts the newest last. ``VecNormalize`` moves a 0 or a 1, but never across 0.
        return masks[:, -self.actions.width :] > 0

    def masks_for(self, arrays: Arrays, action_masks: Any, n_envs: int) -> np.ndarray | None:
        """Combine and check the masks that were passed and those that the observation holds."""
        shown = self.masks_in(arrays)
        if action_masks is None:
            return shown
        if not isinstance(self.actions, DiscreteActions):
            raise ValueError("Action masks need a Discrete, MultiDiscrete or MultiBinary action space.")
        masks = self.actions.check_masks(action_masks, n_envs)
        return masks if shown is None else masks & shown

    def _masks(self, obs: Any, action_masks: Any) -> th.Tensor | None:
        """The masks for a caller's batch of tensors."""
        shown = self.masks_in(obs)
        if action_masks is None:
            if self.expects_masks:
                raise ValueError(
                    "This agent was trained with action masks, and would take illegal actions without them. Pass "
                    "action_masks=env.action_masks(), or train with sb3_ais.envs.MaskInObservation."
                )
            return shown
        given = action_masks.numpy(force=True) if isinstance(action_masks, th.Tensor) else action_masks
        masks = th.tensor(self.masks_for({}, given, len(self.layout.leaves[0].of(obs))), device=self.device)
        return masks if shown is None else masks & shown

    def read_request(
        self, observation: Any, state: Any, episode_start: Any, action_masks: Any, raw: bool = False
    ) -> Request:
        """Check the arguments of ``predict``, and erase the state where an episode starts. Normalise if ``raw``."""
        if self.training:
            self.set_training_mode(False)
        arrays, batched = self.layout.as_batch(observation)
        self.layout.require_finite(self.layout.join(arrays), "in a call of predict")
        # Copies, since torch refuses arrays that are read-only or reversed.
        arrays = {key: array.copy() for key, array in arrays.items()}
        n_envs = len(next(iter(arrays.values())))
        memory = self.initial_state(n_envs) if state is None else self.as_state(state, n_envs)
        if episode_start is not None:
            starts = np.asarray(episode_start, dtype=bool)
            if starts.size != n_envs:
                raise ValueError(f"episode_start has shape {starts.shape}; expected {(n_envs,)}, a flag per env.")
            if starts.any():
                memory = erase(memory, th.tensor(starts, device=self.device))
        tensors = self.tensors(arrays)
        if raw:
            tensors = self.layout.join(self.normaliser(self.layout.split(tensors)))
        masks = self._masks(tensors, action_masks)
        # In a batch such a row may be an agent that is out of the game, which the caller cannot leave out.
        if masks is not None and not batched and not masks.any():
            raise ValueError("The action mask rules out every action: it must leave at least one.")
        return Request(tensors, memory, masks, batched)

    def answer(self, request: Request, deterministic: bool) -> tuple[np.ndarray, tuple[np.ndarray]]:
        """Return the env's actions and the next state."""
        summary, memories = self.step(request.observation, request.state)
        chosen = self.choose(summary.z, request.masks, deterministic)
        actions = self.actions.to_env(chosen.cpu().numpy())
        return actions if request.batched else actions.squeeze(0), (self.next_state(memories, chosen).cpu().numpy(),)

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
        with FewThreads(self.is_small), th.inference_mode():
            request = self.read_request(observation, state, episode_start, action_masks)
            actions, next_state = self.answer(request, deterministic)
        if kept:
            kept[0] = next_state[0].copy()
        return actions, next_state

    def memory_state(self, state: Any) -> tuple[np.ndarray, ...]:
        """Unpack the AIS's memory from a state. An LSTM gives (h, c), each (layers, n_envs, width)."""
        memory = self.as_state(state)[:, : self.state_sizes[0]]
        return tuple(part.numpy(force=True) for part in self.features_extractor.memory.parts(memory))

    def with_action(self, state: Any, action: Any) -> tuple[np.ndarray, ...]:
        """Return ``state`` with the action that it remembers replaced, for when the env was given another."""
        memories = self.as_state(state)[:, : -self.actions.width]
        return (self.next_state([memories], self.read_actions(action, len(memories))).numpy(force=True),)

    def read_actions(self, action: Any, n_envs: int) -> th.Tensor:
        """Check one action of the env for each of ``n_envs``, and return them as the policy holds them."""
        actions = self.actions.read(action.numpy(force=True) if isinstance(action, th.Tensor) else action)
        if len(actions) != n_envs:
            raise ValueError(f"Got {len(actions)} actions for {n_envs} envs: pass one for each.")
        return actions.to(self.device)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        arrays, batched = self.layout.as_batch(observation)
        return self.tensors(arrays), batched

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """Encode observations with no memory: one tensor, or the actor's and the critic's if they do not share it."""
        features = self.features_extractor.encoder(obs)
        return features if self.share_features_extractor else (features, self.critic_encoder(obs))

    def _step_from(self, obs: Any, states: Any, episode_starts: th.Tensor) -> tuple[Summary, list[th.Tensor]]:
        state = self.as_state(states, len(self.layout.leaves[0].of(obs)))
        return self.step(obs, erase(state, th.as_tensor(episode_starts, device=self.device)))

    def forward(  # type: ignore[override]
        self,
        obs: Any,
        lstm_states: Any,
        episode_starts: th.Tensor,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor, tuple[th.Tensor]]:
        """Take one step. Return the actions, their values (n_envs, 1), their log-probabilities and the next state."""
        summary, memories = self._step_from(obs, lstm_states, episode_starts)
        masks = self._masks(obs, action_masks)
        chosen = self.choose(summary.z, masks, deterministic)
        values, log_prob = self.appraise(summary.critic)[0], self.score(summary.z, chosen.detach(), masks).log_prob
        return self.actions.in_env_units(chosen), values[:, None], log_prob, (self.next_state(memories, chosen),)

    def get_distribution(  # type: ignore[override]
        self, obs: Any, lstm_states: Any, episode_starts: th.Tensor
    ) -> tuple[Distribution, tuple[th.Tensor]]:
        """
        Return SB3's distribution over actions, before any mask, and the next state.

        That state remembers the likeliest action. If you take another, pass the state through ``with_action``.
        """
        summary, memories = self._step_from(obs, lstm_states, episode_starts)
        state = self.next_state(memories, self.choose(summary.z, self.masks_in(obs), deterministic=True))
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
        return self.appraise(self._step_from(obs, lstm_states, episode_starts)[0].critic)[0][:, None]

    def evaluate_actions(  # type: ignore[override]
        self, obs: Any, actions: th.Tensor, lstm_states: Any, episode_starts: th.Tensor, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """
        Return the values, log-probabilities and entropies along sequences.

        As in RecurrentPPO the sequences are equally long and laid end to end, one for each row of the state.
        """
        state = self.as_state(lstm_states)
        if len(actions) % len(state):
            raise ValueError(f"{len(actions)} steps do not divide into {len(state)} sequences, one per row of state.")
        order = th.arange(len(actions), device=self.device).view(len(state), -1).T.flatten()
        masks, actions = self._masks(obs, action_masks), self.actions.in_own_units(actions)
        obs = self.layout.join({key: values[order] for key, values in self.layout.split(obs).items()})
        starts = episode_starts.bool().flatten()[order].view(-1, len(state))
        summary = self.unroll(obs, self.actions.encode(actions[order]), state, starts)
        log_prob, entropy, _ = self.score(summary.z, actions[order], None if masks is None else masks[order])
        back = order.argsort()
        return self.appraise(summary.critic)[0][back, None], log_prob[back], entropy[back]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"normaliser": self.normaliser}

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        """Read a file of ``save``."""
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        upgrade_policy_arguments(saved["data"])
        policy = cls(**saved["data"])
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    def save(self, path: str) -> None:
        with replace_safely(path) as file:
            super().save(file)  # type: ignore[arg-type]

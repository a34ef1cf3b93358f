"""The policy as users call it: RecurrentPPO's methods, with their arguments checked."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution

from sb3_ais.layout import ACTION_MASK, Arrays
from sb3_ais.networks.actions import DiscreteActions
from sb3_ais.networks.agent import AISNetworks, Summary
from sb3_ais.networks.runtime import FewThreads
from sb3_ais.saving import replace_safely

#: Calls of ``predict`` in a row, with no state although no episode starts, that are taken for a forgetful loop
FORGETFUL_CALLS = 3


class Request(NamedTuple):
    """The arguments of ``predict``, checked and on the device."""

    observation: Any
    state: th.Tensor
    masks: th.Tensor | None
    batched: bool


class AISPolicy(AISNetworks):
    """The one class behind ``"MlpLstmPolicy"``, ``"CnnLstmPolicy"`` and ``"MultiInputLstmPolicy"``."""

    #: Whether training used action masks, so that acting without them deserves a warning
    expects_masks = False
    _stateless_calls = 0
    _kept_state: tuple[np.ndarray] | None = None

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

    def masks_for(self, arrays: Arrays, action_masks: Any, n_envs: int) -> np.ndarray | None:
        """Combine and check the masks that were passed and those that the observation holds."""
        if action_masks is None and ACTION_MASK not in arrays:
            return None
        sources = [masks for masks in (action_masks, arrays.get(ACTION_MASK)) if masks is not None]
        if not isinstance(self.actions, DiscreteActions):
            if action_masks is not None:
                raise ValueError("Action masks need a Discrete, MultiDiscrete or MultiBinary action space.")
            return None
        checked = [self.actions.check_masks(masks, n_envs) for masks in sources]
        if len(checked) == 2:
            return self.actions.check_masks(checked[0] & checked[1], n_envs)
        return checked[0]

    def read_request(self, observation: Any, state: Any, episode_start: Any, action_masks: Any) -> Request:
        """Check the arguments of ``predict``, and erase the state where an episode starts."""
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
                memory = memory * th.as_tensor(~starts.reshape(-1, 1), device=self.device)
        masks = self.masks_for(arrays, action_masks, n_envs)
        if masks is None and self.expects_masks:
            self.expects_masks = False
            warnings.warn(
                "This agent was trained with action masks and is acting without them. Pass action_masks=, use "
                "sb3-contrib's maskable evaluation helpers, or train with sb3_ais.envs.MaskInObservation.",
                stacklevel=4,
            )
        device_masks = None if masks is None else th.tensor(masks, device=self.device)
        return Request(self.tensors(arrays), memory, device_masks, batched)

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
        :param state: What the last call returned; None at first. Calls in a row that give ``episode_start`` and
            ``action_masks`` but no state go on from each other: sb3-contrib's maskable helpers drop the state.
        :param episode_start: True for each env whose episode has just begun
        :param deterministic: Take the likeliest action
        :param action_masks: True for each action that may be taken
        :return: The action, and the state to pass next time
        """
        keep = state is None and episode_start is not None and action_masks is not None
        if keep and self._kept_state is not None and len(self._kept_state[0]) == np.size(episode_start):  # type: ignore[arg-type]
            state = self._kept_state
        if self._stateless_calls < FORGETFUL_CALLS:
            forgets = state is None and (episode_start is None or not np.all(episode_start))
            self._stateless_calls = self._stateless_calls + 1 if forgets else 0
            if self._stateless_calls == FORGETFUL_CALLS:
                warnings.warn(
                    "predict keeps being called without a state, so the agent has no memory. "
                    "Write: action, state = model.predict(obs, state, episode_start).",
                    stacklevel=3,
                )
        with FewThreads(self.is_small), th.inference_mode():
            request = self.read_request(observation, state, episode_start, action_masks)
            summary, memories = self.step(request.observation, request.state)
            chosen = self.choose(summary.z, request.masks, deterministic)
            next_state = self.next_state(memories, chosen).cpu().numpy()
        if keep or self._kept_state is not None:
            self._kept_state = (next_state.copy(),) if keep else None
        actions = self.actions.to_env(chosen.cpu().numpy())
        return actions if request.batched else actions.squeeze(0), (next_state,)

    def memory_state(self, state: Any) -> tuple[np.ndarray, ...]:
        """Unpack the AIS's memory from a state. An LSTM gives (h, c), each (layers, n_envs, width)."""
        memory = self.as_state(state)[:, : self.state_sizes[0]]
        return tuple(part.numpy(force=True) for part in self.features_extractor.memory.parts(memory))

    def with_action(self, state: Any, action: Any) -> tuple[np.ndarray, ...]:
        """Return ``state`` with the action that it remembers replaced, for when the env was given another."""
        memories = self.as_state(state)[:, : -self.actions.width]
        actions = th.as_tensor(self.actions.from_env(np.asarray(action)), device=self.device)
        return (self.next_state([memories], actions).numpy(force=True),)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        arrays, batched = self.layout.as_batch(observation)
        return self.tensors(arrays), batched

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """Encode observations with no memory: one tensor, or the actor's and the critic's if they do not share it."""
        features = self.features_extractor.encoder(obs)
        return features if self.share_features_extractor else (features, self.critic_encoder(obs))

    def masks_in(self, obs: Any) -> th.Tensor | None:
        """The action masks in a batch of observations, if it holds any."""
        discrete = isinstance(self.actions, DiscreteActions)
        return obs[ACTION_MASK].bool() if isinstance(obs, dict) and ACTION_MASK in obs and discrete else None

    def _step_from(self, obs: Any, states: Any, episode_starts: th.Tensor) -> tuple[Summary, list[th.Tensor]]:
        state = self.as_state(states, len(self.layout.leaves[0].of(obs)))
        return self.step(obs, state * ~th.as_tensor(episode_starts, device=self.device).bool().view(-1, 1))

    def forward(  # type: ignore[override]
        self, obs: Any, lstm_states: Any, episode_starts: th.Tensor, deterministic: bool = False
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor, tuple[th.Tensor]]:
        """Take one step. Return the actions, their values (n_envs, 1), their log-probabilities and the next state."""
        summary, memories = self._step_from(obs, lstm_states, episode_starts)
        actions = self.choose(summary.z, self.masks_in(obs), deterministic)
        log_prob = self.score(summary.z, actions.detach(), self.masks_in(obs)).log_prob
        return actions, self.appraise(summary.critic)[0][:, None], log_prob, (self.next_state(memories, actions),)

    def get_distribution(  # type: ignore[override]
        self, obs: Any, lstm_states: Any, episode_starts: th.Tensor
    ) -> tuple[Distribution, tuple[th.Tensor]]:
        """
        Return SB3's distribution over actions, before any mask, and the next state.

        That state remembers the likeliest action. If you take another, pass the state through ``with_action``.
        """
        summary, memories = self._step_from(obs, lstm_states, episode_starts)
        state = self.next_state(memories, self.choose(summary.z, self.masks_in(obs), deterministic=True))
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(summary.z)), (state,)

    def predict_values(self, obs: Any, lstm_states: Any, episode_starts: th.Tensor) -> th.Tensor:  # type: ignore[override]
        """Return the value of one observation per env, (n_envs, 1)."""
        return self.appraise(self._step_from(obs, lstm_states, episode_starts)[0].critic)[0][:, None]

    def evaluate_actions(  # type: ignore[override]
        self, obs: Any, actions: th.Tensor, lstm_states: Any, episode_starts: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """
        Return the values, log-probabilities and entropies along sequences.

        As in RecurrentPPO the sequences are equally long and laid end to end, one for each row of the state.
        """
        state = self.as_state(lstm_states)
        if len(actions) % len(state):
            raise ValueError(f"{len(actions)} steps do not divide into {len(state)} sequences, one per row of state.")
        order = th.arange(len(actions), device=self.device).view(len(state), -1).T.flatten()
        obs = self.layout.join({key: values[order] for key, values in self.layout.split(obs).items()})
        starts = episode_starts.bool().flatten()[order].view(-1, len(state))
        summary = self.unroll(obs, self.actions.encode(actions[order]), state, starts)
        log_prob, entropy, _ = self.score(summary.z, actions[order], self.masks_in(obs))
        back = order.argsort()
        return self.appraise(summary.critic)[0][back, None], log_prob[back], entropy[back]

    def save(self, path: str) -> None:
        with replace_safely(path) as file:
            super().save(file)  # type: ignore[arg-type]

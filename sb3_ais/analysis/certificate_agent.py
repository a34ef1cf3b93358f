"""A trained agent as the certificate sees it: a function from batches of histories on a finite model to actions."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais.layout import PREVIOUS_REWARD
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.tabular import POMDP, reveal_rewards


class Decision(NamedTuple):
    """What the agent makes of a batch of histories. ``state`` does not hold the next action yet."""

    probs: np.ndarray
    z: np.ndarray
    state: np.ndarray


class Agent:
    """
    Wraps an agent of this package, RecurrentPPO, PPO or A2C.

    :param algorithm: The agent
    :param model: The model that it acts in. The attribute ``model`` also shows the rewards if the agent sees them.
    :param normaliser: The statistics that its observations went through, if any
    """

    def __init__(self, algorithm: BaseAlgorithm, model: POMDP, normaliser: VecNormalize | None = None):
        self.policy: Any = algorithm.policy
        if not isinstance(self.policy, ActorCriticPolicy):
            raise ValueError(f"Cannot certify {type(algorithm).__name__}: it needs an actor-critic policy.")
        space = algorithm.observation_space
        self.sees_rewards = isinstance(space, spaces.Dict) and set(space.spaces) == {"observation", PREVIOUS_REWARD}
        seen = space["observation"] if self.sees_rewards else space  # type: ignore[index]
        if seen != spaces.Discrete(model.n_observations) or algorithm.action_space != spaces.Discrete(model.n_actions):
            raise ValueError(
                f"The agent sees {space} and acts in {algorithm.action_space}, which does not fit {model}."
            )
        self.model, self.plain_obs, self._rewards = model, np.arange(model.n_observations), np.empty(0)
        if self.sees_rewards:
            self.model, self.plain_obs, self._rewards = reveal_rewards(model)
        self.n_plain_obs, self._normaliser = model.n_observations, normaliser
        #: Whether it has trained heads that predict the reward and the next observation
        self.predicts = getattr(algorithm, "predicts_observations", False)
        self.policy.set_training_mode(False)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.policy.device)

    @th.inference_mode()
    def decide(self, obs: np.ndarray, state: np.ndarray | None) -> Decision:
        """Extend each history by an observation of ``model``. Without a state, these are the first ones."""
        policy, size = self.policy, len(obs)
        observation: Any = self.plain_obs[obs]
        if self.sees_rewards:
            observation = {"observation": observation, PREVIOUS_REWARD: self._rewards[obs, None].astype(np.float32)}
        if self._normaliser is not None:
            observation = self._normaliser.normalize_obs(observation)
        observation, _ = policy.obs_to_tensor(observation)
        if isinstance(policy, AISPolicy):
            summary, memories = policy.step(
                observation, policy.initial_state(size) if state is None else self._tensor(state)
            )
            z, memory = summary.z, policy.next_state(memories, self._tensor(np.zeros(size, np.int64)))
            probs = policy.action_net(policy.mlp_extractor.forward_actor(z)).softmax(1)
        elif isinstance(policy, RecurrentActorCriticPolicy):
            layers, _, width = policy.lstm_hidden_state_shape
            before = np.zeros((size, 2 * layers * width), np.float32) if state is None else state
            parts = self._tensor(before).view(size, 2, layers, width).permute(1, 2, 0, 3).contiguous()
            law, after = policy.get_distribution(
                observation, (parts[0], parts[1]), self._tensor(np.zeros(size, np.float32))
            )
            z, memory = after[0][-1], th.stack(after).permute(2, 0, 1, 3).reshape(size, -1)
            probs = law.distribution.probs  # type: ignore[union-attr]
        else:
            z = probs = policy.get_distribution(observation).distribution.probs
            memory = probs[:, :0]
        exact = probs.numpy(force=True).astype(float)
        return Decision(exact / exact.sum(axis=1, keepdims=True), z.numpy(force=True), memory.numpy(force=True))

    def record(self, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Complete the states of a decision with the actions taken."""
        return self.policy.with_action((state,), actions)[0] if isinstance(self.policy, AISPolicy) else state

    @th.inference_mode()
    def predict(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The heads' reward ``[history, a]`` and law of the next plain observation ``[history, a, y]``."""
        size, n_actions = len(z), self.model.n_actions
        codes = self.policy.actions.encode(self._tensor(np.tile(np.arange(n_actions), size)))
        reward, laws = self.policy.heads.predict(th.cat([self._tensor(z.repeat(n_actions, axis=0)), codes], 1))
        (law,) = laws.values()
        return reward.view(size, n_actions).numpy(force=True), law["probs"].view(size, n_actions, -1).numpy(force=True)

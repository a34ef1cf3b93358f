"""A trained agent as the certificate sees it: a function from batches of histories on a finite model to actions."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais.algorithms.base import AISAlgorithm
from sb3_ais.layout import ACTION_MASK, PREVIOUS_REWARD
from sb3_ais.networks.normaliser import normalisers_of
from sb3_ais.networks.overrides import overrides
from sb3_ais.networks.planned import PlannedAgent
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.networks.replay_policies import QPolicy
from sb3_ais.networks.requests import read_request
from sb3_ais.tabular import POMDP, reveal_rewards

#: What leads from the probabilities of the actions to the action that is played
_PLAYING_METHODS = ("predict", "_predict", "choose", "decide", "answer")


class Decision(NamedTuple):
    """What the agent makes of a batch of histories. ``record`` puts the next action into ``state``."""

    probs: np.ndarray
    z: np.ndarray
    state: np.ndarray


def _require_known_play(algorithm: Any, policy: Any) -> None:
    """Refuse an agent whose actions may not be those that ``Agent.decide`` gives."""
    name, space = type(algorithm).__name__, algorithm.observation_space
    if (
        isinstance(policy, MaskableActorCriticPolicy)
        or (isinstance(policy, AISPolicy) and policy.expects_masks)
        or (isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces)
    ):
        raise ValueError(
            f"Cannot certify this {name}: it plays with action masks, which a finite model does not hold. "
            "Train it on a model in which a forbidden action has an outcome, such as a penalty."
        )
    if not isinstance(policy, ActorCriticPolicy):
        raise ValueError(f"Cannot certify {name}: it needs an actor-critic policy.")
    for owner, method in ((algorithm, "predict"), *((policy, method) for method in _PLAYING_METHODS)):
        if hasattr(owner, method) and overrides(owner, method):
            raise ValueError(
                f"Cannot certify this {name}: {type(owner).__name__} has its own {method}, so the probabilities of its "
                "actions are unknown."
            )


def _normalisers(algorithm: BaseAlgorithm | PlannedAgent, given: list[VecNormalize]) -> list[VecNormalize]:
    """What an observation with a reward in it goes through. An agent of this package needs none: it holds a copy."""
    if given:
        return given
    if isinstance(algorithm, AISAlgorithm | PlannedAgent):
        lost = algorithm.ais.normaliser.obstacle is not None
    else:
        given = normalisers_of(algorithm.get_env())
        # SB3 keeps the raw observation only under a VecNormalize.
        lost = not given and algorithm._last_original_obs is not None
    if lost:
        raise ValueError(
            "The agent was trained under VecNormalize and sees its rewards through it: pass that as `normaliser`, "
            "or its saved file as --normaliser on the command line."
        )
    return given


def _logits(law: Any) -> th.Tensor:
    if type(law) is not CategoricalDistribution:
        raise ValueError(f"Cannot certify the agent: how its {type(law).__name__} picks actions is unknown.")
    return law.distribution.logits


class Agent:
    """
    Wraps an agent of this package, RecurrentPPO, PPO or A2C.

    :param algorithm: The agent
    :param model: The model that it acts in. The attribute ``model`` also shows the rewards if the agent sees them.
    :param normalisers: What its observations go through, innermost first; if empty, what they did in training
    :param deterministic: Whether it takes its likeliest actions
    """

    def __init__(
        self,
        algorithm: BaseAlgorithm | PlannedAgent,
        model: POMDP,
        normalisers: list[VecNormalize],
        deterministic: bool,
    ):
        self.policy: Any = algorithm if isinstance(algorithm, PlannedAgent) else algorithm.policy
        _require_known_play(algorithm, self.policy)
        space = algorithm.observation_space
        self.sees_rewards = isinstance(space, spaces.Dict) and set(space.spaces) == {"observation", PREVIOUS_REWARD}
        seen = space["observation"] if self.sees_rewards else space  # type: ignore[index]
        if seen != spaces.Discrete(model.n_observations) or algorithm.action_space != spaces.Discrete(model.n_actions):
            raise ValueError(
                f"The agent sees {space} and acts in {algorithm.action_space}, which does not fit {model}."
            )
        # A VecNormalize leaves a Discrete observation as it is.
        self._normalisers = _normalisers(algorithm, normalisers) if self.sees_rewards else []
        self.model, self.plain_obs, self._rewards = model, np.arange(model.n_observations), np.empty(0)
        if self.sees_rewards:
            self.model, self.plain_obs, self._rewards = reveal_rewards(model)
        self.n_plain_obs, self._deterministic = model.n_observations, deterministic
        #: Whether it has heads for the reward and the next observation, and whether each was trained
        self.has_heads = isinstance(algorithm, AISAlgorithm) and algorithm.ais.slow_generator is None
        self.predicts = (False, False)
        if self.has_heads and isinstance(algorithm, AISAlgorithm):
            self.predicts = (algorithm.ais.predicts_rewards, algorithm.ais.predicts_observations)
        self.policy.set_training_mode(False)
        everything = np.arange(self.model.n_observations)
        once, again = (self.decide(everything, self.start(len(everything))) for _ in range(2))
        if not all(np.allclose(a, b, 1e-6, 1e-6) for a, b in zip(once, again, strict=True)):
            raise ValueError(
                "Cannot certify the agent: it answers one history in two ways, so its networks draw noise of their own."
            )

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.policy.device)

    def start(self, size: int) -> np.ndarray:
        """The states of so many episodes before their first observation."""
        if isinstance(self.policy, AISPolicy):
            return self.policy.initial_state(size).numpy(force=True)
        recurrent = isinstance(self.policy, RecurrentActorCriticPolicy)
        layers, _, width = self.policy.lstm_hidden_state_shape if recurrent else (0, 0, 0)
        return np.zeros((size, 2 * layers * width), np.float32)

    @th.inference_mode()
    def decide(self, obs: np.ndarray, state: np.ndarray) -> Decision:
        """Extend each history by an observation of ``model``."""
        policy, size = self.policy, len(obs)
        observation: Any = self.plain_obs[obs]
        if self.sees_rewards:
            observation = {"observation": observation, PREVIOUS_REWARD: self._rewards[obs, None].astype(np.float32)}
        for normaliser in self._normalisers:
            observation = normaliser.normalize_obs(observation)
        if isinstance(policy, AISPolicy):
            seen, before, *_ = read_request(policy, observation, state, None, None, raw=not self._normalisers)
            chosen, (z, _), memory = policy.decide(seen, before, deterministic=True)
            if isinstance(policy, PlannedAgent):
                logits = policy.actions.encode(chosen).log()
            else:
                logits = policy.action_net(policy.mlp_extractor.forward_actor(z))
            if isinstance(policy, QPolicy) and not self._deterministic:
                logits = policy.exploring(logits, None)
        elif isinstance(policy, RecurrentActorCriticPolicy):
            observation, _ = policy.obs_to_tensor(observation)
            layers, _, width = policy.lstm_hidden_state_shape
            parts = self._tensor(state).view(size, 2, layers, width).permute(1, 2, 0, 3).contiguous()
            law, after = policy.get_distribution(
                observation, (parts[0], parts[1]), self._tensor(np.zeros(size, np.float32))
            )
            z, memory = after[0][-1], th.stack(after).permute(2, 0, 1, 3).reshape(size, -1)
            logits = _logits(law)
        else:
            logits = _logits(policy.get_distribution(policy.obs_to_tensor(observation)[0]))
            z, memory = logits.exp(), logits[:, :0]
        probs = logits.cpu().double().softmax(1).numpy()
        if np.isnan(probs).any():
            raise ValueError("Cannot certify the agent: the probabilities of its actions are NaN.")
        if self._deterministic:
            probs = (probs.argmax(axis=1, keepdims=True) == np.arange(probs.shape[1])).astype(float)
        return Decision(probs, z.numpy(force=True), memory.numpy(force=True))

    @th.inference_mode()
    def record(self, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Complete the states of a decision with the actions taken."""
        if not isinstance(self.policy, AISPolicy):
            return state
        return self.policy.ais.remember(self._tensor(state), self._tensor(actions)).numpy(force=True)

    @th.inference_mode()
    def predict(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The heads' reward ``[history, a]`` and law of the next plain observation ``[history, a, y]``."""
        size, n_actions = len(z), self.model.n_actions
        codes = self.policy.actions.encode(self._tensor(np.tile(np.arange(n_actions), size)))
        reward, _, laws = self.policy.ais.heads.predict(th.cat([self._tensor(z.repeat(n_actions, axis=0)), codes], 1))
        (law,) = laws.values()
        return reward.view(size, n_actions).numpy(force=True), law["probs"].view(size, n_actions, -1).numpy(force=True)

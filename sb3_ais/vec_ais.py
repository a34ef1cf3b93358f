"""An env as an AIS sees it, for algorithms that have no memory of their own."""

import copy
import os
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ais import backends
from sb3_ais.data.endings import Endings
from sb3_ais.data.sequences import each
from sb3_ais.layout import Layout, parts_of, with_channels_first
from sb3_ais.networks.ais import AIS, as_ais
from sb3_ais.networks.memory import erase
from sb3_ais.networks.normaliser import normalisers_of
from sb3_ais.networks.requests import read_observation
from sb3_ais.threads import few_threads, is_small


def _shapes(space: spaces.Space) -> dict[Any, Any]:
    return {key: part.shape for key, part in parts_of(with_channels_first(space)).items()}


class VecAIS(VecEnvWrapper):
    """
    A VecEnv whose observation is z, so that any stock SB3 algorithm can act on a history.

    :param venv: A VecEnv like the one that the AIS was trained on, without any ``VecNormalize``: that is repeated here
    :param ais: An ``AIS``, such as ``model.ais``, or the path of its file. The wrapper takes a fixed copy.
    """

    def __init__(self, venv: VecEnv, ais: AIS | str | os.PathLike[str]):
        if not isinstance(venv, VecEnv):
            raise TypeError("VecAIS wraps a VecEnv: make one with stable_baselines3.common.env_util.make_vec_env.")
        self.ais = ais = copy.deepcopy(as_ais(ais)).eval()
        if _shapes(venv.observation_space) != _shapes(ais.observation_space) or venv.action_space != ais.action_space:
            raise ValueError(
                f"The AIS sees {ais.observation_space} and acts in {ais.action_space}; the env has "
                f"{venv.observation_space} and {venv.action_space}. Wrap it as it was wrapped in training."
            )
        if normalisers_of(venv):
            raise ValueError("VecAIS repeats the VecNormalize of training itself: put any other outside the VecAIS.")
        ais.normaliser.require_raw("")
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (ais.z_dim,), np.float32))
        backends.select(ais)
        self._small, self._state = is_small(ais), ais.initial_state(self.num_envs)
        self._endings = Endings(Layout(venv.observation_space), venv)

    def _step(self, observation: Any, state: th.Tensor) -> tuple[np.ndarray, th.Tensor]:
        with few_threads(self._small), th.no_grad():
            z, state = self.ais.step(read_observation(self.ais, observation, raw=True)[0], state)
        return z.cpu().numpy(), state

    def reset(self) -> np.ndarray:
        self._shown = copy.deepcopy(self.venv.reset())
        self._z, self._state = self._step(self._shown, self.ais.initial_state(self.num_envs))
        return self._z.copy()

    def step_async(self, actions: np.ndarray) -> None:
        taken = self.ais.generator.actions.read(actions).to(self.ais.device)
        self._state = self.ais.remember(self._state, taken)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        state = self._state
        if np.any(dones):
            self._finish_episodes(observation, np.flatnonzero(dones), infos)
            state = erase(state, th.tensor(np.asarray(dones), device=state.device))
        self._shown, (self._z, self._state) = copy.deepcopy(observation), self._step(observation, state)
        return self._z.copy(), rewards, dones, infos

    def _finish_episodes(self, observation: Any, ended: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Replace each last observation by its z. Where there is no sound one, the z before it stands in."""
        endings = self._endings
        endings.clear()
        for index in ended.tolist():
            endings.add(index, infos[index].get("terminal_observation"))
            infos[index]["terminal_observation"] = self._z[index]
        if rows := endings.rows:
            cut = np.array([infos[row].get("TimeLimit.truncated", False) for row in rows], bool)
            around = (
                each(lambda part: part[rows], endings.layout.split(shown)) for shown in (self._shown, observation)
            )
            sound, last = endings.believed(cut, *around)
            if len(sound):
                for row, z in zip(sound, self._step(endings.layout.join(last), self._state[sound])[0], strict=True):
                    infos[row]["terminal_observation"] = z


class VecAISReward(VecAIS):
    """A VecEnv that pays what an AIS predicts, in place of its own reward. See ``VecAIS`` for the arguments."""

    def __init__(self, venv: VecEnv, ais: AIS | str | os.PathLike[str]):
        super().__init__(venv, ais)
        if not self.ais.predicts_rewards:
            raise ValueError("The AIS predicts no reward: take one from recover_reward, or fit it to rewards.")
        self.observation_space = venv.observation_space

    def reset(self) -> Any:
        super().reset()
        return copy.deepcopy(self._shown)

    def step_async(self, actions: np.ndarray) -> None:
        ais = self.ais
        with few_threads(self._small), th.no_grad():
            taken = ais.generator.actions.read(actions).to(ais.device)
            inputs = th.cat([th.as_tensor(self._z, device=ais.device), ais.generator.actions.encode(taken)], 1)
            self._rewards = ais.heads.expected_reward(inputs).float().numpy(force=True)
        super().step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        _, _, dones, infos = super().step_wait()
        return copy.deepcopy(self._shown), self._rewards, dones, infos

    def _finish_episodes(self, *_: Any) -> None:
        pass

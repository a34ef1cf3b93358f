"""PPO and RecurrentPPO policies with our observation encoder, so that a comparison is about the rest."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_ais import backends
from sb3_ais.envs.minigrid import wrap_if_raw
from sb3_ais.layout import parts_of
from sb3_ais.networks.encoders import ObservationEncoder


def fit_observations(env: gym.Env) -> gym.Env:
    """Wrap an env whose observations SB3's buffers cannot hold: MiniGrid's, tuples, and ids that do not start at 0."""
    env = wrap_if_raw(env)
    space = env.observation_space
    unfit = isinstance(space, gym.spaces.Tuple) or any(
        part.shape is None or np.any(getattr(part, "start", 0)) for part in parts_of(space).values()
    )
    return gym.wrappers.FlattenObservation(env) if unfit else env


class _Unprocessed(BasePolicy):
    """Skips SB3's preprocessing, whose one-hot of a ``MultiDiscrete`` is a Python loop over the entries."""

    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        return features_extractor(obs)


def _with_encoder(policy: Any, build: Any, *args: Any, **kwargs: Any) -> None:
    encoder_kwargs = {"standardise": False} | (kwargs.get("features_extractor_kwargs") or {})
    build(
        *args, **kwargs | {"features_extractor_class": ObservationEncoder, "features_extractor_kwargs": encoder_kwargs}
    )
    backends.select(policy)


class EncoderPolicy(ActorCriticPolicy, _Unprocessed):  # type: ignore[misc]
    """PPO's policy on an ``ObservationEncoder``. Its statistics stay fixed: use ``VecNormalize`` for a ``Box``."""

    def __init__(self, *args: Any, **kwargs: Any):
        _with_encoder(self, super().__init__, *args, **kwargs)


class EncoderLstmPolicy(RecurrentActorCriticPolicy, _Unprocessed):  # type: ignore[misc]
    """RecurrentPPO's policy on an ``ObservationEncoder``."""

    def __init__(self, *args: Any, **kwargs: Any):
        _with_encoder(self, super().__init__, *args, **kwargs)

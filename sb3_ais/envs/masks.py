"""Reading the action masks of a VecEnv."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais.envs.probe import env_has, layers_of
from sb3_ais.layout import ACTION_MASK, parts_of


def _read(venv: VecEnv) -> Any:
    try:
        masks = venv.env_method("action_masks")
    except TypeError:
        masks = venv.get_attr("action_masks")
        if any(callable(mask) for mask in masks):
            raise
    except (EOFError, ConnectionError) as error:
        raise ValueError(
            "An env's process died in action_masks(). It must be a method without arguments: if it is an array, "
            "wrap the env in sb3_ais.envs.MaskInObservation."
        ) from error
    given = [mask for mask in masks if mask is not None]
    if len(given) == len(masks):
        return masks
    return [np.ones_like(given[0]) if mask is None else mask for mask in masks] if given else None


def mask_reader(venv: VecEnv) -> Callable[[], Any] | None:
    """
    Find the envs' ``action_masks``, a method or an array, in which None rules out nothing.

    :return: A function that gives the present masks. None if there are none, or the observation is known to hold them.
    """
    if isinstance(venv.action_space, spaces.Box):
        return None
    for layer in layers_of(venv):  # A VecEnv may answer for all its envs
        if callable(getattr(type(layer), "action_masks", None)):
            return layer.action_masks
    shown = ACTION_MASK in parts_of(venv.observation_space) and env_has(venv, "masks_in_observation")
    return partial(_read, venv) if not shown and env_has(venv, "action_masks") else None


def masks_of_evaluation(observation: Any) -> Any:
    """The masks that go with ``observation``, if SB3's ``evaluate_policy`` is calling with it. It passes none on."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not evaluate_policy.__code__:
        frame = frame.f_back
    if frame is None or frame.f_locals.get("observations") is not observation:
        return None
    read = mask_reader(frame.f_locals["env"])
    return read and read()

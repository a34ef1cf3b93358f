"""Asking a VecEnv about its envs, when it may implement little of SB3's interface beyond ``reset`` and ``step``."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper

_ABSENT = "_an_attribute_of_no_env"


def layers_of(venv: Any) -> list[Any]:
    """``venv`` and the VecEnvs under it, outermost first, whether or not they are ``VecEnvWrapper``s."""
    layers = [venv]
    for layer in layers:
        held = getattr(layer, "__dict__", {})
        inner = [value for value in (held.get("venv"), *held.values()) if isinstance(value, VecEnv | VectorEnv)]
        layers += [value for value in inner[:1] if value not in layers]
    return layers


def _ask(venv: VecEnv, name: str) -> bool | None:
    """The VecEnv's answer, or None if it fails to give one."""
    try:
        try:
            return bool(venv.has_attr(name))
        except AttributeError:  # A wrapper round something that lacks ``has_attr``
            return VecEnv.has_attr(venv, name)
    except Exception:
        return None


def env_has(venv: VecEnv, name: str) -> bool:
    """Whether the envs have an attribute for ``get_attr`` or ``env_method``. False if the VecEnv cannot say."""
    *wrappers, core = layers_of(venv)
    try:
        # A worker dies when asked to get an attribute that it lacks, which is how ``VecEnv.has_attr`` finds out.
        if isinstance(core, AsyncVectorEnv):
            return all(core.call("has_wrapper_attr", name))
        if isinstance(core, SubprocVecEnv):
            forwarded = all(isinstance(layer, VecEnvWrapper) for layer in wrappers)
            return bool((venv if forwarded else core).has_attr(name))
        answer, control = _ask(venv, name), _ask(venv, _ABSENT)
        if control is False:
            # Only an attribute that exists can fail in its own way, as a property does that needs a reset first.
            return answer is not False
        # A stub of ``get_attr`` answers None to every name, or fails.
        return bool(answer) and all(value is not None for value in venv.get_attr(name) or [None])
    except Exception:
        return False

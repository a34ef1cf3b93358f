"""Find the finite model that an agent plays, and refuse whatever stands between the two and may change the task."""

import os
import re

import gymnasium as gym
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from sb3_ais.envs.batched import wrappers_of
from sb3_ais.envs.finite import FiniteEnv
from sb3_ais.envs.finite_vec import FiniteVecEnv
from sb3_ais.tabular import MDP, POMDP, read_pomdp
from sb3_ais.tabular.models.simulator import simulator_of

Source = POMDP | gym.Env | VecEnv | str | os.PathLike
_RECORDERS = (
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.HumanRendering,
    gym.wrappers.RenderCollection,
)


def _obstacle(name: str) -> ValueError:
    return ValueError(
        f"Cannot certify through {name}, which may change the task. To certify the agent without it, pass the model."
    )


def _harmless() -> tuple[type, ...]:
    # Importing the zoo replaces Gymnasium's TimeLimit, so it is looked up anew.
    return (*FiniteVecEnv.honoured, *_RECORDERS, gym.wrappers.TimeLimit)


def _model_of_env(env: gym.Env) -> MDP:
    core = env.unwrapped
    if not isinstance(core, FiniteEnv):
        raise ValueError(f"A certificate needs a finite model, and {core} is not a FiniteEnv.")
    for wrapper in wrappers_of(env):
        if type(wrapper) not in _harmless() or vars(wrapper).keys() & {"reset", "step"}:
            raise _obstacle(f"the wrapper {type(wrapper).__name__}")
    for method in ("reset", "step"):
        if getattr(getattr(core, method), "__func__", None) is not getattr(FiniteEnv, method):
            raise _obstacle(f"{type(core).__name__}'s own {method}")
    if env.has_wrapper_attr("action_masks"):
        raise _obstacle("the env's action_masks")
    return core.model


def _models_in_processes(venv: SubprocVecEnv) -> list[MDP]:
    # An env that holds a lambda or a file kills its process if it is fetched, so only its description is:
    # "<Monitor<FiniteEnv instance>>".
    for index, text in enumerate(venv.env_method("__str__")):
        *wrappers, core = re.findall(r"<(\w+)(?=<| instance)", text) or [text]
        for name in wrappers:
            kinds = [cls for cls in _harmless() if cls.__name__ == name]
            if not any(venv.env_is_wrapped(cls, index)[0] for cls in kinds):
                raise _obstacle(f"the wrapper {name}")
        if core != FiniteEnv.__name__:
            raise _obstacle(f"{core} in another process")
    return venv.get_attr("model")


def _models_of(venv: VecEnv) -> list[MDP]:
    while isinstance(venv, VecEnvWrapper):
        if type(venv) not in (VecMonitor, VecCheckNan, VecVideoRecorder, VecNormalize):
            raise _obstacle(type(venv).__name__)
        venv = venv.venv
    if type(venv) in (DummyVecEnv, FiniteVecEnv):
        return [_model_of_env(env) for env in venv.envs]  # type: ignore[attr-defined]
    if type(venv) is not SubprocVecEnv:
        raise _obstacle(type(venv).__name__)
    return _models_in_processes(venv)


def find_model(source: Source | None) -> POMDP:
    """The POMDP behind an env, a registered id or a ``.POMDP`` file."""
    if isinstance(source, str) and source in gym.registry:
        source = gym.make(source)
    elif isinstance(source, str | os.PathLike):
        if not os.path.exists(source):
            raise ValueError(f"{os.fspath(source)!r} is neither a file nor a registered id such as sb3_ais/Tiger-v0.")
        return read_pomdp(source)
    model: object = source
    if isinstance(source, gym.Env | VecEnv):
        models = _models_of(source) if isinstance(source, VecEnv) else [_model_of_env(source)]
        if len({(simulator_of(each).fingerprint, each.discount) for each in models}) > 1:
            raise ValueError("The envs hold different models: pass the one on which to certify the agent.")
        model = models[0]
    if not isinstance(model, POMDP):
        raise ValueError(f"A certificate needs a POMDP, an env of one, its id or its file, not {model!r}.")
    return model

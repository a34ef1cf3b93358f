"""Which entry applies, and that the entries for whole families of envs train."""

import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from rl_zoo3.utils import ALGOS
from stable_baselines3.common import atari_wrappers

from sb3_ais.benchmark.plan import Protocol, plan_runs
from sb3_ais.benchmark.run import execute
from sb3_ais.cli import main
from sb3_ais.zoo.register import config_path
from tests.toys import BOX, Noise

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
SHORT = ["-n", "1", "--seed", "0", "--eval-freq", "-1", "-params", "n_envs:2", "n_steps:4"]


def train(*flags):
    """Train for one rollout, and return the model and the entry that the zoo saved beside it."""
    main(["train", *flags, *SHORT])
    (path,) = Path("logs").glob("*/*/*.zip")
    model = ALGOS[path.parts[1]].load(path)
    assert model._n_updates > 0
    return model, dict(yaml.unsafe_load((path.with_suffix("") / "config.yml").read_bytes()))


def planned(algo, env, **changes):
    variant = "short", {"algo": algo, "n_envs": 2, "n_steps": 4} | changes
    (run,) = plan_runs([], [env], [0], [variant], Protocol(eval_episodes=1))
    return run


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        ("ppo_lstm", "CartPole-v1"),
        ("ppo_lstm", "CartPoleNoVel-v1"),
        ("ppo_lstm", "popgym-RepeatPreviousEasy-v0"),
        ("ppo", "CartPoleNoVel-v1"),
        ("ppo", "BabyAI-GoToObj-v0"),
        ("ais_ac", "CartPole-v1"),
    ],
)
def test_train_and_benchmark_use_the_same_entry(algo, env):
    assert train("--algo", algo, "--env", env)[1] == planned(algo, env).hyperparams


def test_the_zoos_other_algorithms_keep_their_entries():
    assert train("--algo", "a2c", "--env", "CartPole-v1")[1]["ent_coef"] == 0


@pytest.mark.parametrize("algo", ["ppo", "ppo_lstm"])
@pytest.mark.parametrize(
    "env",
    [
        "popgym-RepeatPreviousEasy-v0",
        "BabyAI-GoToObj-v0",
        "sb3_ais/BlindCatch-v0",
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(3),
        spaces.Box(0, 255, (36, 36, 3), np.uint8),
        spaces.Tuple([spaces.Discrete(2), BOX]),
        spaces.Dict(a=spaces.Discrete(2), b=BOX),
        spaces.Dict(a=spaces.Dict(b=BOX)),
    ],
    ids=lambda env: str(env)[:30],
)
def test_the_baselines_train_on_any_observation(algo, env, register):
    env_id = env if isinstance(env, str) else register(lambda: Noise(env))
    outcome = execute(planned(algo, env_id, n_timesteps=1, n_epochs=1))
    assert outcome.get("error") is None and outcome["steps"] == 8


def test_the_entry_follows_the_envs_arguments(register):
    env = register(lambda ids=False: Noise(spaces.Discrete(3) if ids else BOX))
    assert planned("ppo", env).hyperparams["normalize"] is True
    entry = train("--algo", "ppo", "--env", env, "--env-kwargs", "ids:True")[1]
    assert entry | {"env_kwargs": {"ids": True}} == planned("ppo", env, **{"env_kwargs.ids": True}).hyperparams
    assert entry["normalize"]["norm_obs"] is False


class AtariEnv(Noise):
    """The zoo knows an Atari game by this name."""

    def __init__(self):
        super().__init__(spaces.Box(0, 255, (84, 84, 3), np.uint8), lengths=(50, 50))
        self.ale = SimpleNamespace(lives=lambda: 1)

    def get_action_meanings(self):
        return ["NOOP", "LEFT", "RIGHT"]


@pytest.mark.parametrize("algo", ["ais_ppo", "ais_ac", "ppo_lstm"])
def test_atari_games_get_stacked_frames_and_a_cnn(algo, register, monkeypatch):
    opencv = SimpleNamespace(cvtColor=lambda frame, _: frame[..., 0], resize=lambda frame, *_, **__: frame)
    opencv.COLOR_RGB2GRAY = opencv.INTER_AREA = None
    monkeypatch.setattr(atari_wrappers, "cv2", opencv)
    model, entry = train("--algo", algo, "--env", register(AtariEnv))
    assert model.observation_space.shape == (4, 84, 84) and "Conv2d" in str(model.policy)
    assert entry == planned(algo, "Mine-v0").hyperparams


@pytest.mark.parametrize("flags", ["--alg ais_ac", "--algo ppo --al=ais_ac"])
def test_a_shortened_flag_picks_the_same_file(flags):
    # Of the two files, only ais_ppo's has an entry for this task.
    default = yaml.safe_load(Path(config_path("ais_ac")).read_bytes())["default"]
    assert train(*flags.split(), "--env", "popgym-RepeatPreviousEasy-v0")[1] == default | {"n_envs": 2, "n_steps": 4}


def test_a_users_file_is_the_only_one_and_may_write_exponents_plainly(register):
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 1e3, learning_rate: 1e-3}")
    assert train("--algo", "ppo", "--conf", "mine.yml", "--env", "CartPole-v1")[1]["learning_rate"] == 0.001
    Path("ppo.yml").write_text("Acrobot-v1: {policy: MlpPolicy}")
    with pytest.raises(ValueError, match=r"ppo\.yml has no entry for Mine-v0, and no default"):
        plan_runs(["ppo"], [register(AtariEnv)], [0], [], Protocol(), conf_dir=Path())


def test_gym_packages_are_found_in_the_current_folder(monkeypatch, capsys):
    Path("my_envs.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Local-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=5)"
    )
    # An installed script starts without the current folder on its path.
    path = [folder for folder in sys.path if folder not in ("", ".")]
    for command in (["train", *SHORT], ["enjoy", "-n", "5", "--no-render"]):
        monkeypatch.setattr(sys, "path", path.copy())
        try:
            main([command[0], "--algo", "ppo", "--env", "Local-v0", "--gym-packages", "my_envs", *command[1:]])
        finally:
            sys.modules.pop("my_envs", None)
            gym.registry.pop("Local-v0", None)
    assert "Mean reward" in capsys.readouterr().out

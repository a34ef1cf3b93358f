"""
PufferLib's PPO as a contender. It is optional. This sets it up in ``build/pufferlib``, and installs nothing else.

    python benchmarks/puffer.py

It needs a C++ compiler. PufferLib's own build fails without CUDA, so this takes its source and compiles the CPU part.
"""

import ast
import configparser
import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

VERSION = "3.0.0"
FOLDER = Path(__file__).resolve().parents[1] / "build" / "pufferlib"
LIBRARY = FOLDER / "pufferlib" / "_C.so"
OBSERVATIONS, ACTIONS = spaces.Box(-1, 1, (8,), np.float32), spaces.Discrete(4)
#: Steps per env and rollout, and per episode
N_STEPS, EPISODE = 32, 100


class Reel:
    """A task that costs nothing: all envs read random numbers off one reel, and their episodes are out of step."""

    def __init__(self, n_envs):
        self.frames, self.time = np.random.default_rng(0).random((61, n_envs, 8), np.float32), np.arange(n_envs)

    def advance(self):
        """Observations, rewards, and which episodes end."""
        self.time += 1
        frame = self.frames[self.time[0] % len(self.frames)]
        return frame, frame[:, 1].copy(), self.time % EPISODE == 0


class ReelVecEnv(VecEnv):
    def __init__(self, n_envs):
        self.reel = Reel(n_envs)
        self.infos = [{"terminal_observation": frame} for frame in self.reel.frames[0]]
        super().__init__(n_envs, OBSERVATIONS, ACTIONS)

    def reset(self):
        return self.reel.advance()[0]

    def step_wait(self):
        return *self.reel.advance(), self.infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self, attr_name) if attr_name != "render_mode" else None] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def step_async(self, *args):
        pass

    close = set_attr = env_method = step_async


def trainer(n_envs, batch_size, n_epochs):
    """A function that runs one rollout and its update, with PufferLib's usual LSTM of 128."""
    sys.path.append(str(FOLDER))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # The import leaves a link there
        import pufferlib.models
        from pufferlib import pufferl

    class Env(pufferlib.PufferEnv):
        single_observation_space, single_action_space = OBSERVATIONS, ACTIONS
        num_agents = agents_per_batch = n_envs
        reel = Reel(n_envs)

        def reset(self, seed=None):
            return self.observations, []

        def step(self, actions):
            self.observations[:], self.rewards[:], self.terminals[:] = self.reel.advance()
            return self.observations, self.rewards, self.terminals, self.truncations, []

    class Quiet(pufferl.PuffeRL):
        def print_dashboard(self, *args, **kwargs):
            pass

    defaults, config = configparser.ConfigParser(), {}
    defaults.read(FOLDER / "pufferlib" / "config" / "default.ini")
    for name, text in defaults["train"].items():
        config[name] = text
        with contextlib.suppress(ValueError, SyntaxError):
            config[name] = ast.literal_eval(text)
    config.update(env="reel", device="cpu", use_rnn=True, optimizer="adam", learning_rate=1e-3)
    config.update(bptt_horizon=N_STEPS, minibatch_size=batch_size, update_epochs=n_epochs)
    config.update(total_timesteps=10**10, checkpoint_interval=10**10)
    env = Env()
    peer = Quiet(config, env, pufferlib.models.LSTMWrapper(env, pufferlib.models.Default(env, 128), 128, 128))
    peer.utilization.stop()
    return lambda: (peer.evaluate(), peer.train())


def set_up():
    from torch.utils.cpp_extension import include_paths, library_paths

    pip = [sys.executable, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as folder:
        # This fails where there is no CUDA, but only after it has unpacked the source.
        fetch = (
            "download",
            "--no-clean",
            "--no-deps",
            "--no-build-isolation",
            "--no-binary=:all:",
            f"pufferlib=={VERSION}",
        )
        env = os.environ | {"TMPDIR": folder, "NO_OCEAN": "1"}
        report = subprocess.run([*pip, *fetch], cwd=folder, env=env, capture_output=True, text=True)
        if not (found := list(Path(folder).glob("**/pufferl.py"))):
            sys.exit(f"pip did not fetch PufferLib's source:\n{report.stderr}")
        shutil.copytree(found[0].parent, LIBRARY.parent, dirs_exist_ok=True)
    needs = "gym==0.23.1", "gym_notices", "opt_einsum", "psutil", "pyro-api", "pyro-ppl", "rich_argparse"
    subprocess.run([*pip, "install", "--no-deps", "--upgrade", "--target", FOLDER, *needs], check=True)
    flags = [f"-I{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    flags += [f"{flag}{path}" for path in library_paths() for flag in ("-L", "-Wl,-rpath,")]
    source = LIBRARY.parent / "extensions" / "pufferlib.cpp"
    compiler = ["c++", "-O2", "-std=c++20", "-shared", "-fPIC", source, "-o", LIBRARY]
    subprocess.run([*compiler, *flags, "-lc10", "-ltorch", "-ltorch_cpu"], check=True)


if __name__ == "__main__":
    set_up()

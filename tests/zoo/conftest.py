import sys

import gymnasium as gym
import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Commands write to the current folder, put it on the path, and open windows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


@pytest.fixture
def register(monkeypatch):
    """Register an env as ``Mine-v0``, for one test."""

    def add(entry_point):
        monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", entry_point))
        return "Mine-v0"

    return add

"""``enjoy`` as it is typed first: without ``--no-render``."""

import pygame
import pytest

from sb3_ais.cli import main
from sb3_ais.envs.catch import BlindCatch
from tests.toys import Counter


def enjoy(env, steps, capsys):
    main(f"train --env {env} -n 1 --seed 0 --eval-freq -1 -params n_envs:2 n_steps:32 batch_size:64".split())
    capsys.readouterr()
    main(["enjoy", "--env", env, "-n", str(steps)])
    return capsys.readouterr().out


def test_a_finite_task_prints_each_step_once(capsys):
    lines = enjoy("sb3_ais/Tiger-v0", 20, capsys).splitlines()
    assert sum(line.startswith("action: ") and "state: tiger-" in line for line in lines) == 20


def test_blind_catch_is_drawn_in_a_window(monkeypatch, capsys):
    shown = []
    monkeypatch.setitem(BlindCatch.metadata, "render_fps", 1000)
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
    )
    assert "1 Episodes" in enjoy("sb3_ais/BlindCatch-v0", 7, capsys)
    assert len({frame.tobytes() for frame in shown}) >= 8 and pygame.display.get_surface() is None


@pytest.mark.parametrize("env", ["popgym-RepeatPreviousEasy-v0", lambda **_: Counter()], ids=["refuses", "drops"])
def test_an_env_that_takes_no_render_mode_is_played_unseen(env, register, capsys):
    output = enjoy(env if isinstance(env, str) else register(env), 60, capsys)
    assert "without rendering" in output and "Mean reward" in output

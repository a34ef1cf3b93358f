"""Runs do not depend on the state of Numba's cache, on being able to write one, or on compiling at all."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import sb3_ais

PACKAGE = Path(sb3_ais.__file__).parent
#: Prints a digest of the weights after training on numbers and on MiniGrid
TRAIN = """
import hashlib
from stable_baselines3.common.env_util import make_vec_env
from sb3_ais import AISPPO, NoveltyBonus
from sb3_ais.envs import make_minigrid_vec_env

digest = hashlib.sha256()
for env, bonus in [
    (make_vec_env("CartPole-v1", 2, 0), None),
    (make_minigrid_vec_env("MiniGrid-DoorKey-5x5-v0", 2, 0), NoveltyBonus()),
]:
    model = AISPPO("MlpLstmPolicy", env, n_steps=32, seed=0)
    before = model.policy.parameters_to_vector()
    after = model.learn(128, bonus).policy.parameters_to_vector()
    assert 0 < abs(after - before).max() < 1
    digest.update(after.tobytes())
print(digest.hexdigest())
"""
#: Prints the rewards of a finite model's batched env
PLAY = """
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from sb3_ais.envs import batch_finite

env = batch_finite(make_vec_env("sb3_ais/Tiger-v0", 2, 0))
env.reset()
print(*env.step(np.zeros(2, int))[1])
"""


def run(code, folder, package=PACKAGE, **settings):
    """The words that a new process prints."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    env = inherited | {"PYTHONPATH": str(package.parent)} | {name: str(value) for name, value in settings.items()}
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_a_seed_gives_the_same_weights_from_an_empty_cache_and_a_warm_one(tmp_path):
    cold = run(TRAIN, tmp_path, NUMBA_CACHE_DIR=tmp_path)
    cached = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}
    assert run(TRAIN, tmp_path, NUMBA_CACHE_DIR=tmp_path) == cold
    assert cached and cached == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}


def test_an_install_with_nowhere_to_write_runs(tmp_path):
    package = Path(shutil.copytree(PACKAGE, tmp_path / "sb3_ais", ignore=shutil.ignore_patterns("__pycache__")))
    # A file in a folder's place stops root too, as permissions would not.
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    modules = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path, _ in kernels_by_file()]
    code = f"import {', '.join(modules)}\n{PLAY}"
    assert run(code, tmp_path, package, HOME=home, XDG_CACHE_HOME=home)[-2:] == ["-1.0", "-1.0"]
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_cache_that_fails_later_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache := tmp_path / "cache"))
    (tmp_path / "kernel.py").write_text("from sb3_ais._jit import njit\n@njit\ndef double(x):\n    return 2 * x\n")
    double = runpy.run_path(str(tmp_path / "kernel.py"))["double"]
    assert not double.signatures  # By now it has its folder
    shutil.rmtree(cache)
    cache.touch()
    assert double(4) == 8


def test_it_runs_with_the_jit_disabled(tmp_path):
    plan = "import sb3_ais.tabular as tb\ns = tb.solve(tb.tiger(), precision=50)\nprint(s.lower < 19.371 < s.upper)"
    assert run(TRAIN + PLAY + plan, tmp_path, NUMBA_DISABLE_JIT=1)[-3:] == ["-1.0", "-1.0", "True"]


def kernels_by_file():
    """Each file that has kernels, with the source of each one's decorator and the names in its body."""
    for path in sorted(PACKAGE.rglob("*.py")):
        kernels = {
            node.name: (decorator, {name.id for name in ast.walk(node) if isinstance(name, ast.Name)})
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            for decorator in map(ast.unparse, getattr(node, "decorator_list", ()))
            if "jit" in decorator or decorator == "compiled"
        }
        if kernels:
            yield path, kernels


@pytest.mark.parametrize(("path", "kernels"), [pytest.param(*pair, id=pair[0].name) for pair in kernels_by_file()])
def test_kernels_keep_the_rules_of_the_shared_decorator(path, kernels):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert [node.module for node in imports for alias in node.names if "jit" in alias.name] == ["sb3_ais._jit"]
    loose = {name for name, (decorator, _) in kernels.items() if "fastmath" in decorator}
    assert len(loose) == sum(isinstance(node, ast.keyword) and node.arg == "fastmath" for node in ast.walk(tree))
    for name, (decorator, used) in kernels.items():
        assert not decorator.startswith("numba") and not used & loose, name
        assert name not in loose or all("inline='always'" in kernels[other][0] for other in used & set(kernels)), name

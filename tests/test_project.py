"""The shape of the package, and the examples in its manual."""

import ast
import configparser
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
#: A part may import itself and lower levels.
LEVELS = [
    {"_checks", "_jit", "_lazy", "saving", "threads", "__version__"},
    {"objectives", "tabular", "layout", "schedules"},
    {"envs"},
    {"data"},
    {"networks", "novelty"},
    {"backends"},
    {"training", "vec_ais"},
    {"algorithms", "AISPPO", "AISActorCritic", "AISSAC", "AISDQN"},
    {"zoo", "agent", "Agent"},
    {"logs", "plan", "estimate_value"},
    {"analysis"},
    {"benchmark"},
    {"cli"},
    {"__main__"},
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "sb3_ais" and len(name) > 1)


def test_imports_run_one_way():
    level = {part: index for index, parts in enumerate(LEVELS) for part in parts}
    for path in (ROOT / "sb3_ais").rglob("*.py"):
        part = path.relative_to(ROOT / "sb3_ais").parts[0].removesuffix(".py")
        if path.parent.name in ("sb3_ais", "envs") and path.stem == "__init__":  # Their names load on first use
            continue
        late = {"policies.py": {"backends"}, "ais.py": {"training"}}.get(path.name, set())  # Imported in a method
        for other in set(imported_parts(path)) - {part} - late:
            assert level[other] < level[part] and (part, other) != ("networks", "envs"), f"{path} imports {other}"


@pytest.mark.parametrize(
    ("statement", "absent"),
    [("import sb3_ais.tabular", "torch"), *[("from sb3_ais import AISPPO", name) for name in ("rl_zoo3", "numba")]],
)
def test_an_import_leaves_out_what_it_does_not_need(statement, absent):
    code = f"{statement}; import sys; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "False"


def test_every_package_is_listed_for_the_wheel():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "sb3_ais").rglob("*.py")}
    assert set(config["options"]["packages"].split()) == found | {"sb3_ais.hyperparams"}


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text(encoding="utf-8") and not page.name.startswith("planning")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    from sb3_ais.algorithms.base import AISAlgorithm
    from sb3_ais.logs import inverse
    from sb3_ais.training.course import Course

    learn = AISAlgorithm.learn
    monkeypatch.setattr(AISAlgorithm, "learn", lambda model, _=None, *args, **kwargs: learn(model, 1, *args, **kwargs))
    run, while_it_helps = Course.run, Course.run_while_it_helps
    monkeypatch.setattr(Course, "run", lambda course, lesson, _, *rest: run(course, lesson, 1, *rest))
    monkeypatch.setattr(Course, "run_while_it_helps", lambda *given: while_it_helps(*given[:4], 1, *given[5:]))
    monkeypatch.setattr(inverse, "FIT_STEPS", 1)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    assert names["model"].num_timesteps > 0

"""Bring the manual's tables and pictures up to date with ``benchmarks/results/``. This is ``make docs``."""

import ast
import hashlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
from doc_tables import FOUR, GRIDS, OURS, PEER, TABLES, choose, render, sources
from measured import RESULTS, load
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import sb3_ais
from sb3_ais.benchmark.report import draw_curves

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MARKED = re.compile(r"<!-- table: (\S+) -->\n(?:(?!<!-- table: ).)*?(<!-- end -->|(?=<!-- table: )|\Z)", re.DOTALL)


class Picture(NamedTuple):
    """``draw(path, data, *arguments)`` makes it, with the help of the module ``code``."""

    draw: Callable[..., None]
    data: Path
    code: Path
    arguments: tuple = ()

    def digest(self) -> str:
        """Stands for the picture in comparisons, since its pixels depend on the machine."""
        # Imports and line endings do not change a picture.
        lines = self.code.read_text(encoding="utf-8").split("\n")
        for node in reversed(ast.parse("\n".join(lines)).body):
            if isinstance(node, ast.Import | ast.ImportFrom):
                del lines[node.lineno - 1 : node.end_lineno]
        code = [inspect.getsource(self.draw), *filter(None, lines)]
        data = self.data.read_bytes().replace(b"\r\n", b"\n")
        return hashlib.sha256(data + ascii([code, self.arguments]).encode()).hexdigest()


def curves(path: Path, data: Path, against: str, tasks: list[str], labels: list[str]) -> None:
    draw_curves(choose(load(data), tasks, labels), against, path)


def predictions(path: Path, data: Path) -> None:
    from sb3_ais.analysis import draw_predictions

    draw_predictions(sb3_ais.AISPPO.load(data), gym.make("MiniGrid-KeyCorridorS3R3-v0"), path)


def tiger(path: Path, data: Path, name: str) -> None:
    import planning_figures

    planning_figures.draw(path, data, name)


REPORT, COMPARISON = Path(inspect.getfile(inspect.unwrap(draw_curves))), RESULTS / "comparison.csv"
TALK = [task for task in GRIDS if task in (*FOUR, "SimpleCrossingS11N5", "KeyCorridorS3R2", "ObstructedMaze-1Dl")]
PICTURES = {
    "minigrid.png": Picture(curves, RESULTS / "minigrid.csv", REPORT, ("steps", GRIDS, [OURS])),
    "clock.png": Picture(curves, COMPARISON, REPORT, ("seconds", FOUR, [OURS, f"{PEER} stock"])),
    "talk.png": Picture(curves, COMPARISON, REPORT, ("steps", TALK, [OURS, f"{OURS} mmd", PEER])),
    "predictions.png": Picture(predictions, RESULTS / "demo_agent.zip", ROOT / "sb3_ais/analysis/episode.py"),
} | {
    f"planning-{name}.png": Picture(
        tiger, RESULTS / "tiger_agent.zip", ROOT / "benchmarks/planning_figures.py", (name,)
    )
    for name in ("value", "state", "controller", "bound")
}


def with_tables(page: Path) -> str:
    """A page's text, with each marked table made afresh."""
    text = page.read_text(encoding="utf-8")
    names = [name for name, _ in MARKED.findall(text) if name != "sources"]
    if unknown := [name for name in names if name not in TABLES]:
        raise ValueError(f"{page} asks for the table {unknown[0]}, which is not in benchmarks/doc_tables.py.")

    def fill(match: re.Match) -> str:
        name, end = match.groups()
        if not end:
            raise ValueError(f"{page} has no <!-- end --> after the table {name}.")
        return f"<!-- table: {name} -->\n{sources(names) if name == 'sources' else render(name)}{end}"

    return MARKED.sub(fill, text)


def is_current(path: Path, picture: Picture) -> bool:
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get("Inputs") == picture.digest()


def draw(path: Path, picture: Picture) -> None:
    picture.draw(path, picture.data, *picture.arguments)
    notes = PngInfo()
    notes.add_text("Inputs", picture.digest())
    with Image.open(path) as image:
        pixels = image.convert("RGB")
    pixels.save(path, pnginfo=notes, optimize=True)


def main() -> None:
    for page in sorted(DOCS.glob("*.md")):
        if (text := with_tables(page)) != page.read_text(encoding="utf-8"):
            page.write_text(text, encoding="utf-8")
            print("Wrote", page)
    for name, picture in PICTURES.items():
        if not is_current(path := DOCS / "images" / name, picture):
            draw(path, picture)
            print("Drew", path)


if __name__ == "__main__":
    main()

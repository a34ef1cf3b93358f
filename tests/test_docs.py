"""The manual's tables and pictures are those that ``make docs`` writes from the stored results."""

import importlib
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import sb3_ais

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


@pytest.fixture
def docs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("write_docs")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_up_to_date(docs, page):
    assert page.read_text(encoding="utf-8") == docs.with_tables(page), "Run `make docs`."


def test_pictures_are_up_to_date(docs):
    images = ROOT / "docs" / "images"
    assert {path.name for path in images.glob("[!.]*")} == set(docs.PICTURES)
    stale = [name for name, picture in docs.PICTURES.items() if not docs.is_current(images / name, picture)]
    assert not stale, "Run `make docs`."


def test_each_table_stands_once_and_pages_of_results_have_no_others(docs):
    names = []
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        found = [name for name, _ in docs.MARKED.findall(text)]
        assert not found or "sources" in found, f"{page.name} does not say where its figures come from."
        names += [name for name in found if name != "sources"]
        if re.search("results|speed|benchmarks", page.name):
            assert "\n|" not in docs.MARKED.sub("", text), f"{page.name} has a table that is not generated."
    assert sorted(names) == sorted(docs.TABLES)


def test_the_command_mends_a_table_and_leaves_the_prose(docs, tmp_path, monkeypatch):
    monkeypatch.setattr(docs, "DOCS", tmp_path)
    monkeypatch.setattr(docs, "PICTURES", {})
    page, form = tmp_path / "page.md", "± \\1\n<!-- table: parity -->\n{}<!-- end -->\nAfter\n"
    page.write_text(form.format("| stale |\n"), encoding="utf-8")
    docs.main()
    assert page.read_text(encoding="utf-8") == form.format(docs.render("parity"))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("<!-- table: nothing -->\n<!-- end -->\n", "table nothing"),
        ("<!-- table: parity -->\nProse\n", "no <!-- end -->"),
        ("<!-- table: parity -->\nProse\n<!-- table: fallback -->\n<!-- end -->\n", "no <!-- end -->"),
    ],
)
def test_a_bad_marker_is_refused(docs, tmp_path, text, error):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(ValueError, match=error):
        docs.with_tables(tmp_path / "page.md")


def test_a_picture_goes_stale_with_its_data_or_code_only(docs, tmp_path):
    def blank(path, *_):
        Image.new("RGB", (1, 1)).save(path)

    path, data, code = tmp_path / "picture.png", tmp_path / "data", tmp_path / "code.py"
    picture = docs.Picture(blank, data, code)

    def current_with(figures, source, picture=picture):
        data.write_bytes(figures)
        code.write_bytes(source)
        return docs.is_current(path, picture)

    assert not current_with(b"1\n", b"WIDTH = 1\n")
    docs.draw(path, picture)
    assert current_with(b"1\r\n", b"import os\r\nWIDTH = 1\r\n")
    assert not current_with(b"2\n", b"WIDTH = 1\n")
    assert not current_with(b"1\n", b"WIDTH = 2\n")
    assert not current_with(b"1\n", b"WIDTH = 1\n", picture._replace(arguments=("steps",)))
    assert not current_with(b"1\n", b"WIDTH = 1\n", picture._replace(draw=current_with))


def test_a_new_measurement_brings_its_own_conditions(docs, tmp_path, monkeypatch):
    from measured import save

    monkeypatch.setattr(sb3_ais, "__version__", "9.9")
    monkeypatch.setattr("doc_tables.RESULTS", tmp_path)
    shutil.copy(docs.RESULTS / "speed_env.json", tmp_path)
    save(tmp_path / "speed_features.json", {"rows": [{"option": "new", "rate": 1234.4, "share": 0.5}]})
    assert docs.render("speed_features", tmp_path).endswith("|---|--:|--:|\n| new | 1,234 | 0.50 |\n")
    old, new = docs.sources(["speed_env", "speed_features"]).splitlines()
    assert old.startswith("`speed_env.json`: version") and "version 9.9" not in old
    assert new.startswith("`speed_features.json`: version 9.9, on one")

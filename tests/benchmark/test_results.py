"""The results file, as sweeps share it and as spreadsheets save it."""

import csv
import io
import re

import pandas as pd
import pytest

from sb3_ais.benchmark import sweep
from sb3_ais.benchmark.plan import Protocol, Run
from sb3_ais.benchmark.report import summary_table
from sb3_ais.benchmark.results import NUMBERS, add_row, load_results, read_rows

OUTCOME = {"steps": 240384, "seconds": "12.50", "wall_seconds": "1234.5", "final_return": "-0.125"} | {
    "curve_steps": "8192 240384",
    "curve_seconds": "0.5 12.5",
    "curve_return": "nan 0.25",
}


def runs(variant="fast", seeds=(1, 1000), **hyperparams):
    return [Run("ais_ppo", variant, "Task-v0", seed, {"gamma": 0.9} | hyperparams, Protocol()) for seed in seeds]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.csv"


@pytest.fixture
def fill(path, monkeypatch):
    """Run a sweep that trains nothing, and call ``meanwhile`` in place of each run. Return the seeds that ran."""

    def run(planned, meanwhile=lambda: None, out=path):
        ran = []

        def locally(pending, jobs):
            for run in pending:
                meanwhile()
                ran.append(run.seed)
                yield run, OUTCOME

        monkeypatch.setattr(sweep, "locally", locally)
        sweep.run_sweep(planned, out)
        return ran

    return run


def resave(path, delimiter=",", number=str, prefix="", **options):
    """Write the file again, with each number put through ``number``."""
    header, *rows = csv.reader(io.StringIO(path.read_text()))
    numeric = [name in ("seed", *NUMBERS) for name in header]
    rows = [[number(float(c)) if c and n else c for c, n in zip(row, numeric, strict=True)] for row in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([header, *rows, [""] * len(header)])
    path.write_bytes((prefix + text.getvalue()).encode())


SPREADSHEETS = {
    "seed 1.0": lambda path: resave(path),
    "semicolons": lambda path: resave(path, ";", prefix="\ufeff"),
    "decimal commas": lambda path: resave(path, ";", lambda x: f"{x:.10g}".replace(".", ",")),
    "German thousands": lambda path: resave(path, ";", lambda x: f"{x:,.3f}".translate({44: ".", 46: ","})),
    "French thousands": lambda path: resave(path, ";", lambda x: f"{x:,}".translate({44: "\u202f", 46: ","})),
    "English thousands": lambda path: resave(path, number=lambda x: f"{x:,.10g}"),
    "exponents": lambda path: resave(path, number=lambda x: f"{x:.6E}"),
    "tabs, all quoted": lambda path: resave(path, "\t", quoting=csv.QUOTE_ALL),
    "Excel's hint": lambda path: resave(path, ";", prefix="sep=;\r\n"),
    "a remark in a far cell": lambda path: path.write_text(path.read_text().rstrip() + ",,best so far\n"),
    "columns moved, with an index": lambda path: pd.read_csv(path).iloc[:, ::-1].to_csv(path),
}


@pytest.mark.parametrize("save", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_a_resaved_file_reads_as_before_and_is_completed(save, path, fill):
    fill(runs())
    before = load_results([path])
    save(path)
    pd.testing.assert_frame_equal(load_results([path])[before.columns], before)
    assert fill(runs(seeds=(1, 2, 1000))) == [2]
    after = load_results([path])
    assert after["seed"].tolist() == ["1", "1000", "2"] and (after[NUMBERS[:4]] == [240384, 12.5, 1234.5, -0.125]).all(
        axis=None
    )


def test_a_copy_that_was_resaved_counts_once(path, fill):
    fill(runs())
    copy = path.with_name("copy.csv")
    copy.write_bytes(path.read_bytes())
    resave(copy, ";")
    assert len(load_results([path, copy])) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b"-0.125", b"#DIV/0!"), "Line 2 of .* final_return '#DIV/0!' is not a number"),
        (
            lambda data: data.replace(b",240384,", b',"240,384",').replace(b"12.50", b'"12,5"'),
            "may mean 240.384 or 240384",
        ),
        (lambda data: data.replace(b",1000,", b",1.5,"), "Line 3 of .* a whole seed"),
        (lambda data: data.decode().encode("utf-16"), "save it as 'CSV UTF-8'"),
        (lambda data: data[:-20], "Line 3 of .* not valid CSV"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(damage, message, path, fill):
    fill(runs())
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        fill(runs(seeds=[2]))
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("name", ["1e-3", "0.10", "007", "true", "mar1", "=1+1"])
def test_a_name_stays_text_in_a_spreadsheet(name, path, fill):
    fill(runs(name))
    assert set(pd.read_csv(path)["variant"]) == {f"'{name}"}
    assert set(read_rows(path)["variant"]) == {name} and fill(runs(name)) == []


def test_a_users_column_outlives_a_retry(path, fill):
    add_row(path, vars(runs()[0]) | {"error": "MemoryError"})
    pd.read_csv(path).assign(note="too big?").to_csv(path, index=False)
    fill(runs())
    assert read_rows(path)[["error", "note"]].to_numpy().tolist() == [["", "too big?"], ["", ""]]


def test_a_run_that_cannot_be_saved_is_added_by_the_rerun(path, fill):
    with pytest.raises(ValueError, match="A rerun adds it"):
        fill(runs(), lambda: path.write_text("something,else\n"))
    path.unlink()
    assert fill(runs()) == [1000] and read_rows(path)["seed"].tolist() == ["1", "1000"]


@pytest.mark.parametrize("seeds", [(1, 1000), (7,)])
def test_a_second_sweep_may_not_give_a_name_to_other_settings(seeds, path, fill):
    link = path.with_name("link.csv")
    link.symlink_to(path)

    def second():
        for out in (path, link):
            with pytest.raises(ValueError, match=r"Another sweep .* gamma=0\.9, not 0\.5"):
                fill(runs(seeds=seeds, gamma=0.5), out=out)

    assert fill(runs(seeds=[1]), second) == [1]
    assert read_rows(path)["settings"].tolist() == [runs()[0].settings]


def test_sweeps_that_agree_share_a_file(path, fill):
    fill(runs(seeds=[1]), lambda: fill(runs(seeds=[1, 2]) + runs("slow", [1], gamma=0.5)))
    rows = read_rows(path)
    assert (rows["variant"] + rows["seed"]).tolist() == ["fast1", "fast2", "slow1"]


def test_a_sweep_that_was_killed_holds_no_names(path, fill):
    left = {}

    def power_cut():
        left.update({file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill(runs(), power_cut)
    assert any(b"gamma" in data for data in left.values())
    for file, data in left.items():
        file.write_bytes(data)
    assert fill(runs(gamma=0.5)) == [1, 1000]


def test_the_summary_keeps_tasks_apart_and_names_plain(path):
    for env in ("popgym-Maze-v0", "sb3_ais/Maze-v0"):
        add_row(path, OUTCOME | {"algo": "ppo", "variant": "a._b_", "env": env, "seed": 0})
    cells = re.findall(r"^\| (\S+) \| ppo (\S+) \|", summary_table(load_results([path])), re.MULTILINE)
    assert cells == [("popgym-Maze-v0", r"a.\_b\_"), ("sb3_ais/Maze-v0", r"a.\_b\_")]

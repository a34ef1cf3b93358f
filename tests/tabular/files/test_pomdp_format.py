import re

import numpy as np
import pytest
from pytest import approx

from sb3_ais import tabular as tb
from sb3_ais.tabular import MDP, POMDP, read_pomdp, tiger, write_pomdp
from sb3_ais.tabular.files import pomdp_format
from tests.tabular.random_models import dense, random_mdp, random_pomdp

TEXT = """\
# A pump that may be clogged
discount: 0.9
values: cost
states: clear clogged broken
actions: run flush
observations: quiet loud
start: 0.5 0.25 0.25
T: run
0.8 0.2 0   # a comment inside a matrix
0 0.5 0.5
0 0 1
T: flush identity
T: flush : clogged reset
O: * uniform
O: run : broken : quiet 0
O:run:2:1 1e0
R: * : * : * : * 1
R: run : broken : * : loud +5.
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "model.POMDP"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tb.read_pomdp(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-8-sig"),
        TEXT.replace(" ", "\t"),
        TEXT.replace("A pump", "Une pompe bouchée … T: x").encode("cp1252"),
        TEXT.replace("A pump", "ポンプ表").encode("shift-jis"),
        TEXT.replace("A pump", "A\u2028pump\x0c"),
        re.sub("#.*", "", TEXT).replace("\n", " "),
        TEXT.replace(":", "\n:\n", 1),
        TEXT.replace(" ", "\xa0") + "\x1a",
        re.sub(r"(?m)^([TOR]:.+) (?!run$)(\S+)$", r"\1 : \2", TEXT),
        re.sub("discount|values|cost|states|start|uniform|identity|reset", lambda word: word[0].title(), TEXT),
        re.sub("[TOR]:", lambda key: key[0].lower(), TEXT),
        "start: 0.5 0.25 0.25\n" + TEXT.replace("start: 0.5 0.25 0.25", ""),
        TEXT.replace("R: * : * : * : *", "R: * : * : *"),
    ],
    ids=range(16),
)
def test_every_way_of_saving_reads_alike(read, content):
    model = read(content)
    assert (model.discount, model.states, model.actions) == (0.9, ("clear", "clogged", "broken"), ("run", "flush"))
    moves = [[[0.8, 0.2, 0], [0, 0.5, 0.5], [0, 0, 1]], [[1, 0, 0], [0.5, 0.25, 0.25], [0, 0, 1]]]
    assert dense(model.transition) == approx(np.array(moves))
    assert dense(model.observation)[..., 0] == approx(np.array([[0.5, 0.5, 0], [0.5] * 3]))
    assert model.reward == approx(np.array([[-1, -1, -5], [-1, -1, -1]]))


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: clogged", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: 0 1 0", [0, 1, 0]),
        ("start: clear broken", [1, 0, 1]),
        ("start include: 0 clogged", [1, 1, 0]),
        ("start exclude : clear", [0, 1, 1]),
        ("start: 0.33333 0.33333 0.33333", [1, 1, 1]),
    ],
)
def test_start_beliefs(read, line, start):
    model = read(TEXT.replace("start: 0.5 0.25 0.25", line))
    assert model.start == approx(np.array(start) / sum(start))
    assert dense(model.transition)[1, 1] == approx(model.start)


def test_a_given_discount_replaces_the_files_or_supplies_it(read):
    without = TEXT.replace("discount: 0.9", "")
    assert read(TEXT, discount=0).discount == 0
    assert read(without, discount=0.95).discount == 0.95
    with pytest.raises(ValueError, match=r"no `discount:`.*--discount"):
        read(without)
    with pytest.raises(ValueError, match="between 0 and 1"):
        read(TEXT, discount=95)


def test_a_colon_may_stand_before_a_value(read):
    model = read(
        "discount: 0.9 values: reward states: a b actions: go observations: 2\n"
        "T: go : * : a : 1.0\nO: * : * : 1 : 1\nR: go : b : * : * : -2\nR: go : a : a : 1 : 3"
    )
    assert dense(model.transition).tolist() == [[[1, 0], [1, 0]]]
    assert dense(model.observation).tolist() == [[[0, 1], [0, 1]]]
    assert model.reward.tolist() == [[3, -2]]


def test_a_colon_may_stand_before_a_row_or_matrix(read):
    model = read(
        "discount: 0.9 values: reward states: 3 actions: 2 observations: 1\n"
        "T: 0 :\n0 1 0\n1 0 0\n0 0 1\nT: 1 : identity\nT: 1 : 2 :\n1 0 0\nT: 1 : 0 : 0.5 0.5 0\n"
        "O: * : * : 1\nR: 0 : * :\n1 2 3"
    )
    assert dense(model.transition).tolist() == [np.eye(3)[[1, 0, 2]].tolist(), [[0.5, 0.5, 0], [0, 1, 0], [1, 0, 0]]]
    assert model.reward.tolist() == [[2, 1, 3], [0, 0, 0]]


def test_a_row_of_two_that_could_be_one_entry_is_not_guessed(read):
    text = "discount: 0.9 values: reward states: 2 actions: 1 observations: 1 O: * uniform\nT: 0 : 0 : 0 1\n"
    assert dense(read(text + "T: 0 : 1 0.5 0.5").transition).tolist() == [[[1, 0], [0.5, 0.5]]]
    with pytest.raises(ValueError, match="line 2: This could be a row"):
        read(text + "T: 0 : 1 : 0.5 0.5")


def test_a_long_row_may_be_printed_with_six_decimals(read):
    text = "discount: 0.9 values: reward states: 60 actions: 1 observations: 1 O: * uniform T: * : * "
    assert dense(read(text + f"{1 / 60:f} " * 60).transition) == approx(1 / 60)
    with pytest.raises(ValueError, match=r"sum to 1\.0002"):
        read(text + f"{1 / 60:.5f} " * 60)


@pytest.mark.parametrize(
    "names", ["0_0 0_1 1_1", "x1.5 _b c'", "State(0,1) (0,(1,2)) [2,2]", "0 1 2", "3 1 2", "-1 0.5 1"]
)
def test_names_as_generators_write_them(read, names):
    text = TEXT.replace("O:run:2", "O:run:broken").replace("start: 0.5 0.25 0.25", "start: clogged")
    for old, new in zip(("clear", "clogged", "broken"), names.split(), strict=True):
        text = text.replace(old, new)
    model = read(text)
    assert (model.states, model.start.tolist()) == (tuple(names.split()), [0, 1, 0])
    assert model.reward[0] == approx([-1, -1, -5])


def test_states_named_by_numbers_have_no_indices(read):
    with pytest.raises(ValueError, match="Unknown state '0'"):
        read("discount: 0.9 values: reward states: 1 2 actions: 1 observations: 1 T: * : * : 0 1")


def test_one_word_can_reset_a_whole_matrix(read):
    model = read(TEXT.replace("T: flush identity\nT: flush : clogged reset", "T: flush reset"))
    assert dense(model.transition)[1] == approx(np.tile(model.start, (3, 1)))


def test_a_file_without_observations_is_an_mdp(read):
    model = read(
        "discount: 0.5 values: reward states: left right actions: 2\n"
        "T: * uniform\nR: 0\n1 1\n0 0\nR: 1 : right\n0 4\nR: 1 : left : * -1"
    )
    assert (model.observations, model.reward.tolist()) == (("left", "right"), [[1, 0], [-1, 2]])
    assert tb.solve(model, 1e-9).lower == approx(3)


def test_keywords_may_be_names(read):
    model = read(TEXT.replace("run", "R").replace("flush", "T").replace("broken", "start"))
    assert (model.actions, model.reward[0, 2]) == (("R", "T"), -5)


@pytest.mark.parametrize("seed", range(25))
def test_later_entries_replace_earlier_ones_as_in_a_dense_array(read, seed):
    rng = np.random.default_rng(seed)
    arrays = {"T": np.zeros((2, 3, 3)), "O": np.zeros((2, 3, 2)), "R": np.zeros((2, 3, 3, 2))}
    lines = ["discount: 0.5 values: reward states: 3 actions: 2 observations: 2"]

    def write(key, slots, values):
        arrays[key][tuple(slice(None) if slot == "*" else slot for slot in slots)] = values
        lines.append(f"{key}: {' : '.join(map(str, slots))} {' '.join(map(str, np.ravel(values)))}")

    for key in rng.choice(list(arrays), 25):
        shape = arrays[key].shape
        slots = ["*" if rng.random() < 0.4 else rng.integers(size) for size in shape[: len(shape) - rng.integers(3)]]
        write(key, slots, rng.integers(3, size=shape[len(slots) :]) / 8)
    # One more entry per row makes it sum to 1, and leaves its other cells as they are.
    for key in "TO":
        for a, s in np.ndindex(2, 3):
            column = rng.integers(arrays[key].shape[2])
            write(key, [a, s, column], 1 - np.delete(arrays[key][a, s], column).sum())
    model = read("\n".join(lines))
    assert dense(model.transition) == approx(arrays["T"])
    assert dense(model.observation) == approx(arrays["O"])
    assert model.reward == approx(np.einsum("ast,aty,asty->as", *arrays.values()))


def test_wildcards_on_a_large_model_stay_sparse(read):
    header = "discount: 0.9 values: reward states: 20000 actions: 2 observations: 20000\n"
    model = read(
        header + "T: * uniform T: * : * : * 0 T: * : * : 7 1 T: 1 identity O: * identity R: *:*:*:* 2 R: 0:*:7:7 3"
    )
    assert model.transition_rows.nnz == model.observation_rows.nnz == len(model.payoffs) == 40_000
    assert model.reward.mean(axis=1) == approx([3, 2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("T: flush : clogged", "T: flush :\nclogd", "line 14: Unknown state 'clogd'. Did you mean 'clogged'?"),
        ("O:run:2:1", "O:run:3:1", "line 16: Unknown state '3'"),
        ("0 0 1\n", "0 1\n", "line 8: `T: run` needs 9 numbers (a 3 x 3 matrix) but has 8"),
        (
            "0 0.5 0.5",
            "0 0.5 0.4",
            "line 8: The transition probabilities for action 'run' and state 'clogged' sum to 0.9",
        ),
        (
            "quiet 0",
            "quiet 0.5",
            "line 16: The observation probabilities for action 'run' and state 'broken' sum to 1.5",
        ),
        ("T: flush identity", "", "state 'clear' sum to 0, not 1 (1 more rows are wrong too). No `T:` entry"),
        ("0 0.5 0.5", "0 0,5 0,5", "line 10: Expected a number for `T: run`, not '0,5'"),
        ("0 0.5 0.5", "0 1.5 -0.5", "include -0.5"),
        ("+5.", "nan", "line 18: Expected a number"),
        ("+5.", "1e999", "too large"),
        ("+5.", "", "needs 1 number but has 0"),
        ("discount: 0.9", "discount: 90", "line 2: The discount must lie between 0 and 1"),
        ("values: cost", "", "line 8: The preamble lacks `values:`. Add `values: reward` or"),
        ("values: cost", "values: cost values: cost", "line 3: `values:` is given twice"),
        ("values: cost", "value: cost", "line 3: Unknown keyword 'value'"),
        ("run flush", "run run", "line 5: Two actions are called 'run'"),
        ("run flush", "run, flush", "'run,' is not a name"),
        ("0.5 0.25 0.25", "0.5 0.5", "line 7: `start:` needs 3 numbers"),
        ("run flush", "run,flush", "'run,flush' is not a name"),
        ("start: 0.5", "start 0.5", "line 7: `observations:` takes a count or a list of names, and '0.5' is not"),
        ("observations: quiet loud", "", "line 14: The preamble lacks `observations:`"),
        ("T: run\n0.8", "T: run :\n0.8 0", "line 8: `T: run` needs 9 numbers (a 3 x 3 matrix) but has 10"),
        ("R: * : * : * : *", "R: *", "takes 2 to 4 names"),
        ("clear clogged broken", "2000000000", "line 4: The model is too large: 2,000,000,000 states"),
        (TEXT, "", "The preamble lacks"),
        (TEXT, "discount: 1 values: cost states: 9000 actions: 1 observations: 1 T: * uniform", "81,000,000 non-zero"),
    ],
)
def test_errors_name_the_place_and_the_cause(read, old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(TEXT.replace(old, new))


def test_other_encodings_and_huge_files_are_refused(read, monkeypatch):
    with pytest.raises(ValueError, match="UTF-8"):
        read(TEXT.encode("utf-16"))
    monkeypatch.setattr(pomdp_format, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match="file is too large"):
        read(TEXT)


@pytest.mark.filterwarnings("error")
def test_fuzz_raises_nothing_but_value_errors(read):
    rng = np.random.default_rng(0)
    words = re.findall(rb"\s+|:|[^\s:]+", TEXT.encode())
    extras = [*words, *b"- . 1e308 -1e308 0 99999999999999999999 \xff \x00 include exclude \xd9\xa3 #".split()]
    accepted = 0
    for _ in range(800):
        mutant = list(words)
        for at in rng.integers(len(words), size=rng.integers(1, 4)):
            mutant[at : at + rng.integers(4)] = [extras[i] for i in rng.integers(len(extras), size=rng.integers(3))]
        try:
            model = read(b"".join(mutant))
        except ValueError as error:
            assert "model.POMDP" in str(error)
        else:
            accepted += 1
            assert model.transition_rows.sum(axis=1) == approx(1)
    assert 25 < accepted < 500


@pytest.mark.parametrize("seed", range(6))
def test_a_written_model_reads_back(seed, tmp_path):
    odd = {"states": ["a b", "c", "1", "T"], "actions": ["uniform", "x"]}
    for model in (
        random_pomdp(seed),
        random_mdp(np.random.default_rng(seed)),
        MDP([np.eye(4)] * 2, np.eye(2, 4), 0.5, **odd),
        tiger(),
    ):
        write_pomdp(model, tmp_path / "model.POMDP")
        found = read_pomdp(tmp_path / "model.POMDP")
        for name in ("transition_rows", "observation_rows")[: 1 + isinstance(model, POMDP)]:
            np.testing.assert_allclose(getattr(found, name).toarray(), getattr(model, name).toarray())
        np.testing.assert_allclose([found.start, *found.reward], [model.start, *model.reward], atol=1e-12)
    assert (found.states, found.discount) == (model.states, model.discount)

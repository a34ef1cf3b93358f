"""Read a model in Cassandra's ``.POMDP`` format."""

import difflib
import itertools
import math
import os
import re
from pathlib import Path

import numpy as np
from scipy import sparse

from sb3_ais.tabular.files.entries import ANY, Entries
from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import POMDP, Payoff, check_discount

MAX_FILE_BYTES = 256 * 2**20

_PREAMBLE = ("discount", "values", "states", "actions", "observations")
_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}
_TABLES = {"T": "transition", "O": "observation", "R": "reward"}

_WORD = r"[^\s:]++"
_START_LIST = r"(?i:start\s++(?:in|ex)clude)"
# A statement is a keyword, a colon, the slots if it is an entry, and a body that runs up to the next keyword.
# Keywords are known by their colon alone, so a state may be called `T` or `start`.
_STATEMENT = re.compile(
    rf"(?:(?P<entry>[TORtor])\s*+:(?P<slots>\s*+{_WORD}(?:\s*+:\s*+{_WORD})*+)|(?P<keyword>{_START_LIST}|{_WORD})\s*+:)"
    rf"(?P<body>(?:\s*+(?!{_START_LIST}\s*+:){_WORD}(?!\s*+:))*+)\s*+"
)
_NUMBER = re.compile(r"[+-]?+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?+[0-9]++)?+")
_NUMBERS = re.compile(rf"(?:\s*+{_NUMBER.pattern}(?!\S))*+\s*+")
# Spaces that NumPy does not know, as in text pasted from a page, and the marks at the ends of files that were joined
_ODD_SPACE = re.compile("[\x1a\x1c-\x1f\x85\xa0\u1680\u2000-\u200b\u2028\u2029\u202f\u205f\u3000\ufeff]")
_INDEX = re.compile(r"[0-9]{1,100}")
# Generators name things `2_1`, `x1.5` or `State(0,1)`. A comma outside brackets is more likely meant to part two names.
_NAME = re.compile(rf"(?!{_NUMBER.pattern}$|\*$)(?:[^,;()\[\]\x00-\x1f\ufffd]|[(\[][^\x00-\x1f\ufffd]{{0,200}}[)\]])++")


def read_pomdp(path: str | os.PathLike, *, discount: float | None = None) -> POMDP:
    """
    Read a ``.POMDP`` file. Costs are negated, so the model is always to be maximised.

    A file without ``observations:`` is an MDP, and is read as a POMDP that shows its state.

    :param path: A text file in UTF-8 or ASCII. Its comments may hold any bytes.
    :param discount: Replaces the file's discount, which may then be missing
    :raises ValueError: If the file is broken or too large. The message gives the line and the cause.
    """
    path = Path(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path}: The file is too large: the limit is {MAX_FILE_BYTES >> 20} MiB.")
    text = re.sub(r"#.*", "", path.read_text(encoding="utf-8-sig", errors="replace"))
    parser = _Parser(_ODD_SPACE.sub(" ", text), discount)
    try:
        return parser.parse()
    except ValueError as error:
        line = parser.text.count("\n", 0, parser.position) + 1
        raise ValueError(f"{path}: {error}" if parser.position is None else f"{path}, line {line}: {error}") from None


def can_name(name: str) -> bool:
    """Whether a file can hold this name of a state, an action or an observation."""
    return bool(re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII)) and name.lower() not in (
        "uniform",
        "identity",
        "reset",
    )


def _quote(word: str) -> str:
    shown = repr(word if len(word) <= 40 else word[:40] + "...")
    return f"{shown} (save the file as UTF-8 text)" if "\ufffd" in word or "\0" in word else shown


class _Parser:
    """Reads statement after statement. ``position`` is the place in the text that an error refers to."""

    def __init__(self, text: str, discount: float | None):
        self.text = text
        self.position: int | None = None
        self.seen: set[str] = set()
        self.discount = None if discount is None else check_discount(discount)
        self.sign = 1.0
        self.counts: dict[str, int] = {}
        self.names: dict[str, list[str]] = {}
        self.index: dict[str, dict[str, int]] = {}
        #: The axes whose names are numbers. They have no indices, which could be taken for names.
        self.numbered: set[str] = set()
        self.start: np.ndarray | None = None
        self.entries: dict[str, Entries] = {}
        self.waiting_start: re.Match | None = None
        #: Whether a colon stood before a row or matrix, and the first entry that would then have two readings
        self.colon_before_rows = False
        self.doubtful: int | None = None

    def parse(self) -> POMDP:
        at = len(self.text) - len(self.text.lstrip())
        while at < len(self.text):
            self.position = at
            statement = _STATEMENT.match(self.text, at)
            if statement is None:
                word = self.text[at : at + 50].split()[0]
                raise ValueError(f"Expected a keyword and a colon, such as `states:` or `T:`, not {_quote(word)}.")
            if statement["entry"]:
                self._entry(statement)
            else:
                self._declaration(statement)
            at = statement.end()
        if self.colon_before_rows and self.doubtful is not None:
            self.position = self.doubtful
            raise ValueError(
                "This could be a row of two numbers, or an index and one number. "
                "Remove the colons that stand before this file's rows and matrices."
            )
        self.position = None
        return self._model()

    def _model(self) -> POMDP:
        self._require_preamble()
        if self.discount is None:
            raise ValueError(
                "The file has no `discount:`. Add one, or give it: `read_pomdp(path, discount=0.95)`, "
                "or `--discount 0.95` on the command line."
            )
        transition, observation, reward = self.entries.values()
        shown = None if "observations" in self.seen else sparse.eye_array(self.counts["states"], format="csr")
        by_observation = shown is None and reward.names_last_axis
        try:
            return POMDP(
                transition.to_table(),
                observation.to_table() if shown is None else [shown] * self.counts["actions"],
                Payoff(lambda *cells: self.sign * reward.lookup(*cells) + 0.0, by_observation),
                self.discount,
                start=self.start,
                start_observation=shown,
                states=self.names.get("states"),
                actions=self.names.get("actions"),
                observations=self.names.get("observations" if shown is None else "states"),
            )
        except checks.RowError as error:
            self.position = (transition if error.table == "transition" else observation).last_position(error.row)
            if self.position is None:
                raise ValueError(f"{error} No `{error.table[0].upper()}:` entry sets them.") from None
            raise

    def _require_preamble(self) -> None:
        if missing := [f"`{keyword}:`" for keyword in ("values", "states", "actions") if keyword not in self.seen]:
            hint = "" if "values" in self.seen else " Add `values: reward` or `values: cost`."
            raise ValueError(f"The preamble lacks {', '.join(missing)}.{hint}")
        for key in _AXES:
            shape = tuple(self.counts.get(axis, 1) for axis in self._axes(key))
            self.entries.setdefault(key, Entries(shape, _TABLES[key]))

    def _axes(self, key: str) -> tuple[str, ...]:
        return _AXES[key] if "observations" in self.seen else _AXES[key][:3]

    def _point_at(self, statement: re.Match, group: str, word: str) -> None:
        """Move ``position`` to a word, since a statement can span many lines."""
        words = re.compile(_WORD).finditer(self.text, *statement.span(group))
        self.position = next(found.start() for found in words if found[0] == word)

    def _declaration(self, statement: re.Match) -> None:
        keyword = statement["keyword"].split()[0].lower()
        if keyword.upper() in _AXES:
            raise ValueError(f"`{keyword.upper()}:` must be followed by an action.")
        if keyword not in (*_PREAMBLE, "start"):
            raise ValueError(
                f"Unknown keyword {_quote(keyword)}; the keywords are {', '.join(_PREAMBLE)}, start, T, O and R."
            )
        if keyword in self.seen:
            raise ValueError(f"`{keyword}:` is given twice.")
        if keyword == "observations" and self.entries:
            raise ValueError("`observations:` must come before the first `T:`, `O:` or `R:` entry.")
        self.seen.add(keyword)
        words = statement["body"].split(maxsplit=checks.MAX_ITEMS)
        if not words:
            raise ValueError(f"`{keyword}:` has no value.")
        if keyword == "discount":
            (written,) = self._numbers(statement, (1,), "`discount:`")
            if self.discount is None:
                self.discount = check_discount(written)
        elif keyword == "values":
            if " ".join(words).lower() not in ("reward", "rewards", "cost", "costs"):
                raise ValueError(f"`values:` must be `reward` or `cost`, not {_quote(' '.join(words))}.")
            self.sign = -1.0 if words[0].lower().startswith("cost") else 1.0
        elif keyword == "start":
            self.waiting_start = statement
        else:
            self._items(statement, keyword, words)
        if self.waiting_start and "states" in self.counts:
            self.position = self.waiting_start.start()
            self.start, self.waiting_start = self._start(self.waiting_start), None

    def _items(self, statement: re.Match, axis: str, words: list[str]) -> None:
        counted = len(words) == 1 and _INDEX.fullmatch(words[0])
        self.counts[axis] = int(words[0]) if counted else len(words)
        checks.check_counts(*(self.counts.get(name, 1) for name in _PREAMBLE[2:]))
        index = self.index[axis] = {"*": ANY}
        if counted:
            return
        self.names[axis] = words
        if len(words) > 1 and all(map(_NUMBER.fullmatch, words)):
            self.numbered.add(axis)
        for number, word in enumerate(words):
            if axis not in self.numbered and not _NAME.fullmatch(word):
                self._point_at(statement, "body", word)
                raise ValueError(
                    f"`{axis}:` takes a count or a list of names, and {_quote(word)} is not a name: "
                    "names are parted by spaces, and either all or none of them are numbers."
                )
            if index.setdefault(word, number) != number:
                self._point_at(statement, "body", word)
                raise ValueError(f"Two {axis} are called {_quote(word)}.")

    def _start(self, statement: re.Match) -> np.ndarray:
        if "reset" in self.seen:
            raise ValueError("`start:` must come before any `reset`.")
        size, mode = self.counts["states"], statement["keyword"].lower().split()[1:]
        words = statement["body"].split(maxsplit=checks.MAX_ITEMS)
        if not mode and words[0] not in self.index["states"] and " ".join(words).lower() == "uniform":
            return np.full(size, 1 / size)
        is_state = words[0] in self.index["states"] or (size > 1 and _INDEX.fullmatch(words[0])) or words == ["0"]
        if not mode and not (len(words) == 1 and is_state) and not any(map(_NAME.fullmatch, words)):
            return checks.distribution(self._numbers(statement, (size,), "`start:`"), size, "start")
        chosen = np.zeros(size, dtype=bool)
        for word in words:
            state = self._find(statement, "body", "states", word)
            chosen[slice(None) if state == ANY else state] = True
        if mode == ["exclude"]:
            chosen = ~chosen
        if not chosen.any():
            raise ValueError("`start exclude:` leaves no state to start in.")
        return chosen / chosen.sum()

    def _find(self, statement: re.Match, group: str, axis: str, word: str) -> int:
        index = self.index[axis]
        if word in index:
            return index[word]
        if axis not in self.numbered and _INDEX.fullmatch(word) and int(word) < self.counts[axis]:
            return index.setdefault(word, int(word))
        self._point_at(statement, group, word)
        close = difflib.get_close_matches(word[:40], itertools.islice(self.names.get(axis, ()), 1000), n=1)
        hint = f"The {axis} are numbered 0 to {self.counts[axis] - 1}."
        if axis in self.numbered:
            hint = f"It is not among the numbers that `{axis}:` lists."
        elif close:
            hint = f"Did you mean {_quote(close[0])}?"
        raise ValueError(f"Unknown {axis[:-1]} {_quote(word)}. {hint}")

    def _numbers(self, statement: re.Match, shape: tuple[int, ...], what: str, first: int | None = None) -> np.ndarray:
        first = statement.start("body") if first is None else first
        body = self.text[first : statement.end("body")]
        end = _NUMBERS.match(body).end()  # type: ignore[union-attr]
        if end < len(body):
            self.position = first + end
            raise ValueError(f"Expected a number for {what}, not {_quote(body[end : end + 50].split()[0])}.")
        values = np.fromstring(body, sep=" ") if body else np.empty(0)
        if values.size != math.prod(shape):
            layout = f" (a {shape[0]} x {shape[1]} matrix)" if len(shape) == 2 else ""
            wanted = "1 number" if math.prod(shape) == 1 else f"{math.prod(shape)} numbers"
            raise ValueError(f"{what} needs {wanted}{layout} but has {values.size}.")
        if not np.isfinite(values).all():
            raise ValueError(f"{what} has a number that is too large.")
        return values.reshape(shape)

    def _entry(self, statement: re.Match) -> None:
        if not self.entries:
            self._require_preamble()
        key, position, first = statement["entry"].upper(), statement.start(), statement.start("body")
        axes, entries, words = self._axes(key), self.entries[key], statement["slots"].replace(":", " ").split()
        # Some writers put a colon before the value too, which makes its first word look like one more name.
        # Most entries of a large file are single numbers in a long row, which leave no doubt.
        plain = len(words) == len(axes) and entries.shape[-1] > 2 and _NUMBER.fullmatch(statement["body"].lstrip())
        if not plain and len(words) > 1 and self._ends_in_value(statement, key, words):
            first -= len(words.pop())
            self.colon_before_rows |= bool(statement["body"])
        if "observations" not in self.seen and (key == "O" or len(words) > len(axes)):
            raise ValueError("The preamble lacks `observations:`.")
        if not len(axes) - 2 <= len(words) <= len(axes):
            raise ValueError(f"`{key}:` takes {len(axes) - 2} to {len(axes)} names between colons, not {len(words)}.")
        slots = [self._find(statement, "slots", axis, word) for axis, word in zip(axes, words, strict=False)]
        shape, body = entries.shape[len(slots) :], self.text[first : statement.end("body")].lstrip()
        every, word = [ANY] * len(shape), body[:9].lower()
        # One reward serves for every observation, as in an MDP's file.
        single = not shape or (key == "R" and len(slots) == 3)
        if single and _NUMBER.fullmatch(body) and math.isfinite(value := float(body)):
            entries.add(slots + every, value, position)
        elif word == "uniform" and shape and key != "R":
            entries.add(slots + every, 1 / shape[-1], position)
        elif word == "identity" and key != "R" and len(shape) == 2 and shape[0] == shape[1]:
            entries.replace(slots, (np.arange(shape[0]),) * 2, np.ones(shape[0]), position)
        elif word == "reset" and key == "T" and shape:
            self.seen.add("reset")
            if self.start is None:
                entries.add(slots + every, 1 / shape[-1], position)
            else:
                entries.replace(slots + every[1:], self.start.nonzero(), self.start[self.start > 0], position)
        else:
            values = self._numbers(statement, shape, f"`{key}: {' : '.join(words)}`", first)
            entries.replace(slots, values.nonzero(), values[values != 0], position)

    def _ends_in_value(self, statement: re.Match, key: str, words: list[str]) -> bool:
        """Whether the last of the words between colons starts the value. If it can be a name too, the count decides."""
        last, at = words[-1], len(words) - 1
        if not (_NUMBER.fullmatch(last) or last.lower() in ("uniform", "identity", "reset")):
            return False
        shape = self.entries[key].shape[at:]
        if not shape or not (_INDEX.fullmatch(last) or last in self.index.get(_AXES[key][at], ())):
            return True
        size = math.prod(shape)
        if len(statement["body"].split(maxsplit=size)) != size - 1:
            return False
        # With two states, `T: a : s : 0 1` is one probability in the format, but has the length of a row.
        if size == 2 and self.doubtful is None and (key == "R" or last in ("0", "1")):
            self.doubtful = statement.start()
        return size != 2

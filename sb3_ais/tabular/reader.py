"""Read a model in Cassandra's ``.POMDP`` format."""

import difflib
import itertools
import math
import os
import re
from pathlib import Path

import numpy as np

from sb3_ais.tabular import tables
from sb3_ais.tabular.entries import ANY, Entries
from sb3_ais.tabular.model import POMDP, Payoff, check_discount

MAX_FILE_BYTES = 256 * 2**20

_PREAMBLE = ("discount", "values", "states", "actions", "observations")
_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}
_TABLES = {"T": "transition", "O": "observation", "R": "reward"}

_WORD = r"[^\s:]++"
_KEYWORD = rf"start\s++(?:in|ex)clude|{_WORD}"
# A statement is a keyword, a colon, the slots if it is an entry, and a body that runs up to the next keyword.
# Keywords are known by their colon alone, so a state may be called `T` or `start`.
_STATEMENT = re.compile(
    rf"(?:(?P<entry>[TOR])\s*+:(?P<slots>\s*+{_WORD}(?:\s*+:\s*+{_WORD})*+)|(?P<keyword>{_KEYWORD})\s*+:)"
    rf"(?P<body>(?:\s*+(?!start\s++(?:in|ex)clude\s*+:){_WORD}(?!\s*+:))*+)\s*+"
)
_NUMBER = re.compile(r"[+-]?+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?+[0-9]++)?+")
_NUMBERS = re.compile(rf"(?:\s*+{_NUMBER.pattern}(?!\S))*+\s*+")
_INDEX = re.compile(r"[0-9]{1,100}")
_NAME = re.compile(r"[^\W\d_][\w-]*")


def read_pomdp(path: str | os.PathLike, *, discount: float | None = None) -> POMDP:
    """
    Read a ``.POMDP`` file. Costs are negated, so the model is always to be maximised.

    :param path: A text file in UTF-8 or ASCII. Its comments may hold any bytes.
    :param discount: Replaces the file's discount, which may then be missing
    :raises ValueError: If the file is broken or too large. The message gives the line and the cause.
    """
    path = Path(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path}: The file is too large: the limit is {MAX_FILE_BYTES >> 20} MiB.")
    parser = _Parser(re.sub(r"#.*", "", path.read_text(encoding="utf-8-sig", errors="replace")), discount)
    try:
        return parser.parse()
    except ValueError as error:
        line = "" if parser.position is None else f", line {parser.line}"
        raise ValueError(f"{path}{line}: {error}") from None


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
        self.start: np.ndarray | None = None
        self.entries: dict[str, Entries] = {}

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.position) + 1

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
        try:
            return POMDP(
                transition.to_table(),
                observation.to_table(),
                Payoff(lambda *cells: self.sign * reward.lookup(*cells) + 0.0, reward.names_last_axis),
                self.discount,
                start=self.start,
                states=self.names.get("states"),
                actions=self.names.get("actions"),
                observations=self.names.get("observations"),
            )
        except tables.RowError as error:
            self.position = (transition if error.table == "transition" else observation).last_position(error.row)
            if self.position is None:
                raise ValueError(f"{error} No `{error.table[0].upper()}:` entry sets them.") from None
            raise

    def _require_preamble(self) -> None:
        if missing := [f"`{keyword}:`" for keyword in _PREAMBLE[1:] if keyword not in self.seen]:
            raise ValueError(f"The preamble lacks {', '.join(missing)}.")
        for key, axes in _AXES.items():
            self.entries.setdefault(key, Entries(tuple(self.counts[axis] for axis in axes), _TABLES[key]))

    def _point_at(self, statement: re.Match, group: str, word: str) -> None:
        """Move ``position`` to a word, since a statement can span many lines."""
        words = re.compile(_WORD).finditer(self.text, *statement.span(group))
        self.position = next(found.start() for found in words if found[0] == word)

    def _declaration(self, statement: re.Match) -> None:
        keyword, *mode = statement["keyword"].split()
        if keyword in _AXES:
            raise ValueError(f"`{keyword}:` must be followed by an action.")
        if keyword not in (*_PREAMBLE, "start"):
            raise ValueError(
                f"Unknown keyword {_quote(keyword)}; the keywords are {', '.join(_PREAMBLE)}, start, T, O and R."
            )
        if keyword in self.seen:
            raise ValueError(f"`{keyword}:` is given twice.")
        self.seen.add(keyword)
        words = statement["body"].split(maxsplit=tables.MAX_ITEMS)
        if not words:
            raise ValueError(f"`{keyword}:` has no value.")
        if keyword == "discount":
            (written,) = self._numbers(statement, (1,), "`discount:`")
            if self.discount is None:
                self.discount = check_discount(written)
        elif keyword == "values":
            if words not in (["reward"], ["rewards"], ["cost"], ["costs"]):
                raise ValueError(f"`values:` must be `reward` or `cost`, not {_quote(' '.join(words))}.")
            self.sign = -1.0 if words[0].startswith("cost") else 1.0
        elif keyword == "start":
            self.start = self._start(statement, words, mode)
        else:
            self._items(statement, keyword, words)

    def _items(self, statement: re.Match, axis: str, words: list[str]) -> None:
        counted = len(words) == 1 and _INDEX.fullmatch(words[0])
        self.counts[axis] = int(words[0]) if counted else len(words)
        tables.check_counts(*(self.counts.get(name, 1) for name in _PREAMBLE[2:]))
        index = self.index[axis] = {"*": ANY}
        if counted:
            return
        self.names[axis] = words
        for number, word in enumerate(words):
            if not _NAME.fullmatch(word):
                self._point_at(statement, "body", word)
                raise ValueError(
                    f"`{axis}:` takes a count or a list of names, and {_quote(word)} is not a name: "
                    "a letter followed by letters, digits, `_` or `-`."
                )
            if index.setdefault(word, number) != number:
                self._point_at(statement, "body", word)
                raise ValueError(f"Two {axis} are called {_quote(word)}.")

    def _start(self, statement: re.Match, words: list[str], mode: list[str]) -> np.ndarray:
        if "states" not in self.counts or "reset" in self.seen:
            raise ValueError("`start:` must come after `states:`, and before any `reset`.")
        size = self.counts["states"]
        if not mode and words == ["uniform"]:
            return np.full(size, 1 / size)
        one_index = len(words) == 1 and _INDEX.fullmatch(words[0]) and (size > 1 or words == ["0"])
        if not mode and not one_index and not any(map(_NAME.fullmatch, words)):
            return tables.distribution(self._numbers(statement, (size,), "`start:`"), size, "start")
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
        if _INDEX.fullmatch(word) and int(word) < self.counts[axis]:
            return index.setdefault(word, int(word))
        self._point_at(statement, group, word)
        close = difflib.get_close_matches(word[:40], itertools.islice(self.names.get(axis, ()), 1000), n=1)
        hint = (
            f"Did you mean {_quote(close[0])}?" if close else f"The {axis} are numbered 0 to {self.counts[axis] - 1}."
        )
        raise ValueError(f"Unknown {axis[:-1]} {_quote(word)}. {hint}")

    def _numbers(self, statement: re.Match, shape: tuple[int, ...], what: str) -> np.ndarray:
        body = statement["body"]
        end = _NUMBERS.match(body).end()  # type: ignore[union-attr]
        if end < len(body):
            self.position = statement.start("body") + end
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
        key, slot_text, _, body = statement.groups()
        axes, entries, position = _AXES[key], self.entries[key], statement.start()
        words = slot_text.replace(":", " ").split()
        if not len(axes) - 2 <= len(words) <= len(axes):
            raise ValueError(f"`{key}:` takes {len(axes) - 2} to {len(axes)} names between colons, not {len(words)}.")
        slots = [self._find(statement, "slots", axis, word) for axis, word in zip(axes, words, strict=False)]
        shape, body = entries.shape[len(slots) :], body.lstrip()
        if not shape and _NUMBER.fullmatch(body) and math.isfinite(value := float(body)):
            entries.add(slots, value, position)
        elif body == "uniform" and shape and key != "R":
            entries.add(slots + [ANY] * len(shape), 1 / shape[-1], position)
        elif body == "identity" and key != "R" and len(shape) == 2 and shape[0] == shape[1]:
            entries.replace(slots, (np.arange(shape[0]),) * 2, np.ones(shape[0]), position)
        elif body == "reset" and key == "T" and len(shape) == 1:
            self.seen.add("reset")
            if self.start is None:
                entries.add([*slots, ANY], 1 / shape[0], position)
            else:
                entries.replace(slots, self.start.nonzero(), self.start[self.start > 0], position)
        else:
            values = self._numbers(statement, shape, f"`{key}: {' : '.join(words)}`")
            entries.replace(slots, values.nonzero(), values[values != 0], position)

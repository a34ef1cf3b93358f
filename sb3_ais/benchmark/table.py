"""CSV that survives a spreadsheet: text is written so that it stays text, and read back from any common dialect."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from sb3_ais.saving import replace_safely

#: What a spreadsheet would run as a formula, or save again as another number, a date or a truth value
_FRAGILE = re.compile(
    r"[=+\-@'].*|true|false|(?![1-9]\d{0,9}$|0$)\d[\d.e+-]*"
    r"|(?=.*\d)[\d.-]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d.-]*",
    re.IGNORECASE | re.DOTALL,
)
#: For each decimal mark, a number whose thousands may be set off by the other mark or by spaces
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{other}\s]\d{{3}})+|\d*)([{mark}]\d*)?(?<=\d)(e[-+]?\d+)?|nan|inf)", re.I
    )
    for mark, other in (".,", ",.")
}


def _protect(text: str) -> str:
    return f"'{text}" if _FRAGILE.fullmatch(text) else text


def _unprotect(text: str) -> str:
    return text[1:] if text.startswith("'") and _FRAGILE.fullmatch(text[1:]) else text


def _read_lines(path: Path) -> dict[int, list[str]]:
    """The cells of each line that has any, by its number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'. ({error})") from error
    text = re.sub(r"\Asep=.\n", "\n", text)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} of {path} is not valid CSV: {error}.") from error
    return {number: cells for number, cells in lines if any(cells)}


def _plain_numbers(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Spell each number with a decimal point and no thousands marks. The table as a whole says what a comma is."""
    readings = {
        text: {
            mark: re.sub(rf"[^\w{mark}+-]", "", text).replace(",", ".")
            for mark, pattern in _NUMBER.items()
            if pattern.fullmatch(text)
        }
        for text in set(cells.to_numpy().ravel()) - {""}
    }
    marks = [mark for mark in ".," if all(mark in options for options in readings.values() if options)] or [".", ","]
    if not any("," in text for text, options in readings.items() if options):
        marks = ["."] if "." in marks else marks
    plain = {"": ""}
    for text, options in readings.items():
        meanings = sorted({options[mark] for mark in marks if mark in options})
        if len(meanings) != 1:
            line, column = (cells == text).stack().idxmax()
            fault = f"may mean {' or '.join(meanings)}: write one of those" if meanings else "is not a number"
            raise ValueError(f"Line {line} of {path}: the {column} {text!r} {fault}.")
        plain[text] = meanings[0]
    return cells.map(plain.get)


def read_table(path: Path, columns: list[str], numbers: list[str]) -> pd.DataFrame:
    """
    Read a table as text, indexed by line.

    :param columns: The columns that it must have, in any order and letter case. Others follow them in the result.
    :param numbers: Those of them that hold numbers, or nothing
    """
    lines = _read_lines(path) or {1: columns}
    width = max(map(len, lines.values()))
    table = pd.DataFrame([cells + [""] * (width - len(cells)) for cells in lines.values()], list(lines), dtype=str)
    table = table.loc[:, (table != "").any()]
    names = [name or f"column {index + 1}" for index, name in enumerate(table.iloc[0])]
    table.columns = [key if (key := "_".join(name.lower().split())) in columns else name for name in names]
    if missing := [column for column in columns if column not in table]:
        raise ValueError(f"{path} is not a results file: its first line has no column {missing[0]!r}.")
    if table.columns.has_duplicates:
        raise ValueError(f"{path} has two columns named {table.columns[table.columns.duplicated()][0]!r}.")
    table = table.iloc[1:][[*columns, *(name for name in table if name not in columns)]]
    table[numbers] = _plain_numbers(table[numbers], path)
    others = [column for column in columns if column not in numbers]
    table[others] = table[others].map(_unprotect)
    return table


def write_table(path: Path, table: pd.DataFrame, texts: Iterable[str]) -> None:
    """Replace ``path`` in one step. In the columns ``texts``, an apostrophe goes before a cell that needs one."""
    table = table.assign(**{column: table[column].map(_protect) for column in texts})
    with replace_safely(path) as file:
        table.to_csv(file, index=False, lineterminator="\n")

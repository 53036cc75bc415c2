"""A column's cells, read as numbers, as dates or as names."""

import contextlib
import functools
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..paths import spelling

MISSING = frozenset(
    ("", "?", "-", "--", "–", "—", ".", "\\N", "<NA>", "#N/A", "#NV", "NaT", "NaN", "nan", "NAN")
) | {"NA", "na", "N/A", "n/a", "n.a.", "None", "none", "null", "Null", "NULL", "#DIV/0!"}
"""What programs and people put where there is no value."""

# Among text, these are more often a category: a garage of the type None, or a minus beside a plus.
_NO_NAME = MISSING - {"None", "none", "-", "--", "na"}
_NO_NUMBER = {*map(str.lower, MISSING), "unknown", "missing"}

TRUTHS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"), 1),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso", "onwaar"), 0),
}
"""Truth values, which a spreadsheet saves in its own language."""

_LARGEST = float(np.finfo(np.float32).max)
# The cells of a column from which its decimal mark, its unit or its kind is told.
_SAMPLED_CELLS = 200


def _numeral(mark: str, group: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}})+|\d+)"
    digits = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    return rf"(?:[-+−]?(?:[$€£¥]\s?)?|[$€£¥]\s?-){digits}(?:\s?[$€£¥%])?"


_NUMERALS = {".": re.compile(_numeral(".", ",")), ",": re.compile(_numeral(",", "."))}
_EITHER = f"(?:{_numeral('.', ',')}|{_numeral(',', '.')})"
_NUMERAL = re.compile(_EITHER)
# A word after a bare point is no unit, but a file's suffix: 6.png.
_AMOUNT = re.compile(rf"(?!\d+\.[A-Za-z])[-(<>~]?\s?{_EITHER}\s?[^\d\s]{{0,6}}")
_WITH_UNIT = re.compile(rf"{_EITHER}\s?(?P<unit>(?:[^\W\d]|°)[^\d\s]{{0,5}})")

_MOMENT = re.compile(
    r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
    r"(?P<day>.{5,30}?)(?:(?:T|,? +)(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[AaPp][Mm])?(?: ?(?:UTC|GMT|Z))?)?"
)
# A column's dates share a format. Each is tried with its parts between spaces.
_DAY_FORMATS = (
    *("%Y %m %d", "%Y %m", "%m %Y", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%b %d %Y", "%d %b %y", "%d %B %Y", "%B %d %Y", "%b %Y", "%B %Y", "%b %y"),
)
_DAY = 86_400


def is_numeral(cell: str) -> bool:
    """Whether a stripped cell is a number, with either decimal mark."""
    return bool(_NUMERAL.fullmatch(cell))


def is_number(cell: str) -> bool:
    """Whether a stripped cell is a numeral, or a truth value, which stands for 0 or 1."""
    return is_numeral(cell) or cell.lower() in TRUTHS


def is_amount(cell: str) -> bool:
    """Whether a stripped cell is a number, or one with a unit beside it."""
    return is_number(cell) or bool(_AMOUNT.fullmatch(cell))


def holds_numbers(cells: Collection[str]) -> bool:
    """Whether at least half of the cells are numbers or amounts."""
    return bool(cells) and 2 * sum(map(is_amount, cells)) >= len(cells)


@dataclass
class Numerals:
    """Reads the numbers of one file, which has one decimal mark.

    Attributes:
        decimal: The mark, or None until a number has shown it.
        trained_decimal: The mark of the table that the model was trained on.
    """

    source: str
    decimal: str | None = None
    separator: str = ""
    trained_decimal: str | None = None

    def observe(self, columns: Iterable[Iterable[Sequence[str]]]) -> None:
        """Settle the decimal mark, if it is open, by columns that come a few cells at a time."""
        if self.decimal is not None:
            return
        votes, doubtful, beside_whole = 0, "", False
        for blocks in columns:
            for cells in blocks:
                if "." not in (text := "".join(cells)) and "," not in text:
                    continue
                marked = [cell.strip() for cell in cells if "." in cell or "," in cell]
                found = list(filter(is_numeral, marked[:_SAMPLED_CELLS]))
                points, commas = (sum(bool(_NUMERALS[m].fullmatch(c)) for c in found) for m in ".,")
                if points != commas:
                    votes += points - commas
                    break
                if found:
                    doubtful = doubtful or found[0]
                    beside_whole |= any(cell.strip().isdecimal() for cell in cells)
        if votes:
            self.decimal = "." if votes > 0 else ","
        elif doubtful:
            self.decimal = self._mark_in(doubtful, beside_whole)

    def _mark_in(self, cell: str, beside_whole: bool) -> str:
        """The decimal mark where all numbers are like 1.234, which may also be a thousand."""
        mark = "," if "," in cell else "."
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        customary = {";": ",", ",": "."}.get(self.separator)
        is_plain = not (customary or beside_whole or "," in (mark, self.trained_decimal))
        if is_plain or mark in (customary, self.trained_decimal):
            return mark
        raise ValueError(
            f"{self.source}: the mark in {cell!r} may be for decimals or for thousands: say which "
            "marks decimals, with --decimal . or --decimal ,"
        )

    def values(self, cells: Sequence[str]) -> NDArray[np.float64]:
        """The cells' values: NaN for one that is missing, infinity for one that is no number."""
        text = "".join(cells)
        # Python reads "1_0" as ten, and the point as a decimal mark.
        if "_" not in text and not (self.decimal == "," and "." in text):
            plain = [cell.replace(",", ".") for cell in cells] if self.decimal == "," else cells
            with contextlib.suppress(ValueError):
                return np.array(plain, np.float64)
            with contextlib.suppress(ValueError):
                return np.array(["nan" if c.strip() in MISSING else c for c in plain], np.float64)
        known = {cell: self._value(cell.strip()) for cell in set(cells)}
        return np.array([known[cell] for cell in cells], np.float64)

    def _value(self, cell: str) -> float:
        mark, cell = self.decimal or ".", cell.replace("．", ".")
        if not _NUMERALS[mark].fullmatch(cell):
            return np.nan if cell.lower() in _NO_NUMBER else TRUTHS.get(cell.lower(), np.inf)
        plain = re.sub(rf"[^-+\deE{mark}]", "", cell.replace("−", "-")).replace(",", ".")
        return float(plain) / (100 if cell.endswith("%") else 1)

    def why_unread(self, cell: str) -> str:
        """What is wrong with a stripped cell that gave no number."""
        if np.isnan(value := self.values([cell])[0]):
            return f"the value is missing{f' ({cell})' * bool(cell)}"
        if np.isfinite(value):
            return f"{cell[:40]} is too large for float32"
        if is_numeral(cell):
            return f"{cell!r} is not a number with the decimal mark {self.decimal!r} (--decimal)"
        return f"{cell[:40]!r} is not a number"


class Coded(NamedTuple):
    """A column as its distinct cells, and the place of each row's cell among them."""

    names: list[str]
    codes: NDArray[np.intp]

    def counts(self) -> Counter[str]:
        """The number of rows with each name."""
        counts = Counter[str]()
        sizes = np.bincount(self.codes, minlength=len(self.names)).tolist()
        for name, size in zip(self.names, sizes, strict=True):
            counts[name] += size
        return +counts


def packed(cells: Sequence[str]) -> str:
    """Some cells as one string, which takes a seventh of their memory."""
    text = "\0".join(cells)
    if text.count("\0") < len(cells):
        return text
    return "\0".join(cell.replace("\0", "") for cell in cells)


@dataclass
class Column:
    """All cells of a column.

    Attributes:
        content: Text, a block of `packed` cells at a time, or the numbers of a frame.
        place: Names the cell of a row, from 0, in an error.
        rows: The rows that are data.
        unit: What may follow each number, such as "mm".
    """

    name: str
    content: list[str] | NDArray[Any]
    numerals: Numerals
    place: Callable[[int], str]
    rows: slice = field(default_factory=lambda: slice(0, None))
    unit: str = ""

    def blocks(self) -> Iterator[list[str]]:
        """The cells that are text, a few at a time."""
        for text in self.content if isinstance(self.content, list) else ():
            cells = text.split("\0")
            yield [cell.strip().removesuffix(self.unit) for cell in cells] if self.unit else cells

    def usual_unit(self) -> str:
        """The unit that follows most of the first numbers, if one does."""
        cells = (cell.strip() for cell in next(self.blocks(), [])[:_SAMPLED_CELLS])
        units = [_WITH_UNIT.fullmatch(cell) for cell in cells if cell not in MISSING]
        return statistics.mode(found["unit"] if found else "" for found in units or [None])

    def where(self, row: Any) -> str:
        """The file, row and column of a cell."""
        return f"{self.numerals.source}, {self.place(int(row) + self.rows.start)}"

    def row(self, row: Any) -> str:
        """The file and row of a cell."""
        return self.where(row).rpartition(", column")[0]

    def values(self) -> NDArray[np.float64]:
        """Each row's number: NaN where it is missing, and infinity where it is something else."""
        if not isinstance(self.content, list):
            return self.content[self.rows].astype(np.float64)
        return np.concatenate([self.numerals.values(cells) for cells in self.blocks()])[self.rows]

    def numbers(self, gaps: bool, advice: str = "") -> NDArray[np.float64]:
        """Each row's number. An error names the first cell without one, unless it is a gap."""
        values = self.values()
        if (faulty := (np.abs(values) > _LARGEST) | (not gaps and np.isnan(values))).any():
            names, codes = self.coded()
            why = self.numerals.why_unread(names[codes[faulty.argmax()]])
            raise ValueError(f"{self.where(faulty.argmax())}: {why}{advice}")
        return values

    def coded(self) -> Coded:
        """The cells as they were typed, but for the spaces around them."""
        if not isinstance(self.content, list):
            distinct, codes = np.unique(self.content[self.rows], return_inverse=True)
            return Coded(["" if value != value else str(value) for value in distinct], codes)
        known: dict[str, int] = {}
        found = (known.setdefault(cell, len(known)) for cells in self.blocks() for cell in cells)
        codes = np.fromiter(found, np.intp)[self.rows]
        used, codes = np.unique(codes, return_inverse=True)
        names = list(known)
        return Coded([names[code].strip() for code in used.tolist()], codes)

    def categories(self, known: Collection[str] = ()) -> Coded:
        """The cells as names in one spelling each, and "" where they are missing."""
        cells, codes = self.coded()
        names = tidy_names(["" if cell in _NO_NAME else cell for cell in cells], known)
        usual = usual_spellings(Coded(names, codes).counts())
        return Coded([usual[name] for name in names], codes)

    def days(self, only_order: bool) -> NDArray[np.float64] | None:
        """Days since 1970, if these are dates. With `only_order`, any that sort as they do."""
        cells, codes = self.coded()
        present = [cell for cell in cells if cell not in MISSING]
        if not (readings := _readings(present)) and are_dates(sample_of(present)):
            present = [cell for cell in present if _readings([cell])]  # the others count as missing
            readings = _readings(present)
        if not readings:
            return None
        first, *others = (np.argsort(r, kind="stable") if only_order else r for r in readings)
        if any(not np.array_equal(first, other) for other in others):
            raise ValueError(
                f"{self.numerals.source}: the dates of {self.name!r}, such as {present[0]}, may "
                "start with the day or with the month: write them as 2024-12-31, or if the "
                "order of time does not matter, give --split-by random"
            )
        days = dict(zip(present, readings[0].tolist(), strict=True))
        return np.array([days.get(cell, np.nan) for cell in cells])[codes]


def sample_of(cells: Collection[str]) -> list[str]:
    """A few of the distinct cells, whatever the order of the rows."""
    return sorted(cells)[:: len(cells) // _SAMPLED_CELLS + 1]


def are_dates(cells: Sequence[str]) -> bool:
    """Whether nine in ten of these cells are dates, with or without a time of day."""
    others = (cell for cell in cells if not _readings([cell]))
    return bool(cells) and not any(itertools.islice(others, len(cells) // 10, None))


def _readings(cells: Sequence[str]) -> list[NDArray[np.float64]]:
    """The cells as days since 1970, in each format that fits them all."""
    if not cells:
        return []
    with contextlib.suppress(ValueError):
        moments = map(datetime.fromisoformat, cells)
        seconds = [m.replace(tzinfo=m.tzinfo or UTC).timestamp() for m in moments]
        return [np.array(seconds) / _DAY]
    days, seconds = list[str](), list[float]()
    for cell in cells:
        if not (found := _MOMENT.fullmatch(cell)) or is_numeral(cell):
            return []
        hour, half = int(found["h"] or 0), (found["half"] or "").lower()
        hour = hour % 12 + 12 * (half == "pm") if half else hour
        second = float((found["s"] or "0").replace(",", "."))
        days.append(found["day"])
        seconds.append(3600 * hour + 60 * int(found["m"] or 0) + second)
    readings = []
    # Where points separate the parts, the month never comes before the day.
    for form in (f for f in _DAY_FORMATS if not (f.startswith("%m %d") and "." in days[0])):
        read = functools.cache(functools.partial(_seconds_at, form))
        with contextlib.suppress(ValueError):
            readings.append((np.array([read(day) for day in days]) + seconds) / _DAY)
    return readings


def _seconds_at(form: str, day: str) -> float:
    if re.fullmatch(r"\d+\.\d+\.\d+", day) and len(day) < len("01.01.24"):
        raise ValueError("this is a version's number")
    day = re.sub(r"(?<=\d{4})[- ]?Q([1-4])$", lambda found: f" {3 * int(found[1]) - 2}", day)
    return datetime.strptime(re.sub(r"[-/., ]+", " ", day), form).replace(tzinfo=UTC).timestamp()


def clean_label(cell: str) -> str:
    """A label without spaces around it, and a number in its shortest form: 1.0e+00 is 1."""
    text = unicodedata.normalize("NFC", cell.strip()).replace("−", "-")
    if re.fullmatch(r"[-+]?\d+(\.\d*|,00?|([.,]\d*)?[eE][-+]\d\d)|\+\d+", text):
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else str(value)
    return text


def tidy_names(cells: Sequence[str], known: Collection[str] = ()) -> list[str]:
    """`clean_label` of each stripped cell, but 1.10 stays apart from a 1.1 beside it."""
    fractions = {cell for cell in cells if re.fullmatch(r"\d+\.\d*[1-9]0*", cell)}
    as_typed = {*known, *(fractions if len(set(map(float, fractions))) < len(fractions) else ())}
    return [cell if cell in as_typed else clean_label(cell) for cell in cells]


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """For each name, the commonest that differs from it only as "cat" does from "Cat".

    Names of one or two characters are left apart: "a" and "A" may well be two things.
    """
    first: dict[str, str] = {}
    names = sorted(counts, key=lambda name: (-counts[name], name))
    return {name: first.setdefault(spelling(name) if name[2:] else name, name) for name in names}

"""Numbers as people write them."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset(
    ("", "?", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "null", "NULL")
)
"""What programs and people put where there is no value."""

TRUTHS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"), 1),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso", "onwaar"), 0),
}
"""Truth values, which a spreadsheet saves in its own language."""

_LARGEST = float(np.finfo(np.float32).max)
# Cells with a point or a comma from which the decimal mark is told.
_SAMPLED_CELLS = 2000


def _numeral(mark: str, group: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}})+|\d+)"
    return rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


_NUMERALS = {".": re.compile(_numeral(".", ",")), ",": re.compile(_numeral(",", "."))}
_EITHER = f"(?:{_numeral('.', ',')}|{_numeral(',', '.')})"
_NUMERAL = re.compile(_EITHER)
# A word after a bare point is no unit, but a file's suffix: 6.png.
_AMOUNT = re.compile(rf"(?!\d+\.[A-Za-z])[-(<>~]?[$€£¥]?\s?{_EITHER}\s?[^\d\s]{{0,6}}")


def is_numeral(cell: str) -> bool:
    """Whether a stripped cell is a number, with either decimal mark."""
    return bool(_NUMERAL.fullmatch(cell))


def is_number(cell: str) -> bool:
    """Whether a stripped cell is a numeral, or a truth value, which stands for 0 or 1."""
    return is_numeral(cell) or cell.lower() in TRUTHS


def is_amount(cell: str) -> bool:
    """Whether a stripped cell is meant as a number, if with a unit or a currency beside it."""
    return is_number(cell) or bool(_AMOUNT.fullmatch(cell))


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether a column is meant to hold numbers, so that any other cell in it is a fault."""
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

    def observe(self, cells: Iterable[str]) -> None:
        """Settle the decimal mark by these cells, if it is still open and they show one."""
        if self.decimal is not None:
            return
        marked = (cell.strip() for cell in cells if "." in cell or "," in cell)
        found = list(filter(is_numeral, itertools.islice(marked, _SAMPLED_CELLS)))
        if not found:
            return
        points, commas = (sum(bool(_NUMERALS[m].fullmatch(cell)) for cell in found) for m in ".,")
        if points != commas:
            self.decimal = "." if points > commas else ","
            return
        self.decimal = "," if "," in found[0] else "."
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        customary = {";": ",", ",": "."}.get(self.separator)
        if self.decimal in (customary, self.trained_decimal):
            return
        doubt = f"{self.source}: the mark in {found[0]!r} may be for decimals or for thousands"
        if "," in (self.decimal, self.trained_decimal):
            raise ValueError(f"{doubt}: say which marks decimals, with --decimal . or --decimal ,")
        if customary:
            warnings.warn(f"{doubt}. It is read as decimals: see --decimal", stacklevel=2)

    def read(self, cells: Sequence[str], place: Callable[[int], str]) -> NDArray[np.float64]:
        """The cells' values. An error names the first cell without one by its `place`."""
        self.observe(cells)
        values, text = None, "".join(cells)
        # Python reads "1_0" as ten, and the point as a decimal mark.
        if "_" not in text and not (self.decimal == "," and "." in text):
            plain = [cell.replace(",", ".") for cell in cells] if self.decimal == "," else cells
            with contextlib.suppress(ValueError):
                values = np.array(plain, np.float64)
        if values is None:
            known = {cell: self._value(cell.strip()) for cell in set(cells)}
            values = np.array([known[cell] for cell in cells])
        if not (valid := np.abs(values) <= _LARGEST).all():
            first = int(valid.argmin())
            raise ValueError(
                f"{self.source}, {place(first)}: {self._why_unread(cells[first].strip())}"
            )
        return values

    def _value(self, cell: str) -> float:
        mark = self.decimal or "."
        if not _NUMERALS[mark].fullmatch(cell):
            return TRUTHS.get(cell.lower(), np.nan)
        return float(re.sub(rf"[^-+\deE{mark}]", "", cell.replace("−", "-")).replace(",", "."))

    def _why_unread(self, cell: str) -> str:
        if cell in MISSING:
            return f"the value is missing{f' ({cell})' * bool(cell)}"
        if not np.isnan(self._value(cell)):
            return f"{cell[:40]} is too large for float32"
        if is_numeral(cell):
            return f"{cell!r} is not a number with the decimal mark {self.decimal!r} (--decimal)"
        return f"{cell[:40]!r} is not a number"

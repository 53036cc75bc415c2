"""A table among rows: where it starts, what its columns are called, and what they hold."""

import contextlib
import itertools
import re
import statistics
import unicodedata
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..paths import spelling
from .rows import (
    MISSING,
    Dialect,
    Numerals,
    Row,
    holds_numbers,
    is_amount,
    is_number,
    is_numeral,
    open_rows,
    present_cells,
)

_MAX_TITLE_ROWS = 50

TARGET_NAMES = ("label", "labels", "class", "target", "y", "category", "tags")
"""A column with one of these names holds the targets, unless the user names another."""

# The first rows, which show the layout, and the cells that are converted at a time. Only so many
# cells are ever held as text.
_HEAD_ROWS, _HEAD_CELLS, _BLOCK_CELLS = 1000, 30_000, 50_000
_MIN_HEAD_ROWS = 20
_MAX_TOTAL_ROWS = 3
_TOTALS = re.compile(
    r"((grand |sub)?total[se]?|total g[eé]n[eé]ral|sum(me|a)?|average|mean|mittelwert|moyenne"
    r"|gesamt(ergebnis|summe)?)( \(.*\))?:?"
)


def heading(name: str) -> str:
    """A column's name without the # that NumPy writes in front of a header."""
    return spelling(name).lstrip("# ")


def find_start(
    rows: list[list[str]], expected: Collection[str], is_data: Callable[[list[str]], bool] | None
) -> tuple[int, bool]:
    """The table's first row, and whether that is a header.

    The header is the fullest row above the data, of those with an expected name if there are any.
    Rows below it count as data, so that a row of units is an error, and no row of data is ever
    passed over.
    """
    expected = set(map(heading, expected))
    body = rows[len(rows) // 2 :][-_MAX_TITLE_ROWS:]
    usual_width = statistics.median_high(map(_filled, body))
    numeric = [i for i in range(max(map(len, body))) if holds_numbers(present_cells(body, i))]
    numerals = set(filter(is_number, expected))
    # A class may be called "target" too.
    names = expected - numerals - {spelling(c) for cells in body[1:] for c in (cells[0], cells[-1])}
    has_fractions = any("." in cell for cell in rows[-1])

    def has_expected(cells: list[str]) -> bool:
        return not names.isdisjoint(map(heading, cells))

    def names_columns(cells: list[str]) -> bool:
        if is_data is not None or not numeric:
            return True
        in_numeric = (cells[i] for i in numeric if i < len(cells))
        return (
            any(cell not in MISSING and not is_amount(cell) for cell in in_numeric)
            or has_expected(cells)
            or (numerals.issubset(cells) and (len(numerals) > 1 or len("".join(numerals)) > 3))
            or (cells is rows[0] and _is_axis(cells, rows[1:]))
            # pandas numbers the columns that have no names.
            or (has_fractions and len(cells) > 2 and cells == [*map(str, range(len(cells)))])
        )

    def holds_data(cells: list[str]) -> bool:
        all_numbers = _filled(cells) > 1 and all(is_number(cell) for cell in cells if cell)
        return not names_columns(cells) and (_filled(cells) >= usual_width or all_numbers)

    above = list(itertools.takewhile(lambda cells: not (is_data or holds_data)(cells), rows))
    above = above[:_MAX_TITLE_ROWS]
    if wide := [cells for cells in above if 2 * _filled(cells) > usual_width]:
        header = max(wide, key=lambda cells: (has_expected(cells), _filled(cells)))
        if names_columns(header):
            return above.index(header), True
    titles = itertools.takewhile(lambda cells: _filled(cells) == 1 < usual_width, above)
    return len(list(titles)), False


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _is_axis(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row counts wavelengths or years, beside a word that is none of the classes."""
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    if len({a < b for a, b in itertools.pairwise(numbers)}) != 1 or len(set(numbers)) < 3:
        return False
    texts = (
        (cell, present_cells(below, i)) for i, cell in enumerate(cells) if not is_numeral(cell)
    )
    return any(
        cell not in column and len(column) >= 5 * len(set(column)) > 0 for cell, column in texts
    )


class Block(NamedTuple):
    """Some rows, by column."""

    rows: Sequence[int]
    columns: list[Sequence[str]]


class Sheet:
    """A table that is being read. `head` has its first rows, and `blocks` all of them, once.

    Args:
        expected: Names that the header may hold, which tell it from data where it holds numbers.
        is_data: Tells a row of data from a title or a header. By default its numbers do.
    """

    def __init__(
        self,
        path: Path,
        rows: Iterator[Row],
        numerals: Numerals,
        expected: Collection[str] = (),
        is_data: Callable[[list[str]], bool] | None = None,
    ) -> None:
        self.path, self.numerals, self._rest = path, numerals, rows
        head = list(itertools.islice(rows, _MIN_HEAD_ROWS))
        if not head:
            raise ValueError(f"{path} is empty")
        head += itertools.islice(rows, min(_HEAD_ROWS, _HEAD_CELLS // len(head[-1][1])))
        head = [(number, [cell.strip() for cell in cells]) for number, cells in head]
        start, self.has_header = find_start([cells for _, cells in head], expected, is_data)
        self.notes = [f"{path.name}: the table starts in row {head[start][0]}"] if start else []
        self.head = head[start + self.has_header :]
        if not self.head:
            raise ValueError(f"{path} has a header and no rows of data")
        if self.has_header:
            names = head[start][1][: _width(head[start][1])]
        else:
            names = [""] * max(_width(cells) for _, cells in self.head)
        self.unnamed = {index for index, name in enumerate(names) if not name}
        self.names = [
            unicodedata.normalize("NFC", name) or f"column {number}"
            for number, name in enumerate(names, 1)
        ]
        totals = self._closing_totals(self.head)
        self._first_rows = [cells for _, cells in self.head[: len(self.head) - len(totals)]]
        self._by_spelling: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._by_spelling.setdefault(heading(name), []).append(index)

    def matches(self, name: str) -> list[int]:
        """The columns called `name`, in any letter case unless one has it exactly."""
        alike = self._by_spelling.get(heading(name), [])
        return [index for index in alike if self.names[index] == name] or alike

    def find(self, name: str) -> int:
        """The column with this name, or else this number from 1."""
        found = self.matches(name)
        if not found and not self.has_header:
            found = self.matches(f"column {name}")
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}: rename them")
        if not found:
            raise ValueError(f"{self.path} has no column {name!r}: {self.contents()}")
        return found[0]

    def find_all(self, names: Sequence[str]) -> list[int]:
        """The columns with these names, each of which may be several between commas."""
        parts = (p for name in names for p in ([name] if self.matches(name) else name.split(",")))
        return list(dict.fromkeys(self.find(part.strip()) for part in parts))

    def contents(self) -> str:
        """The columns, for a message."""
        if not self.has_header:
            return f"it has no header, and the columns 1 to {len(self.names)}"
        shown = self.names if len(self.names) <= 20 else [*self.names[:10], "…", *self.names[-5:]]
        words = [name for name in self.names if not is_number(name)]
        is_doubtful = 0 < 2 * len(words) < len(self.names)
        why = f" (that row counts as a header, as {words[0]!r} is no number)" if is_doubtful else ""
        return f"its columns are {', '.join(shown)}{why}"

    def first_cells(self, column: int) -> list[str]:
        """A column's cells in the first rows, without the missing ones."""
        return present_cells(self._first_rows, column)

    def rows(self) -> Iterator[Row]:
        """Every row of data, but for closing ones of totals."""
        waiting = deque[Row]()
        for row in itertools.chain(self.head, self._rest):
            waiting.append(row)
            if len(waiting) > _MAX_TOTAL_ROWS:
                yield waiting.popleft()
        for word in self._closing_totals(list(waiting)):
            warnings.warn(f"{self.path}: the closing row {word!r} is left out", stacklevel=2)
            waiting.pop()
        yield from waiting

    def _closing_totals(self, rows: list[Row]) -> list[str]:
        """The words that the last rows start with, if those are totals. A class has more rows."""
        found = []
        for row, last in reversed(rows[-_MAX_TOTAL_ROWS:]):
            column, word = next((i, cell.strip()) for i, cell in enumerate(last) if cell.strip())
            others = present_cells([cells for number, cells in self.head if number != row], column)
            if row == self.head[0][0] or word in others or not _TOTALS.fullmatch(spelling(word)):
                break
            found.append(word)
        return found

    def blocks(self) -> Iterator[Block]:
        """Every row of data, a few at a time."""
        rows, width = self.rows(), len(self.names)
        while some := list(itertools.islice(rows, max(16, _BLOCK_CELLS // width))):
            for number, cells in some:
                if len(cells) < width:
                    cells += [""] * (width - len(cells))
                elif len(cells) > width and _width(cells) > width:
                    raise ValueError(
                        f"{self.path}, row {number}: there are {_width(cells)} cells, and the "
                        f"table has {width} columns. A cell that holds the separator needs quotes"
                    )
            numbers, cells_by_row = zip(*some, strict=True)
            yield Block(numbers, list(zip(*cells_by_row, strict=False)))

    def place(self, block: Block, column: int) -> Callable[[int], str]:
        """Names a cell of a column by its place in `block`."""
        name = (
            f"column {column + 1}" if column in self.unnamed else f"column {self.names[column]!r}"
        )
        return lambda index: f"row {block.rows[index]}, {name}"


@contextlib.contextmanager
def open_sheet(
    path: Path,
    dialect: Dialect,
    expected: Collection[str] = (),
    is_data: Callable[[list[str]], bool] | None = None,
    trained_decimal: str | None = None,
) -> Iterator[Sheet]:
    """The table in a text file or a workbook."""
    with open_rows(path, dialect) as (rows, separator):
        decimal = dialect.decimal or (None if separator else ".")
        numerals = Numerals(str(path), decimal, separator, trained_decimal)
        yield Sheet(path, rows, numerals, expected, is_data)


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)

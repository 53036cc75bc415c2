"""A table among a file's rows: where it starts and ends, and what its columns are called."""

import array
import contextlib
import functools
import itertools
import re
import statistics
import unicodedata
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..paths import spelling
from .cells import (
    MISSING,
    Column,
    Numerals,
    holds_numbers,
    is_number,
    packed,
)
from .headers import (
    commented_header,
    count_filled,
    find_start,
    heading,
    holds_units,
    present_cells,
    used_width,
)
from .rows import Dialect, Row, Rows, open_rows

TARGET_NAMES = ("label", "labels", "class", "target", "y", "category", "tags")
"""A column with one of these names holds the targets, unless the user names another."""

# The first rows, which show the layout, and the cells that are strings of their own at a time.
_HEAD_ROWS, _HEAD_CELLS, _BLOCK_CELLS = 1000, 30_000, 50_000
_MIN_HEAD_ROWS = 20
_MAX_CLOSING_ROWS = 5
_TOTALS = re.compile(
    r"((grand |sub)?total[se]?|total g[eé]n[eé]ral|sum(me|a)?|average|mean|mittelwert|moyenne"
    r"|gesamt(ergebnis|summe)?)( \(.*\))?:?"
)
# Fewer numbers than this may add up to the next by chance.
_MIN_SUMMED = 4


class Table:
    """Named columns, from a file or a frame.

    Attributes:
        names: One that the header leaves empty, or that has no header, is "column 3".
        categorical: The columns that the source itself declares so.
        columns: Their cells, once they are read.
    """

    def __init__(self, source: str, header: Sequence[str], has_header: bool = True) -> None:
        self.source, self.has_header = source, has_header
        self.categorical: set[int] = set()
        self.columns: list[Column] = []
        self.notes: list[str] = []
        self._name(header)

    def _name(self, header: Sequence[str]) -> None:
        self.unnamed = {index for index, name in enumerate(header) if not name}
        self.names = [
            unicodedata.normalize("NFC", name) or f"column {number}"
            for number, name in enumerate(header, 1)
        ]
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
            raise ValueError(f"{self.source} has {len(found)} columns named {name!r}: rename them")
        if not found:
            raise ValueError(f"{self.source} has no column {name!r}: {self.contents()}")
        return found[0]

    def find_all(self, names: Sequence[str]) -> list[int]:
        """The columns with these names, each of which may be several between commas."""
        parts = (p for name in names for p in ([name] if self.matches(name) else name.split(",")))
        return list(dict.fromkeys(self.find(p if self.matches(p) else p.strip()) for p in parts))

    def first_cells(self, column: int) -> list[str]:
        """A column's cells in the first rows, without the missing ones."""
        cells, codes = replace(self.columns[column], rows=slice(0, _HEAD_ROWS)).coded()
        return [cells[code] for code in codes.tolist() if cells[code] not in MISSING]

    def contents(self) -> str:
        """The columns, for a message."""
        if not self.has_header:
            return f"it has no header, and the columns 1 to {len(self.names)}"
        shown = self.names if len(self.names) <= 20 else [*self.names[:10], "…", *self.names[-5:]]
        words = [name for name in self.names if not is_number(name)]
        is_doubtful = 0 < 2 * len(words) < len(self.names)
        why = f" (that row counts as a header, as {words[0]!r} is no number)" if is_doubtful else ""
        return f"its columns are {', '.join(shown)}{why}"


class Sheet(Table):
    """The table in a file. `head` has its first rows; `rows` or `read` goes through all, once.

    Args:
        expected: Names that the header may hold, which tell it from data where it holds numbers.
        is_data: Tells a row of data from a title or a header. By default its cells do.

    Attributes:
        row_numbers: After `read`, the number of each row of data, as a spreadsheet shows it.
    """

    def __init__(
        self,
        path: Path,
        rows: Rows,
        numerals: Numerals,
        expected: Collection[str] = (),
        is_data: Callable[[list[str]], bool] | None = None,
    ) -> None:
        self.path, self.numerals, self._rest = path, numerals, rows.rows
        head = _first_rows(rows.rows)
        if not head:
            raise ValueError(f"{path} is empty")
        plain = [cells for _, cells in head if not _is_remark(cells)] or [head[-1][1]]
        self._usual_length = max(statistics.multimode(map(len, plain)))
        self._starts_with_numbers = holds_numbers(
            [c for c in present_cells(plain, 0) if c[0] != "#"]
        )
        comments = [row for row in head if self._is_comment(row[1])]
        head = [row for row in head if not self._is_comment(row[1])]
        cells = [cells for _, cells in head]
        is_open = cells and not rows.declared
        start, has_header = find_start(cells, expected, is_data) if is_open else (0, True)
        self._header = cells[start] if cells and has_header else None
        self.head = head[start + has_header :]
        if not self.head:
            raise ValueError(f"{path} has a header and no rows of data")
        width = max(used_width(cells) for _, cells in self.head)
        above = [cells for number, cells in comments if number < self.head[0][0]]
        header = self._header or commented_header(above, width, expected)
        super().__init__(str(path), self._named(header) if header else [""] * width, bool(header))
        self.categorical = {i for i, kind in enumerate((rows.declared or {}).values()) if kind}
        self.unit_rows = list[int]()
        while self._header and holds_units([cells for _, cells in self.head]):
            self.unit_rows.append(self.head.pop(0)[0])
            self.notes.append(f"{path.name}: row {self.unit_rows[-1]} is passed over as units")
        if start:
            self.notes.append(f"{path.name}: the table starts in row {head[start][0]}")
        self._sample = [
            cells for _, cells in self.head[: len(self.head) - self._closing(self.head)]
        ]

    def _is_comment(self, cells: list[str]) -> bool:
        """A row such as `#ff0000,3,red` or `#N/A,3,red` is data, and `#1.5,3,red` is not."""
        if not cells[0].startswith("#"):
            return False
        if _is_remark(cells) or len(cells) != self._usual_length or count_filled(cells) == 1:
            return True
        is_error = cells[0] in MISSING or cells[0].endswith(("!", "?"))  # as in a spreadsheet
        return self._starts_with_numbers and not is_error

    def _named(self, header: list[str]) -> list[str]:
        """The header, with a cell for the rows' names where R has left that out."""
        names, first = header[: used_width(header)], [cells[0] for _, cells in self.head]
        is_short = statistics.mode(used_width(cells) for _, cells in self.head) == len(names) + 1
        are_names = not holds_numbers(first) or all(map(str.isdecimal, first))
        return [""] * (is_short and are_names and len(set(first)) == len(first)) + names

    def first_cells(self, column: int) -> list[str]:
        """As a table's, but before the sheet is read."""
        return present_cells(self._sample, column)

    def widths(self) -> tuple[int, int]:
        """The number of columns with any empty ones at the end, and without."""
        return max(self._usual_length, len(self.names)), len(self.names)

    def widen(self, width: int) -> None:
        """Count the empty columns at the end of a table with no header, up to `width`."""
        self._name([""] * max(width, len(self.names)))

    def rows(self) -> Iterator[Row]:
        """Every row of data, but for closing ones of totals or remarks."""
        waiting = deque[Row]()
        # Files that were joined repeat their header, but a row may equal one of numbers.
        header = None if holds_numbers(self._header or ()) else self._header
        for row in itertools.chain(self.head, self._rest):
            if row[1] != header and not self._is_comment(row[1]):
                waiting.append(row)
                if len(waiting) > _MAX_CLOSING_ROWS:
                    yield waiting.popleft()
        for _ in range(self._closing(list(waiting))):
            word = next(filter(None, map(str.strip, waiting.pop()[1])))
            warnings.warn(f"{self.path}: the closing row {word[:40]!r} is left out", stacklevel=2)
        yield from waiting

    def _closing(self, rows: list[Row]) -> int:
        """How many last rows are called Total or hold one remark. A class has more rows."""
        count = 0
        for row, last in reversed(rows[-_MAX_CLOSING_ROWS:]):
            column, word = next((i, cell.strip()) for i, cell in enumerate(last) if cell.strip())
            others = present_cells([cells for number, cells in self.head if number != row], column)
            is_alone = column == 0 and count_filled(last) == 1 and len(self.names) > 2
            is_remark = is_alone and (" " in word or word == "```")
            is_closing = is_remark or _TOTALS.fullmatch(spelling(word))
            if row == self.head[0][0] or word in others or not is_closing:
                break
            count += 1
        return count

    def read(self, may_be_cut: bool = False) -> None:
        """Fill `columns` with every row of data. A log `may_be_cut` in its first or last line."""
        rows, numbers = self._whole_rows() if may_be_cut else self.rows(), array.array("q")
        blocks: list[list[str]] = [[] for _ in self.names]
        while some := list(itertools.islice(rows, max(16, _BLOCK_CELLS // len(blocks)))):
            for number, cells in some:
                numbers.append(number)
                if len(cells) != len(blocks):
                    self._fit(number, cells)
            by_column = zip(*(cells for _, cells in some), strict=False)
            for block, column in zip(blocks, by_column, strict=False):
                block.append(packed(column))

        self.row_numbers = np.frombuffer(numbers, np.int64)

        def place(column: int, row: int) -> str:
            name = column + 1 if column in self.unnamed else repr(self.names[column])
            return f"row {numbers[row]}, column {name}"

        self.columns = [
            Column(name, block, self.numerals, functools.partial(place, index))
            for index, (name, block) in enumerate(zip(self.names, blocks, strict=True))
        ]

    def _whole_rows(self) -> Iterator[Row]:
        first, length = self.head[0][0], min(len(self.names), self._usual_length)
        for (number, cells), following in itertools.pairwise(
            itertools.chain(self.rows(), [(0, [])])
        ):
            is_end = number == first or not following[0]
            if is_end and len(self.head) > 1 and len(cells) < length:
                warnings.warn(f"{self.path}: row {number} is cut short, and left out", stacklevel=2)
            else:
                yield number, cells

    def _fit(self, number: int, cells: list[str]) -> None:
        """Fill up a short row, unless the cell that it lacks may be any."""
        width, separator = len(self.names), self.numerals.separator
        least = {"": 0, " ": width}.get(separator, min(width, self._usual_length))
        if len(cells) < least or used_width(cells) > width:
            is_short = len(cells) < least
            count = len(cells) if is_short else used_width(cells)
            advice = "Write NA for a missing cell" if is_short else "Quote a cell with separators"
            raise ValueError(
                f"{self.path}, row {number}: there are {count} cells, and the table has "
                f"{width} columns. {advice}"
            )
        cells += [""] * (width - len(cells))

    def settle_decimal(self, columns: Iterable[int]) -> None:
        """Tell the decimal mark from those of these columns that hold numbers."""
        first = {index: set(self.first_cells(index)) for index in columns}
        numeric = (index for index, cells in first.items() if not cells or holds_numbers(cells))
        self.numerals.observe(self.columns[index].blocks() for index in numeric)

    def leave_out_sums(self, columns: Iterable[int]) -> None:
        """Leave out the row at either end if most of its numbers sum or average the others."""
        chosen = [self.columns[index] for index in columns]
        for end in (-1, 0):
            if any(map(functools.partial(_may_be_sum, end), chosen)) and _is_sum(end, chosen):
                where = chosen[0].place(end).partition(",")[0]
                message = f"{self.path}: {where} is the sum of the others, and is left out"
                warnings.warn(message, stacklevel=2)
                for column in self.columns:
                    column.rows = slice(column.rows.start + (end == 0), end or column.rows.stop)


def _may_be_sum(end: int, column: Column) -> bool:
    """Whether a cell is the largest of its block. That spares most tables a pass."""
    sizes = np.abs(column.numerals.values(column.content[end].split("\0")))
    return bool(np.isfinite(sizes[end]) and sizes[end] >= np.nanmax(sizes))


def _is_sum(end: int, columns: list[Column]) -> bool:
    sums = means = compared = 0
    for column in columns:
        values = column.values()
        value, others = values[end], np.delete(values, end)
        others = others[np.isfinite(others)]
        if np.isfinite(value) and np.count_nonzero(others) >= _MIN_SUMMED:
            compared += 1
            sums += bool(value and np.isclose(value, others.sum(), 1e-3, 0))
            means += bool(value and np.isclose(value, others.mean(), 1e-2, 0))
    return sums > 0 and 2 * (sums + means) >= compared


@contextlib.contextmanager
def open_sheet(
    path: Path,
    dialect: Dialect,
    expected: Collection[str] = (),
    is_data: Callable[[list[str]], bool] | None = None,
    trained_decimal: str | None = None,
) -> Iterator[Sheet]:
    """The table in a text file or a workbook."""
    with open_rows(path, dialect) as rows:
        decimal = dialect.decimal or (None if rows.separator else ".")
        numerals = Numerals(str(path), decimal, rows.separator, trained_decimal)
        yield Sheet(path, rows, numerals, expected, is_data)


def _first_rows(rows: Iterator[Row]) -> list[Row]:
    """The rows that show the layout, stripped. Comments among them do not count."""
    head, count = list[Row](), 0
    for number, cells in rows:
        head.append((number, [cell.strip() for cell in cells]))
        count += not _is_remark(head[-1][1])
        if count >= _MIN_HEAD_ROWS + min(_HEAD_ROWS, _HEAD_CELLS // len(cells)):
            break
    return head


def _is_remark(cells: list[str]) -> bool:
    """Whether a row is a comment in any table."""
    is_alone = cells[0][:1] == "#" and (len(cells) == 1 or cells[0] == "#")
    return is_alone or cells[0].startswith(("# ", "##"))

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
from pathlib import Path

import numpy as np

from ..paths import spelling
from .cells import (
    MISSING,
    Column,
    Numerals,
    holds_numbers,
    is_amount,
    is_number,
    is_numeral,
    packed,
)
from .rows import Dialect, Row, Rows, open_rows

TARGET_NAMES = ("label", "labels", "class", "target", "y", "category", "tags")
"""A column with one of these names holds the targets, unless the user names another."""

_MAX_TITLE_ROWS = 50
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
            self._by_spelling.setdefault(_heading(name), []).append(index)

    def matches(self, name: str) -> list[int]:
        """The columns called `name`, in any letter case unless one has it exactly."""
        alike = self._by_spelling.get(_heading(name), [])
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
        self._starts_with_numbers = holds_numbers([c for c in _present(plain, 0) if c[0] != "#"])
        comments = [row for row in head if self._is_comment(row[1])]
        head = [row for row in head if not self._is_comment(row[1])]
        cells = [cells for _, cells in head]
        is_open = cells and not rows.declared
        start, has_header = _find_start(cells, expected, is_data) if is_open else (0, True)
        self._header = cells[start] if cells and has_header else None
        self.head = head[start + has_header :]
        if not self.head:
            raise ValueError(f"{path} has a header and no rows of data")
        width = max(_width(cells) for _, cells in self.head)
        above = [cells for number, cells in comments if number < self.head[0][0]]
        header = self._header or _commented_header(above, width, expected)
        super().__init__(str(path), self._named(header) if header else [""] * width, bool(header))
        self.categorical = {i for i, kind in enumerate((rows.declared or {}).values()) if kind}
        self.unit_rows = list[int]()
        while self._header and _holds_units([cells for _, cells in self.head]):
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
        if _is_remark(cells) or len(cells) != self._usual_length or _filled(cells) == 1:
            return True
        is_error = cells[0] in MISSING or cells[0].endswith(("!", "?"))  # as in a spreadsheet
        return self._starts_with_numbers and not is_error

    def _named(self, header: list[str]) -> list[str]:
        """The header, with a cell for the rows' names where R has left that out."""
        names, first = header[: _width(header)], [cells[0] for _, cells in self.head]
        is_short = statistics.mode(_width(cells) for _, cells in self.head) == len(names) + 1
        are_names = not holds_numbers(first) or all(map(str.isdecimal, first))
        return [""] * (is_short and are_names and len(set(first)) == len(first)) + names

    def first_cells(self, column: int) -> list[str]:
        """A column's cells in the first rows, without the missing ones."""
        return _present(self._sample, column)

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
            others = _present([cells for number, cells in self.head if number != row], column)
            is_alone = column == 0 and _filled(last) == 1 and len(self.names) > 2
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
        if len(cells) < least or _width(cells) > width:
            is_short = len(cells) < least
            advice = "Write NA for a missing cell" if is_short else "Quote a cell with separators"
            raise ValueError(
                f"{self.path}, row {number}: there are {len(cells) if is_short else _width(cells)} "
                f"cells, and the table has {width} columns. {advice}"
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


def _commented_header(
    comments: list[list[str]], width: int, expected: Collection[str]
) -> list[str] | None:
    """The comment that has a name for each column, as NumPy writes one."""
    wanted, found = set(map(_heading, expected)), []
    for cells in comments:
        names = [cells[0].lstrip("# "), *cells[1 : _width(cells)]]
        words = re.findall(r"[^,;\s]+", " ".join(names))
        found += [each for each in (words, names) if len(each) == width]
    named = [names for names in found if not wanted.isdisjoint(map(_heading, names))]
    by_number = any(re.fullmatch(r"(column )?\d+", name) for name in expected)
    headers = [each for each in named or found * (not by_number) if not holds_numbers(each)]
    return headers[-1] if headers else None


def _find_start(
    rows: list[list[str]], expected: Collection[str], is_data: Callable[[list[str]], bool] | None
) -> tuple[int, bool]:
    """The table's first row, and whether that is a header.

    The header is the fullest row above the data, of those with an expected name if there are any.
    """
    expected = set(map(_heading, expected))
    had_none = sum(name.startswith("column ") for name in expected) > 1
    body = rows[len(rows) // 2 :][-_MAX_TITLE_ROWS:]
    usual_width = statistics.median_high(map(_filled, body))
    numeric = [i for i in range(max(map(len, body))) if holds_numbers(_present(body, i))]
    # A target given by its number is not a name, though a year is.
    numerals = {name for name in expected if is_number(name)}
    are_names = len("".join(numerals)) > 3 or {"0", "1"} <= numerals
    # A class may be called "target" too.
    names = expected - numerals - {spelling(c) for cells in body[1:] for c in (cells[0], cells[-1])}

    def has_expected(cells: list[str]) -> bool:
        return not names.isdisjoint(map(_heading, cells))

    def recurs(cells: list[str], i: int) -> bool:
        return any(other[i : i + 1] == cells[i : i + 1] for other in rows if other != cells)

    def names_columns(cells: list[str]) -> bool:
        if is_data is not None or has_expected(cells):
            return True
        texts = [i for i, cell in enumerate(cells) if cell and i not in numeric]
        if 2 * sum(recurs(cells, i) for i in texts) > len(texts):
            return False
        if not numeric:
            return not had_none
        words = (i for i in numeric if i < len(cells) and not is_amount(cells[i]))
        return (
            any(cells[i] not in MISSING and not recurs(cells, i) for i in words)
            or (are_names and len(numerals.difference(cells)) <= (len(numerals) > 2))
            or (cells is rows[0] and not had_none and _is_axis(cells, rows[1:]))
        )

    def holds_data(cells: list[str]) -> bool:
        all_numbers = _filled(cells) > 1 and all(is_number(cell) for cell in cells if cell)
        return not names_columns(cells) and (_filled(cells) >= usual_width or all_numbers)

    top = rows[:_MAX_TITLE_ROWS]
    above = list(itertools.takewhile(lambda cells: not (is_data or holds_data)(cells), top))
    if wide := [
        cells for cells in above if 2 * _filled(cells) > usual_width and names_columns(cells)
    ]:
        return above.index(max(wide, key=lambda cells: (has_expected(cells), _filled(cells)))), True

    def is_title(cells: list[str]) -> bool:
        return _filled(cells) == 1 < usual_width and not recurs(cells, _width(cells) - 1)

    titles = itertools.takewhile(is_title, above)
    return len(list(titles)), False


def _is_axis(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row numbers the columns, or counts wavelengths beside a word that is no class."""
    counted = cells[cells[0] == "" : _width(cells)]
    if len(counted) > 2 and counted == [*map(str, range(len(counted)))]:  # as pandas does
        return True
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    if len({a < b for a, b in itertools.pairwise(numbers)}) != 1 or len(set(numbers)) < 3:
        return False
    texts = ((cell, _present(below, i)) for i, cell in enumerate(cells) if not is_numeral(cell))
    return any(
        cell not in MISSING and cell not in column and len(column) >= 5 * len(set(column)) > 0
        for cell, column in texts
    )


def _holds_units(rows: list[list[str]]) -> bool:
    """Whether the first row has words above numbers, no number, and nothing that recurs below."""
    first, *below = rows
    if any(is_amount(cell) and cell.partition("/")[0] != "1" for cell in first):
        return False
    filled = [
        (cell, _present(below, i)) for i, cell in enumerate(first) if cell not in {"1", *MISSING}
    ]
    above_numbers = any(column and all(map(is_number, column)) for _, column in filled)
    return above_numbers and not any(cell in column for cell, column in filled)


def _heading(name: str) -> str:
    """A column's name without letter case, or the # that NumPy writes in front of a header."""
    return spelling(name).lstrip("# ")


def _present(rows: Sequence[list[str]], column: int) -> list[str]:
    return [cells[column] for cells in rows if column < len(cells) and cells[column] not in MISSING]


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)

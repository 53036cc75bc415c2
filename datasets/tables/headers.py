"""Among a file's first rows: its titles, its header and its row of units."""

import itertools
import re
import statistics
from collections.abc import Callable, Collection, Sequence

from ..paths import spelling
from .cells import MISSING, holds_numbers, is_amount, is_number, is_numeral

_MAX_TITLE_ROWS = 50
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)


def commented_header(
    comments: list[list[str]], width: int, expected: Collection[str]
) -> list[str] | None:
    """The comment that has a name for each column, as NumPy writes one."""
    wanted, found = set(map(heading, expected)), []
    for cells in comments:
        names = [cells[0].lstrip("# "), *cells[1 : used_width(cells)]]
        words = re.findall(r"[^,;\s]+", " ".join(names))
        found += [each for each in (words, names) if len(each) == width]
    named = [names for names in found if not wanted.isdisjoint(map(heading, names))]
    by_number = any(re.fullmatch(r"(column )?\d+", name) for name in expected)
    headers = [each for each in named or found * (not by_number) if not holds_numbers(each)]
    return headers[-1] if headers else None


def find_start(
    rows: list[list[str]], expected: Collection[str], is_data: Callable[[list[str]], bool] | None
) -> tuple[int, bool]:
    """The table's first row, and whether that is a header.

    The header is the fullest row above the data, of those with an expected name if there are any.
    """
    expected = set(map(heading, expected))
    body = rows[len(rows) // 2 :][-_MAX_TITLE_ROWS:]
    usual_width = statistics.median_high(map(count_filled, body))
    had_none = sum(name.startswith("column ") for name in expected) > (usual_width > 1)
    numeric = [i for i in range(max(map(len, body))) if holds_numbers(present_cells(body, i))]
    # A target given by its number is not a name, though a year is.
    numerals = {name for name in expected if is_number(name)}
    are_names = len("".join(numerals)) > 3 or {"0", "1"} <= numerals
    # A class may be called "target" too.
    names = expected - numerals - {spelling(c) for cells in body[1:] for c in (cells[0], cells[-1])}

    def has_expected(cells: list[str]) -> bool:
        return not names.isdisjoint(map(heading, cells))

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
        words = (i for i in numeric if i < len(cells) and not _is_value(cells[i]))
        return (
            any(cells[i] not in MISSING and not recurs(cells, i) for i in words)
            or (are_names and len(numerals.difference(cells)) <= (len(numerals) > 2))
            or (cells is rows[0] and not had_none and _is_axis(cells, rows[1:]))
        )

    def holds_data(cells: list[str]) -> bool:
        all_numbers = count_filled(cells) > 1 and all(is_number(cell) for cell in cells if cell)
        return not names_columns(cells) and (count_filled(cells) >= usual_width or all_numbers)

    top = rows[:_MAX_TITLE_ROWS]
    above = list(itertools.takewhile(lambda cells: not (is_data or holds_data)(cells), top))
    if wide := [
        cells for cells in above if 2 * count_filled(cells) > usual_width and names_columns(cells)
    ]:
        return above.index(
            max(wide, key=lambda cells: (has_expected(cells), count_filled(cells)))
        ), True

    def is_title(cells: list[str]) -> bool:
        return count_filled(cells) == 1 < usual_width and not recurs(cells, used_width(cells) - 1)

    titles = itertools.takewhile(is_title, above)
    return len(list(titles)), False


def _is_value(cell: str) -> bool:
    return is_amount(cell) or bool(_INFINITY.fullmatch(cell))


def _is_axis(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row numbers the columns, or counts wavelengths beside a word that is no class."""
    counted = cells[cells[0] == "" : used_width(cells)]
    if counted and counted == [*map(str, range(len(counted)))]:  # as pandas does
        return len(counted) > 2 or _is_unlike_zero_one(cells, below)
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    if len({a < b for a, b in itertools.pairwise(numbers)}) != 1 or len(set(numbers)) < 3:
        return False
    texts = (
        (cell, present_cells(below, i)) for i, cell in enumerate(cells) if not is_numeral(cell)
    )
    return any(
        cell not in MISSING and cell not in column and len(column) >= 5 * len(set(column)) > 0
        for cell, column in texts
    )


def _is_unlike_zero_one(cells: list[str], below: list[list[str]]) -> bool:
    """Whether `0` or `0,1` is unlike the rows below: it tops an index, or a column of no integers.

    A curve may well start at (0, 1), and rises from there in its first column.
    """
    columns = [present_cells(below, i) for i in range(used_width(cells))]
    first = columns[0]
    if not cells[0]:
        return first[:2] == ["0", "1"]
    pairs = zip("01", columns, strict=False)
    if texts := [(cell, each) for cell, each in pairs if not holds_numbers(each)]:
        return any(each and cell not in each for cell, each in texts)
    steps = [0, *(float(cell) for cell in first if re.fullmatch(r"\d+(\.\d+)?", cell))]
    is_curve = len(steps) > len(first) and all(a < b for a, b in itertools.pairwise(steps))
    return not is_curve and any(
        not any(cell.lstrip("-").isdecimal() for cell in each) for each in columns
    )


def holds_units(rows: list[list[str]]) -> bool:
    """Whether the first row has words above numbers, no number, and nothing that recurs below."""
    first, *below = rows
    if any(_is_value(cell) and cell.partition("/")[0] != "1" for cell in first):
        return False
    filled = [
        (cell, present_cells(below, i))
        for i, cell in enumerate(first)
        if cell not in {"1", *MISSING}
    ]
    above_numbers = any(column and all(map(is_number, column)) for _, column in filled)
    return above_numbers and not any(cell in column for cell, column in filled)


def heading(name: str) -> str:
    """A column's name without letter case, or the # that NumPy writes in front of a header."""
    return spelling(name).lstrip("# ")


def present_cells(rows: Sequence[list[str]], column: int) -> list[str]:
    """A column's cells, without the missing ones."""
    return [cells[column] for cells in rows if column < len(cells) and cells[column] not in MISSING]


def count_filled(cells: list[str]) -> int:
    """The number of cells that are not empty."""
    return len(cells) - cells.count("")


def used_width(cells: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)

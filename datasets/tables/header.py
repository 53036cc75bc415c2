"""Where a table starts below its title, and whether its first row is a header."""

import itertools
import re
import statistics
from collections.abc import Callable, Collection

from ..names import spelling
from .numerals import MISSING, holds_numbers, is_amount, is_number, is_numeral
from .rows import present_cells

_MAX_TITLE_ROWS = 50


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

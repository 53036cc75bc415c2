"""Which columns of a sheet are the targets, which are features, and which are neither."""

import itertools
import warnings
from collections.abc import Collection, Sequence

from ..splits import words
from .sheet import TARGET_NAMES, Sheet, holds_numbers

# A column whose name has one of the first words is no measurement. One with the others may be, as
# a body mass index or a reaction time is, so its values decide.
_LABELLING = {"id", "uuid", "date", "datetime", "timestamp", "unnamed"}
_COUNTING = {
    "index", "idx", "no", "nr", "num", "number", "row", "key", "sample", "patient", "subject",
    "t", "time", "step", "frame", "second", "seconds", "ms",
}  # fmt: skip
# Fewer values than this may rise throughout by chance.
_MIN_RISING = 10


def choose_targets(sheet: Sheet, named: Sequence[str], among: Sequence[int]) -> list[int]:
    """The columns that the user named, or else the one of `among` that is plainly the target."""
    if named:
        return list(dict.fromkeys(map(sheet.find, named)))
    if sheet.has_header:
        found = [i for name in TARGET_NAMES for i in sheet.matches(name) if i in among]
        # Beside an x, a y is an axis.
        found = [i for i in found if not (sheet.matches("x") and i in sheet.matches("y"))]
    else:
        found = [i for i in among if not holds_numbers(sheet.first_cells(i))]
    if len(found) != 1:
        raise ValueError(
            f"say which column of {sheet.path} to predict, with --target: {sheet.contents()}"
        )
    return found


def choose_features(sheet: Sheet, taken: Collection[int], is_recording: bool) -> list[int]:
    """The columns of measurements. A warning names the others, and any that look like ids."""
    features, left_out, doubtful = [], [], []
    for column, name in enumerate(sheet.names):
        cells = sheet.first_cells(column)
        if column in taken or (not cells and column in sheet.unnamed and sheet.has_header):
            continue
        if reason := _objection(sheet, column, cells, is_recording):
            left_out.append(f"{name!r} ({reason})")
            continue
        features.append(column)
        if _counts_rows(cells):
            doubtful.append(repr(name))
    if not features:
        raise ValueError(
            f"{sheet.path} has no column of numbers to learn from: {sheet.contents()}. For a table "
            "of pictures' labels, give its folder to --dataset folder"
        )
    if left_out:
        message = f"{sheet.path.name}: left out as no features: {', '.join(left_out)}"
        warnings.warn(message, stacklevel=2)
    if doubtful:
        warnings.warn(
            f"{sheet.path.name}: {', '.join(doubtful[:10])} may hold ids or times, and is taken "
            "for a feature: --ignore leaves a column out",
            stacklevel=2,
        )
    return features


def _objection(sheet: Sheet, column: int, cells: list[str], is_recording: bool) -> str | None:
    if not cells:
        return "empty in the first rows"
    if not holds_numbers(cells):
        return f"text or dates, such as {cells[0][:30]!r}"
    name = set(words(sheet.names[column]))
    is_first = column == 0 and not is_recording
    if name & _LABELLING:
        return "ids or dates, by its name"
    if sheet.has_header and column in sheet.unnamed and _counts_rows(cells, least=2):
        return "row numbers"
    if name & _COUNTING and _counts_rows(cells):
        return "ids or times"
    if is_first and len(cells) >= _MIN_RISING and _counts_by_one(cells):
        return "row numbers"
    return None


def _counts_by_one(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    return len(numbers) == len(cells) and all(b == a + 1 for a, b in itertools.pairwise(numbers))


def _counts_rows(cells: list[str], least: int = _MIN_RISING) -> bool:
    """Whether the values rise from row to row, or are whole and never repeat, as ids are."""
    if len(cells) < least or len(set(cells)) < len(cells):
        return False
    if all(map(str.isdecimal, cells)):
        dense = max(map(int, cells)) < 10 * len(cells)
        if dense or least < _MIN_RISING or min(map(len, cells)) == max(map(len, cells)) > 5:
            return True
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    return all(a < b for a, b in itertools.pairwise(values))

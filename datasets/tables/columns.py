"""Which columns of a sheet are the targets, which are features, and which are neither."""

import warnings
from collections.abc import Collection, Sequence

from ..paths import IMAGE_SUFFIXES
from .bookkeeping import may_be_bookkeeping, why_bookkeeping
from .numerals import holds_numbers
from .sheet import TARGET_NAMES, Sheet

# With fewer rows for each value, a feature may match the target by chance.
_MIN_ROWS_A_VALUE = 10


def choose_targets(sheet: Sheet, named: Sequence[str], among: Sequence[int]) -> list[int]:
    """The columns that the user named, or else the one of `among` that is plainly the target."""
    if named:
        return sheet.find_all(named)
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
        if reason := _why_no_feature(sheet, column, cells, is_recording):
            left_out.append(f"{name!r} ({reason})")
            continue
        features.append(column)
        if may_be_bookkeeping(name, cells):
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
            f"{sheet.path.name}: {', '.join(doubtful[:10])} may hold ids, dates or times, and is "
            "taken for a feature: --ignore leaves a column out",
            stacklevel=2,
        )
    return features


def warn_of_leaks(sheet: Sheet, features: Sequence[int], target: int) -> None:
    """Name a feature that only spells the target another way, as a class's number does."""
    labels = sheet.first_cells(target)
    kinds = len(set(labels))
    if not 1 < kinds <= len(labels) // _MIN_ROWS_A_VALUE:
        return
    for column in features:
        cells = sheet.first_cells(column)
        if kinds == len(set(cells)) == len(set(zip(cells, labels, strict=False))):
            warnings.warn(
                f"{sheet.path.name}: {sheet.names[column]!r} has one value for each of "
                f"{sheet.names[target]!r}, so it may give the answer away: --ignore leaves it out",
                stacklevel=2,
            )
            return


def _why_no_feature(sheet: Sheet, column: int, cells: list[str], is_recording: bool) -> str | None:
    if not cells:
        return "empty in the first rows"
    if cells[0].lower().endswith(IMAGE_SUFFIXES):
        return "names of pictures, which --dataset folder reads"
    if not holds_numbers(cells):
        return f"text or dates, such as {cells[0][:30]!r}"
    name = "" if sheet.has_header and column in sheet.unnamed else sheet.names[column]
    return why_bookkeeping(name, cells, is_first=column == 0 and not is_recording)

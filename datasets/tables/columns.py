"""Which columns of a sheet are the targets, which are features, and which are neither."""

import itertools
import re
import warnings
from collections.abc import Collection, Sequence

from ..paths import IMAGE_SUFFIXES, words
from .rows import holds_numbers
from .sheet import TARGET_NAMES, Sheet

# A column with one of these words in its name is no measurement.
_ID_WORDS = {"id", "uuid", "date", "datum", "datetime", "timestamp", "unnamed"}
# One with these may be, as a body mass index or a reaction time is, so its values decide.
_OWNER_WORDS = {"user", "subject", "patient", "participant", "customer", "passenger", "session"}
_COUNTER_WORDS = {"index", "idx", "no", "nr", "num", "number", "row", "key", "sample", "code"}
_TIME_WORDS = {"t", "time", "zeit", "step", "frame", "sec", "second", "seconds", "ms", "millis"}
_DATE_WORDS = {"year", "month", "day"}

_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?")
# Seconds since 1970, or their thousandths and so on.
_UNIX_TIME = re.compile(r"1\d{9}(\d{3})*([.,]\d+)?")
# Fewer values than this may rise throughout by chance.
_MIN_RISING = 10

# With fewer rows for each value, a feature may match the target by chance.
_MIN_ROWS_A_VALUE = 10


def why_bookkeeping(name: str, cells: list[str], is_first: bool) -> str | None:
    """Why a column with these first cells is plainly no feature, if it is not."""
    parts, is_whole = set(words(name)), all(map(str.isdecimal, cells))
    joined = {f"{word}id" for word in _OWNER_WORDS | _COUNTER_WORDS}
    if parts & (_ID_WORDS | joined):
        return "ids or dates, by its name"
    if is_whole and parts & _OWNER_WORDS and parts <= _OWNER_WORDS | _COUNTER_WORDS:
        return "ids, by its name"
    if all(map(_DATE.fullmatch, cells)):
        return f"dates, such as {cells[0]}"
    if parts & (_OWNER_WORDS | _COUNTER_WORDS | _TIME_WORDS) and (
        _are_ids(cells) or _keeps_time(cells)
    ):
        return "ids or times"
    if not parts and is_whole and len(set(cells)) == len(cells):
        return "row numbers"
    is_counter = not parts or parts <= _COUNTER_WORDS or (is_first and len(cells) >= _MIN_RISING)
    if is_counter and ((is_whole and set(_steps(cells)) == {1}) or (not parts and _rises(cells))):
        return "row numbers"
    return None


def may_be_bookkeeping(name: str, cells: list[str]) -> bool:
    """Whether a feature may yet hold ids, dates or times."""
    last = "".join(words(name)[-1:])
    is_named_so = last in _COUNTER_WORDS | _DATE_WORDS and all(map(str.isdecimal, cells))
    return is_named_so or _are_ids(cells) or _rises(cells) or all(map(_UNIX_TIME.fullmatch, cells))


def _are_ids(cells: list[str]) -> bool:
    """Whether whole numbers never repeat, although they lie close or are long."""
    if len(cells) < _MIN_RISING or len(set(cells)) < len(cells):
        return False
    if not all(map(str.isdecimal, cells)):
        return False
    least, greatest = min(map(int, cells)), max(map(int, cells))
    is_dense = greatest < 10 * len(cells) or greatest - least < 2 * len(cells)
    return is_dense or min(map(len, cells)) > 5


def _rises(cells: list[str]) -> bool:
    steps = _steps(cells)
    return len(steps) + 1 >= _MIN_RISING and min(steps) > 0


def _keeps_time(cells: list[str]) -> bool:
    """Whether the values move one way, but for pauses and for starting again now and then."""
    moves = [step > 0 for step in _steps(cells) if step]
    return len(moves) + 1 >= _MIN_RISING and not 0.1 < sum(moves) / len(moves) < 0.9


def _steps(cells: list[str]) -> list[float]:
    try:
        return [b - a for a, b in itertools.pairwise(float(c.replace(",", ".")) for c in cells)]
    except ValueError:
        return []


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

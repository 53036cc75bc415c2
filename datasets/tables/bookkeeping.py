"""Columns of numbers that measure nothing: ids, row numbers, dates and times."""

import itertools
import re

from ..names import words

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

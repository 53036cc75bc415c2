"""One table as a sensor's log: its channels, its clock, and its unbroken stretches."""

import contextlib
import math
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..paths import words
from ..tables.cells import MISSING, Column, are_dates, holds_numbers, is_numeral
from ..tables.columns import Choices, choose_roles, names_id, names_subject
from ..tables.schema import Schema, find_inputs
from ..tables.sheet import Sheet, Table
from ..tables.signals import filled

LABEL_NAMES = ("label", "labels", "class", "target", "category")
"""A column with one of these names holds labels, and is a channel only by --include."""
USUAL_WINDOW = 128
"""The rows in a window over long recordings, unless the user says otherwise."""
MAX_RATE_RATIO = 1.5
"""Sensors of one nominal rate differ by less than this factor."""

# A clock's name has one of the first words, or starts with one of the others, which are also units.
_CLOCK_WORDS = {
    *("time", "timestamp", "timestamps", "datetime", "date", "epoch", "elapsed", "clock", "uptime"),
    *("unixtime", "utc", "zeit", "zeitstempel", "tiempo", "tempo", "temps"),
}
_CLOCK_UNITS = {
    *("t", "ts", "seconds", "secs", "sec", "millis", "milliseconds", "ms", "micros"),
    *("microseconds", "ticks"),
}
_DAY = 86_400
_TIME_OF_DAY = re.compile(r"(?:(\d+):)?(\d\d?):(\d\d(?:[.,]\d+)?)")
# The part of its changes in which a clock goes one way; a logger may write some rows late.
_MIN_STEADINESS = 0.9
# Fewer rows than this may rise by chance, and show no usual pace.
_MIN_ROWS = 16
# A pause lasts longer than a window does, and than this many usual steps.
_PAUSE_STEPS = 10
# Sorting moves a late row across few others. Two sessions on one clock it would interleave.
_MAX_MOVES_PER_JUMP = 10
_MIN_TAKES = 3
# In a first column with no name, whole numbers that last this many rows are subjects.
_MIN_SUBJECT_ROWS = 50

Time: TypeAlias = float | str | None
"""What a recording's clock says: a number, a date as it is written, or nothing."""


class Stretch(NamedTuple):
    """Rows that one source logged without a break, in order of time, and their session's number."""

    rows: NDArray[np.intp]
    session: int


@dataclass
class Log:
    """A file's rows.

    Attributes:
        values: (rows, channels), with NaN in the gaps until `stretches` has filled them.
        clock, times: The column that orders the rows, and its values.
        sources: For each column of subjects, sessions or ids, its value in each row.
        takes: The number of each row's recording, where empty lines separate several.
    """

    path: Path
    values: NDArray[np.float32]
    clock: Column | None
    times: NDArray[np.float64] | None
    sources: dict[str, NDArray[np.str_]]
    takes: NDArray[np.intp] | None = None

    def stretches(self, window: int, splits: NDArray[np.str_] | None = None) -> list[Stretch]:
        """The rows that a window may span. Gaps that are shorter than one are filled."""
        codes = np.zeros(len(self.values), np.intp)
        apart: list[Any] = [*self.sources.values(), splits, self.takes]
        for names in (each for each in apart if each is not None):
            own = np.unique(names, return_inverse=True)[1]
            codes = np.unique(codes * (own.max() + 1) + own, return_inverse=True)[1]
        order = np.argsort(codes, kind="stable")
        # With no clock, the rows' numbers show where a subject was away.
        times = np.arange(len(codes), dtype=float) if self.times is None else self.times
        found = []
        for source in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            for session, rows in enumerate(_sessions(source, filled(times[source]))):
                session += 0 if self.takes is None else int(self.takes[rows[0]])
                pauses = _pauses(filled(times[rows]), window)
                parts = (
                    part for each in np.split(rows, pauses) for part in self._fill(each, window)
                )
                found += [Stretch(part, session) for part in parts]
        if not found:
            channel = int(np.isnan(self.values).sum(axis=0).argmax()) + 1
            raise ValueError(f"{self.path} has no readings of channel {channel} beside the others")
        return found

    def interval(self, rows: NDArray[np.intp]) -> float | None:
        """The mean time from one of these rows to the next, if a clock tells."""
        if self.times is None or len(rows) < _MIN_ROWS:
            return None
        interval = float(self.times[rows[-1]] - self.times[rows[0]]) / (len(rows) - 1)
        # A coarse clock says little of the rate, and one that counts the rows nothing.
        is_fine = len(np.unique(self.times[rows])) >= _MIN_ROWS
        return interval if is_fine and 0 < interval != 1 else None

    def check_interval(self, stretches: Sequence[Stretch], usual: float | None) -> None:
        """Refuse a log that was sampled at another rate than the `usual`, in any unit of time."""
        interval = usual and self.interval(max((each.rows for each in stretches), key=len))
        if self.clock is None or not (usual and interval):
            return
        ratio = interval / usual / 1000 ** round(math.log(interval / usual, 1000))
        if not 1 / MAX_RATE_RATIO <= ratio <= MAX_RATE_RATIO:
            raise ValueError(
                f"{self.path} has a row every {interval:.3g} of {self.clock.name!r}, and the "
                f"recordings in training every {usual:.3g}: resample it to their rate, or if it "
                "has that rate, remove the column"
            )

    def _fill(self, rows: NDArray[np.intp], window: int) -> list[NDArray[np.intp]]:
        """The parts of `rows` between gaps of a whole window, with their other gaps filled."""
        gaps = np.isnan(self.values[rows])
        if not gaps.any():
            return [rows]
        # Rows with no reading at either end are no part of the recording.
        is_blank = np.asarray(gaps.all(axis=1))
        lost = np.minimum.accumulate(is_blank) | np.minimum.accumulate(is_blank[::-1])[::-1]
        for channel, gap in enumerate(gaps.T):
            runs = np.cumsum(~gap)
            lost |= gap & (np.bincount(runs, gap)[runs] >= min(max(window, _MIN_ROWS), len(rows)))
            self.values[rows, channel] = filled(self.values[rows, channel])
        kept = np.flatnonzero(~lost)
        return np.split(rows[kept], np.flatnonzero(np.diff(kept) > 1) + 1) if len(kept) else []

    def time_of(self, rows: Sequence[int]) -> list[Time]:
        """What the clock says in these rows: a number, or a date as it is written."""
        if self.clock is None:
            return [None] * len(rows)
        values = self.clock.values()
        if not np.isinf(values).any():
            return [None if value != value else value for value in values[list(rows)].tolist()]
        cells, codes = self.clock.coded()
        return [cells[codes[row]] for row in rows]


def _sessions(rows: NDArray[np.intp], times: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    """The rows sorted by time, or if the clock starts anew, those of each start."""
    steps = np.diff(times)
    if not (steps < 0).any():
        return [rows]
    forward = steps[steps > 0]
    jumps = steps < -_PAUSE_STEPS * (np.median(forward) if len(forward) else np.inf)
    runs, order = np.cumsum(np.r_[0, jumps]), np.argsort(times, kind="stable")
    if np.count_nonzero(np.diff(runs[order])) <= _MAX_MOVES_PER_JUMP * jumps.sum():
        return [rows[order]]
    order = np.lexsort((times, runs))
    return np.split(rows[order], np.flatnonzero(jumps) + 1)


def _pauses(times: NDArray[np.float64], window: int) -> NDArray[np.intp]:
    """The rows before which the logger stood still."""
    span, steps = max(window, _MIN_ROWS), np.diff(times)
    if len(times) <= span or not steps.max() > _PAUSE_STEPS * steps.min():
        return np.zeros(0, np.intp)
    usual = np.quantile(times[span:] - times[:-span], 0.1)
    return np.flatnonzero(steps > max(usual, _PAUSE_STEPS * np.median(steps[steps > 0]))) + 1


def read_log(
    sheet: Sheet,
    schema: Schema,
    choices: Choices,
    taken: Collection[int | None] = (),
    check: bool = True,
) -> tuple[Log, list[str]]:
    """The log in a sheet that has been read, and notes on its columns.

    An open `schema` is settled by it. The columns that are `taken` are no channels.
    """
    is_new = schema.columns is None
    channels = [] if is_new else find_inputs(sheet, schema, schema.columns or ())
    if not sheet.columns:
        sheet.read(may_be_cut=True)
    taken = {*taken, *(column for name in LABEL_NAMES for column in sheet.matches(name))}
    wanted = sheet.find_all(choices.include) if is_new else channels
    rest = [c for c in range(len(sheet.names)) if c not in taken and c not in wanted]
    sheet.settle_decimal([*wanted, *rest] if is_new else channels)
    if not is_new:  # Whole readings leave the decimal mark to the clock.
        with contextlib.suppress(ValueError):
            sheet.settle_decimal(rest)
    is_alone = len(rest) + len(wanted) == 1
    keys = _Keys.among(sheet, rest, [choices.split_column, *schema.sources], is_alone)
    (clocks, clock, sources), notes = keys, []
    if is_new:
        others = [c for c in (*taken, *clocks, *sources) if c not in wanted]
        roles = choose_roles(sheet, [], others, replace(choices, split_by="random"), True)
        if roles.categorical:
            raise ValueError("a recording's channels are numbers: it takes no categories")
        values, notes = schema.settle(sheet, roles).values, roles.notes
        schema.ranges, schema.decimal = None, sheet.numerals.decimal
        schema.sources = [sheet.names[c] for c in sources if not _is_source(sheet, c)]
        notes += [f"time, which orders the rows: {sheet.names[clock]}"] if clock is not None else []
        notes += [f"left out: {sheet.names[c]} (also a time)" for c in clocks if c != clock]
    else:
        values = schema.read(sheet, channels, check).values
    log = keys.log(sheet, values)
    if clock is None:
        log.takes = _takes(sheet, schema.window)
    elif is_new and not sources:
        ignored = {*clocks, *sheet.find_all(choices.ignore)}
        _refuse_turns(sheet, clocks[clock], [c for c in rest if c not in ignored])
    return log, notes


def table_log(table: Table, schema: Schema) -> Log:
    """The log in a frame, for a model that knows its channels."""
    channels = [table.find(name) for name in schema.columns or ()]
    rest = [column for column in range(len(table.names)) if column not in channels]
    return _Keys.among(table, rest, schema.sources).log(table, schema.read(table, channels).values)


class _Keys(NamedTuple):
    """The columns that tell when a row was logged, the one that orders them, and those of whose."""

    clocks: dict[int, NDArray[np.float64]]
    clock: int | None
    sources: list[int]

    @classmethod
    def among(
        cls, table: Table, columns: list[int], named: Sequence[str | None], is_alone: bool = False
    ) -> "_Keys":
        """Those `named` are sources in any case. A column that `is_alone` is no clock."""
        found = {} if is_alone else {c: _times(table, c) for c in columns}
        clocks = {c: times for c, times in found.items() if times is not None}
        asked = [c for name in named for c in _named(table, name)]
        sources = [c for c in columns if c not in clocks and (c in asked or _is_source(table, c))]
        # The finest clock orders the rows: a time of day, and not the date beside it.
        clock = max(clocks, key=lambda c: len(np.unique(clocks[c])), default=None)
        return cls(clocks, clock, sources)

    def log(self, table: Table, values: NDArray[np.float32]) -> Log:
        """The log with these readings."""
        named = {table.names[c]: table.columns[c].categories() for c in self.sources}
        sources = {name: np.array(names)[codes] for name, (names, codes) in named.items()}
        if self.clock is None:
            return Log(Path(table.source), values, None, None, sources)
        clock, times = table.columns[self.clock], self.clocks[self.clock]
        return Log(Path(table.source), values, clock, times, sources)


def _takes(sheet: Sheet, window: int | None) -> NDArray[np.intp] | None:
    """Number the blocks between empty lines, if they have one length, as Arduino's gestures do."""
    takes = np.cumsum(np.r_[0, np.diff(sheet.row_numbers) > 1])
    sizes = np.bincount(takes).tolist()
    size = statistics.mode(sizes)
    is_even = sizes.count(size) >= max(_MIN_TAKES, 0.8 * len(sizes))
    return takes if is_even and size >= max(_MIN_ROWS, window or 0) else None


def _refuse_turns(sheet: Sheet, times: NDArray[np.float64], columns: Sequence[int]) -> None:
    """Stop where each time has a row for each value of a column, which nothing calls a subject."""
    moments = np.unique(times, return_inverse=True)[1]
    if not _MIN_ROWS <= moments.max() <= len(times) * 2 // 3:
        return
    for column in columns:
        names, codes = sheet.columns[column].coded()
        is_key = len(np.unique(moments * len(names) + codes)) == len(times)
        if is_key and len(names) <= 2 * len(times) / moments.max():
            name = sheet.names[column]
            raise ValueError(
                f"{sheet.path} has a row for each {name!r} at each time, which windows would mix: "
                f"give --split-by {name}, or if it is a channel, --include {name}"
            )


def _named(sheet: Table, name: str | None) -> Iterator[int]:
    if name is not None:
        yield from sheet.matches(name) or sheet.matches(f"column {name}")


def names_clock(name: str) -> bool:
    """Whether a column of this name may hold times."""
    found = words(name)
    return not (_CLOCK_WORDS.isdisjoint(found) and _CLOCK_UNITS.isdisjoint(found[:1]))


def _times(sheet: Table, index: int) -> NDArray[np.float64] | None:
    """A column's values if it is a clock: dates, times of day, or numbers that its name calls so.

    Where the name is in doubt, as T may be a temperature, or there is none, they must run one way.
    Under any other name they must tick: as a channel they would tell when a class was recorded.
    """
    column, name, first = sheet.columns[index], words(sheet.names[index]), sheet.first_cells(index)
    if not first:
        return None
    if not holds_numbers(first[:_MIN_ROWS]):
        if all(map(_TIME_OF_DAY.fullmatch, first[:_MIN_ROWS])):
            cells, codes = column.coded()
            return np.array([_seconds(cell) for cell in cells])[codes]
        days = column.days(only_order=True) if are_dates(first[:_MIN_ROWS]) else None
        return None if days is None else days * _DAY
    is_unlike = sheet.has_header and not names_clock(sheet.names[index])
    if is_unlike and not _tick(first):
        return None
    values = column.values()
    values[np.isinf(values)] = np.nan
    if name in (["time"], ["timestamp"]):
        return values
    known = values[values == values]
    steps = np.diff(known)
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    if is_unlike or not sheet.has_header:
        is_steady = rises >= max(_MIN_ROWS, _MIN_STEADINESS * len(steps))
        return values if is_steady and (not index or known[0] > 1e6) else None
    # A coarse clock stands still for some rows, and so does a slow temperature.
    changes = len(steps) if re.match(r"T\b", column.name) else rises + falls
    is_steady = max(rises, falls) >= max(1, _MIN_STEADINESS * changes)
    # Shuffled times are still evenly spaced, and a reading's values are not.
    ticks = np.diff(np.sort(known))
    return (
        values if is_steady or (len(ticks) and (ticks > np.mean(ticks) / 2).mean() > 0.9) else None
    )


def _tick(cells: list[str]) -> bool:
    """Whether these are whole numbers that rise at about one pace, and do not just count rows."""
    if len(cells) <= _MIN_ROWS or not all(map(str.isdecimal, cells)):
        return False
    steps = np.diff(np.array(cells, np.float64))
    usual = np.median(steps)
    return bool(usual > 1 and np.mean(np.abs(steps - usual) <= usual / 2) >= _MIN_STEADINESS)


def _seconds(cell: str) -> float:
    if not (found := _TIME_OF_DAY.fullmatch(cell)):
        return np.nan
    return 3600 * int(found[1] or 0) + 60 * int(found[2]) + float(found[3].replace(",", "."))


def _is_source(sheet: Table, index: int) -> bool:
    """Whether a column says whose the rows are. Ids that never repeat only number them."""
    name, cells = words(sheet.names[index]), sheet.first_cells(index)
    if not cells or any(
        is_numeral(cell) and not re.fullmatch(r"-?\d+([.,]0*)?", cell) for cell in cells[:_MIN_ROWS]
    ):
        return False
    if not sheet.has_header:
        if index or not cells[0].isdecimal():
            return False
        codes = sheet.columns[index].coded().codes
        return bool(0 < _MIN_SUBJECT_ROWS * np.count_nonzero(np.diff(codes)) <= len(codes))
    if not (names_subject(name) or names_id(name)):
        return False
    counts = sheet.columns[index].coded().counts()
    return statistics.fmean(n for cell, n in counts.items() if cell not in MISSING) >= 2

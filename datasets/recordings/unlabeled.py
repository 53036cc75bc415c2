"""A table without labels as samples for a trained model: its rows, or windows over its signals."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..dataset import Trained, pad_signals
from ..tables.columns import Choices, choose_roles
from ..tables.rows import Dialect
from ..tables.schema import Schema, find_inputs, recoded, warn_of_order
from ..tables.sheet import TARGET_NAMES, Sheet
from ..tables.signals import Signal, read_ts, read_ucr, starts_with_labels
from .logs import Log, Time, names_clock, read_log
from .windows import covering_starts, is_far_shorter

_UNNAMED = "the model does not know its columns' names"


class Found(NamedTuple):
    """A batch; the row of data, from 0, at which each sample starts; and each window's time."""

    inputs: NDArray[Any]
    rows: Sequence[int | None]
    times: list[Time] | None = None


def table_samples(path: Path, model: Trained, dialect: Dialect, size: int) -> Iterator[Found]:
    """The samples in a table, in batches of `size`."""
    schema, shape = Schema.stored_in(model.preprocessing), tuple(model.input_shape)
    if path.suffix.lower() == ".ts":
        yield from _of_signals(read_ts(path, dialect.encoding, None), path, schema, shape, size)
        return
    with schema.open(path, dialect) as sheet:
        if len(shape) != 2:
            rows = _rows(sheet, schema, shape)
            for start in range(0, len(rows), size):
                yield Found(rows[start : start + size], range(len(rows))[start : start + size])
        elif schema.columns is not None:
            yield from of_log(read_log(sheet, schema, Choices())[0], schema, shape, size)
        elif _runs_down(sheet, shape):
            if shape[0] > 1:
                warn_of_order(path, _UNNAMED)
            channels = [name for name in sheet.names if not names_clock(name)]
            choices = Choices(include=channels if len(channels) == shape[0] else ())
            yield from of_log(read_log(sheet, Schema(), choices)[0], schema, shape, size)
        elif shape[0] > 1:  # The table is one sample, as it stands.
            yield from _of_signals([_rows(sheet, schema, None)], path, schema, shape, size)
        elif sheet.has_header:
            yield from _of_signals(list(_rows(sheet, schema, None)), path, schema, shape, size)
        else:
            signals = read_ucr(
                sheet, starts_with_labels(sheet, shape[1], model.classes or []), None
            )
            yield from _of_signals(signals, path, schema, shape, size)


def _runs_down(sheet: Sheet, shape: tuple[int, ...]) -> bool:
    """Whether the rows are a signal's steps: the columns are about as many as its channels.

    Beside those, a log may have a clock, a subject and a label.
    """
    (channels, steps), width = shape, len(sheet.names)
    is_nearer = abs(width - channels) < abs(width - steps) or width == channels
    return is_nearer and width <= channels + 3 and len(sheet.head) > width


def _rows(sheet: Sheet, schema: Schema, shape: tuple[int, ...] | None) -> NDArray[np.float32]:
    """The table's inputs, which must have the `shape` of a model's, if that is given."""
    inputs = None if schema.columns is None else find_inputs(sheet, schema, schema.columns)
    sheet.read()
    if inputs is None:
        inputs = _unnamed_inputs(sheet, math.prod(shape or ()))
    sheet.settle_decimal(schema.numeric(inputs))
    for row in sheet.unit_rows:
        message = f"{sheet.path}: row {row} holds no number, and is taken for units"
        warnings.warn(message, stacklevel=2)
    rows = recoded(schema.read(sheet, inputs), schema.categories)
    if shape is not None and rows.shape[1:] != shape:
        raise ValueError(_misfit(sheet.path, rows.shape[1:], shape))
    return rows


def _unnamed_inputs(sheet: Sheet, count: int) -> list[int]:
    """The inputs of a model that was trained on arrays."""
    labels = [column for name in TARGET_NAMES for column in sheet.matches(name)]
    warn_of_order(sheet.path, _UNNAMED)
    inputs = [column for column in range(len(sheet.names)) if column not in labels]
    if len(inputs) <= count:
        return inputs
    sheet.settle_decimal(inputs)
    return choose_roles(sheet, [], labels, Choices(split_by="random"), is_recording=True).inputs


def of_log(log: Log, schema: Schema, shape: tuple[int, ...], size: int) -> Iterator[Found]:
    """The windows of each stretch. One that is too short is refused, unless others are not."""
    window = shape[1]
    if log.values.shape[1] != shape[0]:
        raise ValueError(_misfit(log.path, (log.values.shape[1], window), shape))
    log.check_interval(found := log.stretches(window), schema.interval)
    stretches = [each.rows for each in found]
    _check_length(max(map(len, stretches)), schema, window, str(log.path))
    kept = [rows for rows in stretches if not is_far_shorter(len(rows), schema.shortest or window)]
    if lost := len(log.values) - sum(map(len, kept)):
        message = f"{log.path}: {lost:,} rows are in gaps, or in stretches too short for an answer"
        warnings.warn(message, stacklevel=2)
    if schema.shortest is None and any(len(rows) < window for rows in kept):
        _warn_of_padding(log.path, window)
    starts = [
        covering_starts(len(rows), window, schema.hop or max(1, window // 2)) for rows in kept
    ]
    firsts = [int(rows[start]) for rows, own in zip(kept, starts, strict=True) for start in own]
    samples = (
        log.values[rows[start : start + window]].T
        for rows, own in zip(kept, starts, strict=True)
        for start in own
    )
    if schema.shortest is not None and len(firsts) == 1:
        return _batched(samples, [None], [None], window, size)
    return _batched(samples, firsts, log.time_of(firsts), window, size)


def _of_signals(
    signals: list[Signal], path: Path, schema: Schema, shape: tuple[int, ...], size: int
) -> Iterator[Found]:
    """A sample for each signal. A longer one has several, whose times are their first steps."""
    signals, window = [np.atleast_2d(signal) for signal in signals], shape[-1]
    if (len(signals[0]), window) != shape:
        raise ValueError(_misfit(path, (len(signals[0]), window), shape))
    lengths = [signal.shape[1] for signal in signals]
    _check_length(min(lengths), schema, window, f"{path}, signal {np.argmin(lengths) + 1},")
    if min(lengths) < window:
        _warn_of_padding(path, window)
    hop = schema.hop or max(1, window // 2)
    places = [(row, s) for row, n in enumerate(lengths) for s in covering_starts(n, window, hop)]
    samples = (signals[row][:, start : start + window] for row, start in places)
    times: list[Time] = [start for _, start in places]
    rows = [row for row, _ in places]
    return _batched(samples, rows, times if max(lengths) > window else None, window, size)


def _check_length(steps: int, schema: Schema, window: int, source: str) -> None:
    """Refuse a signal that is far shorter than any in training."""
    if is_far_shorter(steps, shortest := schema.shortest or window):
        raise ValueError(
            f"{source} has {steps:,} steps, and is too short: the model takes {window:,}"
            + f", and the shortest in training had {shortest:,}" * (shortest < window)
        )


def _batched(
    samples: Iterable[Signal],
    rows: Sequence[int | None],
    times: list[Time] | None,
    window: int,
    size: int,
) -> Iterator[Found]:
    stream = iter(samples)
    for start in range(0, len(rows), size):
        some, batch = slice(start, start + size), list(itertools.islice(stream, size))
        yield Found(pad_signals(batch, window), rows[some], None if times is None else times[some])


def _warn_of_padding(path: Path, window: int) -> None:
    message = f"{path}: signals shorter than {window:,} steps are padded with the last value"
    warnings.warn(message, stacklevel=2)


def _misfit(path: Path, found: tuple[int, ...], shape: tuple[int, ...]) -> str:
    return f"{path} gives samples of shape {found}, and the model takes {shape}"

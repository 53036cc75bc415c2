"""Signals, one per line as in the UCR archive and .ts files."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset import pad_signals
from .cells import Column, Numerals, clean_label, holds_numbers, is_numeral, packed
from .labels import TargetReader
from .rows import open_text
from .sheet import Sheet

# Numbers in all signals once they are padded: one very long signal lengthens all the others.
MAX_PADDED = 1 << 29
_SAMPLED_SIGNALS = 50
_STAMPED = re.compile(r"\([^()]*,([^(),]*)\)")
# Fewer columns than this, or ones whose spreads differ more, are not plainly the steps of a signal.
_MIN_STEPS, _MAX_SPREAD_RATIO = 20, 10

Signal = NDArray[np.float32]


def _has_ucr_name(path: Path) -> bool:
    """Whether a file is named as the UCR archive names its own."""
    return path.stem.endswith(("_TRAIN", "_TEST"))


def is_plainly_ucr(sheet: Sheet, label_is_first: bool) -> bool:
    """Whether a table with no header has a label and then a signal on each row.

    It is named as the archive's files are, or has many columns on one scale. Unless the label is
    known to come first, the last column must not look more like one.
    """
    first, *steps = (sheet.first_cells(column) for column in range(len(sheet.names)))
    steps = [cells for cells in steps if cells]
    if not (steps and all(map(holds_numbers, steps))):
        return False
    labels, ends = len(set(first)), len(set(steps[-1]))
    ends_in_classes = 1 < ends <= len(steps[-1]) // 2
    if _has_ucr_name(sheet.path):
        return label_is_first or not (ends_in_classes and ends < labels)
    if len(steps) < _MIN_STEPS or not (label_is_first or 2 * labels <= len(first) < 2 * ends):
        return False
    sheet.numerals.observe([cells] for cells in steps)
    values = [np.nan_to_num(sheet.numerals.values(cells), posinf=0, neginf=0) for cells in steps]
    least = np.quantile([each.std() for each in values], 0.25)
    return bool(np.concatenate(values).std() < _MAX_SPREAD_RATIO * least)


def starts_with_labels(sheet: Sheet, length: int, classes: Sequence[str]) -> bool:
    """Whether signals for a model of `length` steps still have their labels in front."""
    first = sheet.first_cells(0)
    if not all(map(is_numeral, first)):
        return True
    steps = {sum(cell.lower() not in ("", "nan") for cell in cells) for _, cells in sheet.head}
    are_classes = set(classes).issuperset(map(clean_label, first))
    is_ucr = _has_ucr_name(sheet.path)
    if steps == {length} and not (are_classes and is_ucr):
        return False
    if is_ucr or (are_classes and steps == {length + 1}):
        return True
    labeled = are_classes or max(steps) == length + 1
    warnings.warn(
        f"{sheet.path}: the model takes {length:,} steps, and the first column is "
        + ("left out as labels" if labeled else "taken for the first of them, not for labels"),
        stacklevel=2,
    )
    return labeled


def read_ucr(sheet: Sheet, labeled: bool, targets: TargetReader | None) -> list[Signal]:
    """Rows of values, each after its label if they are `labeled`."""
    signals, labels = [], {}
    for row, cells in sheet.rows():
        signals.append(_values(sheet.numerals, cells[labeled:], f"row {row}, column", labeled))
        labels[f"row {row}, column 1"] = cells[0]
    _add_targets(targets, sheet.numerals, labels)
    return signals


def read_ts(path: Path, encoding: str | None, targets: TargetReader | None) -> list[Signal]:
    """The signals of a .ts file. One that declares a numeric target is for regression."""
    numerals, signals = Numerals(str(path), "."), list[Signal]()
    with open_text(path, encoding) as file:
        lines = ((row, line.strip()) for row, line in enumerate(file, 1))
        lines = ((row, line) for row, line in lines if line and line[0] not in "#%")
        tags = _read_tags(path, lines)
        is_set = {tag for tag, words in tags.items() if words and words[0].lower() == "true"}
        labeled = bool(is_set & {"classlabel", "targetlabel"})
        if targets is not None:
            if not labeled:
                raise ValueError(f"{path} has no labels: @classLabel or @targetLabel must be true")
            targets.task = targets.task or (
                "classification" if "classlabel" in is_set else "regression"
            )
        classes = {clean_label(name).casefold() for name in tags.get("classlabel", [])[1:]}
        uneven, labels = 0, {}
        for row, line in lines:
            channels = (_STAMPED.sub(r"\1", line) if "timestamps" in is_set else line).split(":")
            label = channels.pop().strip() if labeled else ""
            if not channels or (signals and len(channels) != len(signals[0])):
                raise ValueError(
                    f"{path}, row {row}: expected {len(signals[0]) if signals else 'the'} channels"
                    f"{' and a label' * labeled} between colons. Is the line cut short?"
                )
            if targets is not None:
                if classes and clean_label(label).casefold() not in classes:
                    raise ValueError(f"{path}, row {row}: @classLabel lacks the label {label!r}")
                labels[f"row {row}"] = label
            values = [
                _values(numerals, text.split(","), f"row {row}, channel {number}, step")
                for number, text in enumerate(channels, 1)
            ]
            lengths = {len(channel) for channel in [*values, *(s[0] for s in signals[:1])]}
            if "equallength" in is_set and len(lengths) > 1:
                raise ValueError(
                    f"{path}, row {row}: there are signals of {min(lengths)} and of "
                    f"{max(lengths)} steps, although @equalLength is true"
                )
            uneven += len(set(map(len, values))) > 1
            signals.append(pad_signals(values)[:, 0])
    if not signals:
        raise ValueError(f"{path} has no signals after @data")
    _add_targets(targets, numerals, labels)
    if uneven:
        warnings.warn(
            f"{path.name}: {uneven:,} of {len(signals):,} signals have channels of unequal length, "
            "and the shorter are padded with their last value",
            stacklevel=2,
        )
    return signals


def first_ts_steps(path: Path, encoding: str | None) -> int:
    """The greatest length among the first signals of a .ts file."""
    with open_text(path, encoding) as file:
        lines = (line for line in map(str.strip, file) if line and line[0] not in "#%@")
        first = (_STAMPED.sub(r"\1", line) for line in itertools.islice(lines, _SAMPLED_SIGNALS))
        return max((line.partition(":")[0].count(",") + 1 for line in first), default=0)


def stacked(signals: Sequence[Signal], length: int, source: str) -> NDArray[np.float32]:
    """The signals as one array of `length` steps, with a warning of those that are padded."""
    if len(signals) * len(np.atleast_2d(signals[0])) * length > MAX_PADDED:
        raise ValueError(
            f"{source}: {len(signals):,} signals padded to {length:,} steps would hold more than "
            f"{MAX_PADDED:,} numbers, the limit: cut the longest"
        )
    steps = np.array([signal.shape[-1] for signal in signals])
    if steps.max() > length:
        raise ValueError(
            f"{source}: signal {steps.argmax() + 1} has {steps.max():,} steps, and the model takes "
            f"{length:,}: cut it, or get an answer for each of its windows from nplayers predict"
        )
    if count := (steps < length).sum():
        warnings.warn(
            f"{source}: {count:,} of {len(steps):,} signals are shorter than {length:,} steps, and "
            "padded with the last value",
            stacklevel=2,
        )
    return pad_signals(signals, length)


def _read_tags(path: Path, lines: Iterator[tuple[int, str]]) -> dict[str, list[str]]:
    tags: dict[str, list[str]] = {}
    for row, line in lines:
        tag, *words = line.split()
        if not tag.startswith("@"):
            raise ValueError(f"{path}, row {row}: a .ts file has only @tags and # before @data")
        if tag.lower() == "@data":
            return tags
        tags[tag[1:].lower()] = words
    raise ValueError(f"{path} is not a .ts file: it has no line @data")


def _values(numerals: Numerals, cells: list[str], place: str, skipped: int = 0) -> Signal:
    """One channel. The archives fill up short signals with NaN, which is no part of them."""
    end = len(cells)
    while end > 1 and cells[end - 1].strip().lower() in ("", "nan"):
        end -= 1
    cells = cells[:end] or [""]
    numerals.observe([[cells]])
    column = Column("", [packed(cells)], numerals, lambda index: f"{place} {index + 1 + skipped}")
    values = column.numbers(gaps=True)
    if np.isnan(values).all():
        raise ValueError(f"{column.where(0)}: the signal has no values")
    return filled(values).astype(np.float32)


def filled(values: NDArray[Any]) -> NDArray[Any]:
    """One channel, with each gap on the line between its neighbours."""
    if (known := values == values).all() or not known.any():
        return values
    return np.asarray(np.interp(np.arange(len(values)), np.flatnonzero(known), values[known]))


def _add_targets(targets: TargetReader | None, numerals: Numerals, labels: dict[str, str]) -> None:
    """`labels` has each signal's, under the name of its place in the file."""
    if targets is not None:
        cells = packed(list(labels.values()))
        targets.add([Column("target", [cells], numerals, list(labels).__getitem__)])

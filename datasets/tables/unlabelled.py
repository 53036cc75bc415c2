"""A table without targets, as samples for a trained model."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..trained import Trained
from .columns import choose_features
from .labels import clean_label
from .numerals import is_numeral
from .rows import Dialect
from .schema import Schema, read_columns
from .sheet import TARGET_NAMES, Sheet
from .signals import Signal, has_ucr_name, read_ts, read_ucr, stacked
from .windows import windows


def table_samples(path: Path, model: Trained, dialect: Dialect) -> tuple[NDArray[Any], range]:
    """A table as a batch for `model`, and the row of data, from 0, at which each sample starts."""
    schema, shape = Schema.stored_in(model.preprocessing), tuple(model.input_shape)
    content = _read_unlabelled(path, schema, dialect, shape, model.classes or [])
    if isinstance(content, list) or (schema.columns is None and len(shape) == 2):
        samples = stacked(list(content), shape[-1], str(path))
    elif schema.window is None or schema.hop is None:
        samples = content
    elif len(content) < schema.window:
        samples = stacked([content.T], schema.window, str(path))
    else:
        samples = windows(content, schema.window, schema.hop)
    if samples.shape[1:] != shape:
        raise ValueError(
            f"{path} gives samples of shape {samples.shape[1:]}, and the model takes {shape}"
        )
    hop = 1 if isinstance(content, list) else schema.hop or 1
    return samples, range(0, len(samples) * hop, hop)


def _read_unlabelled(
    path: Path, schema: Schema, dialect: Dialect, shape: Sequence[int], classes: Sequence[str]
) -> NDArray[np.float32] | list[Signal]:
    """A file's rows or its signals, for a model with this input and these classes."""
    if path.suffix.lower() == ".ts":
        return read_ts(path, dialect.encoding, None)
    with schema.open(path, dialect) as sheet:
        everything = range(len(sheet.names))
        if schema.columns is None and len(shape) == 2 and not sheet.has_header:
            return read_ucr(sheet, _starts_with_labels(sheet, shape[1], classes), None)
        if schema.columns is None:
            labels = [column for name in TARGET_NAMES for column in sheet.matches(name)]
            features = choose_features(sheet, labels, is_recording=True)
            _warn_of_order(path, "the model does not know its columns' names")
        elif not sheet.has_header and len(everything) == len(schema.columns):
            features = list(everything)
            if not schema.columns[0].startswith("column "):
                _warn_of_order(path, f"it has no header ({', '.join(schema.columns[:20])})")
        else:
            features = [sheet.find(name) for name in schema.columns]
        rows = read_columns(sheet, features, [], None)
    schema.warn_of_range(path, rows)
    return rows


def _warn_of_order(path: Path, reason: str) -> None:
    warnings.warn(f"the columns of {path} are taken in their order, since {reason}", stacklevel=2)


def _starts_with_labels(sheet: Sheet, length: int, classes: Sequence[str]) -> bool:
    """Whether signals for a model of `length` steps still have their labels in front."""
    first = sheet.first_cells(0)
    if not all(map(is_numeral, first)):
        return True
    steps = {sum(cell.lower() not in ("", "nan") for cell in cells) for _, cells in sheet.head}
    are_classes = set(classes).issuperset(map(clean_label, first))
    is_ucr = has_ucr_name(sheet.path)
    if steps == {length} and not (are_classes and is_ucr):
        return False
    if is_ucr or (are_classes and steps == {length + 1}):
        return True
    labelled = are_classes or max(steps) == length + 1
    warnings.warn(
        f"{sheet.path}: the model takes {length:,} steps, and the first column is "
        + ("left out as labels" if labelled else "taken for the first of them, not for labels"),
        stacklevel=2,
    )
    return labelled

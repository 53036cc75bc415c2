"""Data frames of pandas or Polars, read as files are. Neither library is imported."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..dataset import Dataset, has_named_labels
from .cells import Column, Numerals, packed
from .columns import Choices, choose_roles, division
from .schema import Schema, learnable_categories, recoded, with_categories
from .sheet import Table

_SOURCE = "the frame"
# How None, NaN, and pandas' NA and NaT print.
_ABSENT = ("None", "nan", "<NA>", "NaT")


def is_frame(data: object) -> bool:
    """Whether `data` has named columns, as a frame of pandas or Polars has."""
    return hasattr(data, "columns") and hasattr(data, "to_numpy")


def has_frame(data: object) -> TypeGuard[tuple[Any, Any]]:
    """Whether `data` is a pair of a frame and its targets."""
    return isinstance(data, tuple | list) and len(data) == 2 and is_frame(data[0])


def frame_dataset(
    frame: Any,
    targets: ArrayLike,
    classes: Sequence[str] | None = None,
    task: str = "classification",
    *,
    like: Mapping[str, Any] | None = None,
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    split_by: str | None = None,
) -> Dataset:
    """The rows of `frame` that have a target. Its columns get their roles as a file's do.

    `like` is the preprocessing of a model or a data set, whose columns and categories to take.
    `classes` numbers targets that are names.
    """
    table, schema = frame_table(frame), Schema.stored_in(like)
    trained, choices = schema.categories, Choices(ignore, include, categorical, split_by)
    inputs = None if schema.columns is None else [table.find(name) for name in schema.columns]
    roles = choose_roles(table, [], [], choices, inputs=inputs)
    rows = schema.settle(table, roles) if inputs is None else schema.read(table, inputs)
    schema.task = task
    schema.categories = None if schema.categories is None else rows.categories
    labels = np.asarray(targets.to_numpy() if hasattr(targets, "to_numpy") else targets)
    if len(labels) != len(rows.values):
        raise ValueError(f"there are {len(rows.values)} rows but {len(labels)} targets")
    present = ~_is_absent(labels).reshape(len(labels), -1).any(axis=1)
    if not has_named_labels((rows.values, labels := labels[present])):
        is_named = is_frame(targets) and task != "classification"
        classes = list(map(str, getattr(targets, "columns", ()))) if is_named else None
    dataset = Dataset(
        rows.values[present], labels, classes, "frame", schema.preprocessing(), task=task
    )
    kept = division(table, roles, choices).subset(present)
    dataset.split_by, dataset.groups, dataset.times = kept
    absent = int((~present).sum())
    dataset.notes = roles.notes + [f"left out: {absent:,} row(s) with no target"] * bool(absent)
    return with_categories(dataset, trained or learnable_categories(dataset))


def frame_rows(frame: Any, preprocessing: Mapping[str, Any] | None) -> NDArray[np.float32]:
    """`frame` as a model with this preprocessing takes it: by name, if it knows its columns'."""
    table, schema = frame_table(frame), Schema.stored_in(preprocessing)
    if schema.columns is None:
        values = [column.numbers(gaps=True) for column in table.columns]
        return np.stack(values, axis=1, dtype=np.float32)
    inputs = [table.find(name) for name in schema.columns]
    return recoded(schema.read(table, inputs), schema.categories)


def frame_table(frame: Any) -> Table:
    """The columns of `frame`."""
    keys = list(frame.columns)
    table = Table(_SOURCE, [str(key).strip() for key in keys])
    if not (keys and len(frame)):
        raise ValueError(f"{_SOURCE} is empty")
    for index, (key, name) in enumerate(zip(keys, table.names, strict=True)):
        series = frame[key]
        if is_frame(series):
            raise ValueError(f"{_SOURCE} has {keys.count(key)} columns named {name!r}: rename them")
        if str(series.dtype).lower().startswith(("categor", "enum")):
            table.categorical.add(index)
        table.columns.append(_column(name, series, index in table.categorical))
    return table


def _column(name: str, series: Any, is_categorical: bool) -> Column:
    content = np.array(series.to_list(), object) if is_categorical else series.to_numpy()
    if content.dtype.kind not in "biuf":
        cells = zip(content, _is_absent(content), strict=True)
        content = [packed(["" if is_absent else str(cell) for cell, is_absent in cells])]
    return Column(name, content, Numerals(_SOURCE, "."), lambda row: f"row {row}, column {name!r}")


def _is_absent(values: NDArray[Any]) -> NDArray[np.bool_]:
    if values.dtype.kind != "O":
        return np.asarray(values != values)
    absent = (not isinstance(value, str) and str(value) in _ABSENT for value in values.flat)
    return np.fromiter(absent, bool).reshape(values.shape)

"""A data set's labels, recast for another task or numbered as a model numbers them."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .dataset import Dataset
from .paths import spelling
from .statistics import listed

NORMAL = "normal"
"""The one class of samples that have no labels, from which only a detector can learn."""


def change_task(dataset: Dataset, task: str) -> None:
    """Turn classes into sets of one label, or into the numbers that their names are."""
    if task == "segmentation":
        raise ValueError(f"segmentation needs masks, as in an .npz file: {dataset.name} has none")
    if task == "multilabel":
        marks = dataset.labels[:, None] == np.arange(len(dataset.classes))
        dataset.labels = marks.astype(np.float32)
    else:
        try:
            values = np.array(dataset.classes, np.float64)
        except ValueError:
            raise ValueError(
                f"regression needs numbers to predict, and {dataset.name} has classes: "
                f"{', '.join(dataset.classes[:10])}"
            ) from None
        dataset.labels, dataset.classes = values[dataset.labels, None], ["target"]
    dataset.task, dataset.notes = task, []


def is_numbered(classes: Sequence[str]) -> bool:
    """Whether the names are only "0", "1" and so on."""
    return all(name == str(number) for number, name in enumerate(classes))


def matched(data: Dataset, classes: Sequence[str]) -> Dataset:
    """`data` with the targets that a model of `classes` expects. The samples are shared.

    Names decide, in any letter case, so the data may lack some classes. Where one side has only
    numbers, they are the other's class numbers, if it has any. Any other mismatch is refused.
    """
    classes = list(classes)
    if data.classes == classes or not data.named:
        return data
    is_single = data.task == "classification"
    present = [data.classes[n] for n in np.unique(data.labels)] if is_single else data.classes
    numbers = places_of(present, classes)
    unknown = [name for name in present if name not in numbers]
    result = copy.copy(data)
    if unknown:
        places = {str(number): number for number in range(len(classes))}
        if is_numbered(classes) and len(data.classes) == len(classes) and not numbers:
            if data.task != "regression" and not data.has_numbers:
                raise ValueError(
                    f"the model's classes are only numbered, so it is not clear which is "
                    f"{unknown[0]!r} of {data.name}: give the data's classes as those numbers, or "
                    "the model its names, with fold(classes=) or an ONNX file's --classes"
                )
            numbers = {name: number for number, name in enumerate(data.classes)}
            classes = data.classes
        elif not numbers and places.keys() >= set(present) and not all(map(str.isdecimal, classes)):
            numbers = places
        else:
            raise ValueError(
                f"{data.name} has the {'class' if is_single else 'target'} {unknown[0]!r}, which "
                f"the model lacks: its outputs are {listed(classes)}. "
                "Name the data's as the model does"
            )
        message = f"{data.name} or the model has only numbers for classes: matched by number"
        warnings.warn(message, stacklevel=2)
    table = np.array([numbers.get(name, -1) for name in data.classes], np.int64)
    if is_single:
        result.labels = table[data.labels]
    elif data.task == "segmentation":
        known = (data.labels >= 0) & (data.labels < len(table))
        renumbered = table.astype(np.int32).take(data.labels, mode="clip")
        result.labels = np.where(known, renumbered, data.labels)
    elif len(set(table)) < len(table):
        raise ValueError(f"{data.name} has two targets that differ only in letter case")
    elif data.task == "regression" and len(table) < len(classes):
        raise ValueError(
            f"{data.name} has {listed(data.classes)}, and the model's outputs are {listed(classes)}"
        )
    else:
        shape = (len(data), len(classes), *data.labels.shape[2:])
        result.labels = np.zeros(shape, data.labels.dtype)
        result.labels[:, table] = data.labels
    result.classes = classes
    return result


def check_columns(data: Dataset, preprocessing: Mapping[str, Any] | None) -> None:
    """Refuse a table whose numbers do not mean what those of a model's training table did."""
    ours, theirs = ((each or {}).get("table", {}) for each in (data.preprocessing, preprocessing))
    if not (ours.get("columns") and theirs.get("columns")):
        return
    unlisted = [None] * len(theirs["columns"])
    same = (ours.get("categories") or unlisted) == (theirs.get("categories") or unlisted)
    if ours["columns"] != theirs["columns"] or not same:
        raise ValueError(
            f"{data.name} was read with other columns or categories than the training table: "
            "load it with like=, which takes the artifact or the training set"
        )


def places_of(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """The number of each of `names` that is among `classes`: exactly, or in another letter case."""
    exact, alike = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for number, name in enumerate(classes):
        exact[name].append(number)
        alike[spelling(name)].append(number)
    found = {name: exact.get(name) or alike.get(spelling(name), []) for name in names}
    for name, places in found.items():
        if len(places) > 1:
            raise ValueError(
                f"{name!r} names the model's outputs {places[0]} and {places[1]}: give the labels "
                "as class numbers, or the model distinct names"
            )
    return {name: places[0] for name, places in found.items() if places}

"""A data set's labels, recast for another task or numbered as a model numbers them."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from .dataset import Dataset
from .names import spelling


def change_task(dataset: Dataset, task: str) -> None:
    """Turn classes into sets of one label, or into the numbers that their names are."""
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


def numbers_in(classes: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The number of each of `names` among `classes`: exactly, or else in another letter case."""
    exact = {name: number for number, name in enumerate(classes)}
    alike = {spelling(name): number for name, number in exact.items()}
    found = {name: exact.get(name, alike.get(spelling(name))) for name in names}
    return {name: number for name, number in found.items() if number is not None}


def renumber(dataset: Dataset, classes: Sequence[str], numbers: Mapping[str, int]) -> None:
    """Give `dataset` these classes, among which its own have the `numbers`."""
    table = np.array([numbers.get(name, -1) for name in dataset.classes], np.int64)
    if dataset.task == "classification":
        labels = table[dataset.labels]
    elif len(set(table)) < len(table):
        raise ValueError(f"{dataset.name} has two targets that differ only in letter case")
    else:
        shape = (len(dataset), len(classes), *dataset.labels.shape[2:])
        labels = np.zeros(shape, dataset.labels.dtype)
        labels[:, table] = dataset.labels
    dataset.labels, dataset.classes = labels, list(classes)


def match_label_columns(dataset: Dataset, classes: list[str]) -> None:
    """Give `dataset` a model's columns of labels: by name, unless it has only numbers."""
    if len(dataset.classes) == len(classes) and is_numbered(dataset.classes):
        dataset.classes = classes
    if dataset.classes == classes:
        return
    numbers = numbers_in(classes, dataset.classes)
    if unknown := [name for name in dataset.classes if name not in numbers]:
        raise ValueError(f"{dataset.name} has the label {unknown[0]!r}, which the model lacks")
    renumber(dataset, classes, numbers)


def match_class_numbers(dataset: Dataset, classes: list[str]) -> None:
    """Give `dataset` a model's class numbers: by name, unless one side has only numbers."""
    if dataset.classes == classes:
        return
    numbers = numbers_in(classes, dataset.classes)
    present = [dataset.classes[label] for label in np.unique(dataset.labels)]
    if unknown := [name for name in present if name not in numbers]:
        plain = {str(number): number for number in range(len(classes))}
        data_is_numbered = unknown == present and all(name in plain for name in present)
        if not (
            data_is_numbered or (is_numbered(classes) and len(dataset.classes) == len(classes))
        ):
            raise ValueError(
                f"{dataset.name} has the class {unknown[0]!r}, which is not one of the model's "
                f"{len(classes)}: {', '.join(classes[:10])}{', ...' * (len(classes) > 10)}"
            )
        message = f"{dataset.name} names its classes unlike the model: they are matched by number"
        warnings.warn(message, stacklevel=3)
        if not data_is_numbered:
            return
        numbers = plain
    renumber(dataset, classes, numbers)

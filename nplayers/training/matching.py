"""Bringing a data set's classes into the order of a model's outputs, by name."""

import copy
import warnings
from collections.abc import Sequence

import numpy as np

from nplayers.datasets import Dataset
from nplayers.datasets.review import listed


def matched(data: Dataset, classes: Sequence[str]) -> Dataset:
    """`data` with the targets that a model of `classes` expects. The samples are shared.

    Where one side has numbers for names, or no name is shared, position decides.
    """
    places = {name: place for place, name in enumerate(classes)}
    if data.classes == list(classes):
        return data
    unknown = [name for name in data.classes if name not in places]
    if unknown and is_numbered(data.classes):
        return data
    if len(unknown) == len(data.classes) == len(classes):
        if not is_numbered(classes):
            message = f"{data.name} names its classes unlike the model: they are matched by number"
            warnings.warn(message, stacklevel=3)
        return data
    if data.task == "classification":
        present = {data.classes[label] for label in np.unique(data.labels)}
        unknown = [name for name in unknown if name in present]
    if unknown or (data.task == "regression" and len(data.classes) != len(classes)):
        raise ValueError(
            f"{data.name} has {listed([repr(name) for name in unknown or data.classes])}, "
            f"and the model's {len(classes)} outputs are {listed(classes)}"
        )
    table = np.array([places.get(name, -1) for name in data.classes], np.int64)
    result = copy.copy(data)
    result.classes = list(classes)
    if data.task == "classification":
        result.labels = table[data.labels]
    else:
        result.labels = np.zeros(
            (len(data), len(classes), *data.labels.shape[2:]), data.labels.dtype
        )
        result.labels[:, table] = data.labels
    return result


def is_numbered(classes: Sequence[str]) -> bool:
    """Whether the names are only "0", "1" and so on."""
    return all(name == str(number) for number, name in enumerate(classes))

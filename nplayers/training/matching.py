"""Bringing a data set's classes into the order of a model's outputs, by name."""

import copy
import warnings
from collections.abc import Sequence

import numpy as np

from nplayers.datasets import Data, Dataset
from nplayers.datasets.dataset import has_named_labels
from nplayers.datasets.relabelling import is_numbered, numbers_in, renumber
from nplayers.datasets.review import listed
from nplayers.layers import Module
from nplayers.runtime import Program
from nplayers.runtime.info import ModelInfo

from .inference import outputs_of
from .objective import Objective


def matched_to_model(model: Module | Program, data: Data, objective: Objective) -> Dataset:
    """`data` as a data set for `objective`, `matched` to the classes that `model` knows."""
    record = ModelInfo.of(model)
    classes = model.classes if isinstance(model, Program) else None
    # A record without classes is an imported model's, whose task is only a guess.
    if isinstance(model, Program) and record and record.classes and record.task != objective.task:
        raise ValueError(f"the model is for {record.task}, and the data for {objective.task}")
    dataset = objective.dataset(data, classes)
    is_pair = not isinstance(data, Dataset)
    if not len(dataset) or (is_pair and not has_named_labels(data)):
        return dataset
    known = classes or (record.classes if record and record.task == dataset.task else None)
    if is_pair and not classes and (problem := _miscount(model, dataset)):
        raise ValueError(problem)
    is_named = dataset.task == "classification" and not is_numbered(dataset.classes)
    if is_named and not known and (problem := _miscount(model, dataset)):
        warnings.warn(problem, stacklevel=3)
    return matched(dataset, known) if known else dataset


def matched(data: Dataset, classes: Sequence[str]) -> Dataset:
    """`data` with the targets that a model of `classes` expects. The samples are shared.

    Where one side has numbers for names, or no name is shared, position decides.
    """
    if data.classes == list(classes):
        return data
    numbers = numbers_in(classes, data.classes)
    unknown = [name for name in data.classes if name not in numbers]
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
    result = copy.copy(data)
    renumber(result, classes, numbers)
    return result


def _miscount(model: Module | Program, data: Dataset) -> str | None:
    """Sorted names are numbered as in training only if none is missing."""
    outputs = outputs_of(model, data.take([0])).shape[1]
    if len(data.classes) == outputs:
        return None
    return (
        f"the labels name {len(data.classes)} classes, but the model has {outputs}: "
        "give them all, as in Dataset(inputs, labels, classes)"
    )

"""Bringing a data set's classes into the order of a model's outputs, by name."""

import warnings

from nplayers.datasets import Data, Dataset
from nplayers.datasets.dataset import has_named_labels
from nplayers.datasets.relabelling import is_numbered, matched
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


def _miscount(model: Module | Program, data: Dataset) -> str | None:
    """Sorted names are numbered as in training only if none is missing."""
    outputs = outputs_of(model, data.take([0])).shape[1]
    if len(data.classes) == outputs:
        return None
    return (
        f"the labels name {len(data.classes)} classes, but the model has {outputs}: "
        "give them all, as in Dataset(inputs, labels, classes)"
    )

"""Scoring a model or an artifact on a data set."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, to_device, to_host
from nplayers.datasets import Data, Dataset, batches
from nplayers.datasets.dataset import has_named_labels
from nplayers.layers import Module
from nplayers.runtime import Program, as_floats
from nplayers.runtime.provenance import TrainedOn, warn_of_scale

from .matching import is_numbered, matched
from .objective import TASKS, LossFunction, Objective
from .parallel import Group
from .scores import Scores


def evaluate(
    model: Module | Program,
    data: Data,
    batch_size: int = 128,
    *,
    loss: str | LossFunction | None = None,
    task: str | None = None,
    group: Group | None = None,
) -> Scores:
    """Score a model or a folded program on a data set or an `(inputs, labels)` pair.

    The scores suit the task: a data set's own, or else the one that the model was trained for.
    Classes are matched by name, and uint8 inputs are divided by 255. A model runs in evaluation
    mode and is left in the mode it had. The ranks of a `group` share each batch, and all get the
    whole result. `loss` and `task` are as for `fit`.
    """
    record = TrainedOn.of(model)
    objective = Objective.of(data, loss, task, record.task if record else None)
    dataset = _in_terms_of(model, data, objective)
    if len(dataset) == 0:
        raise ValueError("there are no samples to evaluate")
    if isinstance(model, Module):  # A program looks at its inputs itself.
        warn_of_scale(dataset.take(slice(16)), record)
    return score(model, dataset, objective, batch_size, group or Group())


def score(
    model: Module | Program, data: Dataset, objective: Objective, batch_size: int, group: Group
) -> Scores:
    """`evaluate`, for data whose targets are already in the model's order."""
    tally, sums, start = TASKS[data.task].tally(data), np.zeros(2), 0
    with evaluation_mode(model), no_grad():
        for batch in batches(data, batch_size, rank=group.rank, ranks=group.size):
            outputs, mass = _outputs(model, batch.inputs), objective.mass(batch.labels)
            if start == 0:
                objective.check(outputs, batch.labels)
            value = objective(outputs, batch.labels).item()
            sums += value if objective.is_sum else value * mass, mass
            values = outputs.numpy()
            tally.add(
                values[:, None] if values.ndim == 1 else values, batch.labels, start + batch.offset
            )
            start += batch.total
    total, mass = group.sum(sums).tolist()
    if math.isnan(total):  # argmax takes a NaN for the largest logit.
        warnings.warn("some outputs are NaN or infinite, so the scores are void", stacklevel=3)
    return tally.scores(total / (mass or 1), group)


def numbered_for(model: Module | Program, data: Data) -> Dataset:
    """`data` as a data set of single classes, which have the model's class numbers."""
    record = TrainedOn.of(model)
    objective = Objective.of(data, None, None, record.task if record else None)
    if objective.task != "classification":
        raise ValueError(f"this needs a classifier and its classes, not the task {objective.task}")
    return _in_terms_of(model, data, objective)


def _in_terms_of(model: Module | Program, data: Data, objective: Objective) -> Dataset:
    record = TrainedOn.of(model)
    classes = model.classes if isinstance(model, Program) else None
    if isinstance(model, Program) and record and record.task != objective.task:
        raise ValueError(f"the model is for {record.task}, and the data for {objective.task}")
    dataset = objective.dataset(data, classes)
    if not len(dataset) or not (isinstance(data, Dataset) or has_named_labels(data)):
        return dataset
    known = classes or (record.classes if record and record.task == dataset.task else None)
    if not classes and not isinstance(data, Dataset):
        _check_count(model, dataset, ValueError)
    elif not known and dataset.task == "classification" and not is_numbered(dataset.classes):
        _check_count(model, dataset, UserWarning)
    return matched(dataset, known) if known else dataset


def _check_count(model: Module | Program, data: Dataset, complaint: type[Exception]) -> None:
    """Sorted names are numbered as in training only if none is missing."""
    with evaluation_mode(model), no_grad():
        outputs = _outputs(model, data.take([0])).shape[1]
    if len(data.classes) != outputs:
        problem = complaint(
            f"the labels name {len(data.classes)} classes, but the model has {outputs}: "
            "give them all, as in Dataset(inputs, labels, classes)"
        )
        if not isinstance(problem, Warning):
            raise problem
        warnings.warn(problem, stacklevel=4)


def model_inputs(model: Module, inputs: Array) -> Array:
    """A batch as floats on the model's device. uint8 travels as it is, being 4 times smaller."""
    return as_floats(to_device(inputs, model.device), model.dtype)


def raw_outputs(program: Program, inputs: Array) -> Array:
    """A program's outputs on the host; as logits, if it ends in a softmax of its own."""
    outputs = to_host(program(inputs))
    if program.report.get("outputs") == "probabilities":
        return np.log(np.maximum(outputs, np.finfo(outputs.dtype).tiny))
    return outputs


def _outputs(model: Module | Program, inputs: Array) -> Tensor:
    if isinstance(model, Module):
        return model(model_inputs(model, inputs))
    return Tensor(raw_outputs(model, inputs))


@contextmanager
def evaluation_mode(model: Module | Program) -> Iterator[None]:
    """Run the block in evaluation mode, then give each layer back the mode that it had."""
    training = [m for m in model.modules() if m.training] if isinstance(model, Module) else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True

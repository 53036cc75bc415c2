"""Scoring a model or an artifact on a data set."""

import math
import warnings

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.datasets import Data, Dataset, batches
from nplayers.layers import Module
from nplayers.runtime import Program
from nplayers.runtime.info import ModelInfo
from nplayers.runtime.inputs import warn_of_scale
from nplayers.runtime.predicting import logits

from .inference import outputs_of
from .matching import matched_to_model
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
    record = ModelInfo.of(model)
    objective = Objective.of(data, loss, task, record.task if record else None)
    dataset = matched_to_model(model, data, objective)
    if len(dataset) == 0:
        raise ValueError("there are no samples to evaluate")
    if isinstance(model, Module):  # A program looks at its inputs itself.
        warn_of_scale(dataset.take(slice(16)), record)
        objective.check_last_layer(model)
    return score(model, dataset, objective, batch_size, group or Group())


def score(
    model: Module | Program, data: Dataset, objective: Objective, batch_size: int, group: Group
) -> Scores:
    """`evaluate`, for data whose targets are already in the model's order."""
    tally, sums, start = TASKS[data.task].tally(data), np.zeros(2), 0
    with no_grad():
        for batch in batches(data, batch_size, rank=group.rank, ranks=group.size):
            outputs = outputs_of(model, batch.inputs)
            values = outputs.numpy()
            if isinstance(model, Program) and data.task != "regression":
                values = logits(model, values)
                outputs = Tensor(values) if objective.takes_logits else outputs
            if start == 0:
                objective.check(outputs, batch.labels)
            value, mass = objective(outputs, batch.labels).item(), objective.mass(batch.labels)
            sums += value if objective.is_sum else value * mass, mass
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
    record = ModelInfo.of(model)
    objective = Objective.of(data, None, None, record.task if record else None)
    if objective.task != "classification":
        raise ValueError(
            f"robustness is measured on a classifier, and the task is {objective.task}"
        )
    return matched_to_model(model, data, objective)

"""Scoring a model or an artifact on a data set."""

import math

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo
from nplayers.artifact.predicting import check_scale
from nplayers.autograd import no_grad
from nplayers.datasets import Data, Dataset, batches
from nplayers.datasets.classes import is_numbered, matched
from nplayers.layers import Module

from .checks import check_gaps, output_kind, outputs_of, spread_samples
from .metrics import Scores
from .objective import TASKS, LossFunction, Objective
from .parallel import Group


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
    objective = Objective.of(data, loss, task, ModelInfo.of(model).task)
    dataset = matched_to_model(model, data, objective)
    if len(dataset) == 0:
        raise ValueError("there are no samples to evaluate")
    check_scale(spread_samples(dataset, 16), ModelInfo.of(model))
    check_gaps(model, dataset, "data")
    objective.outputs = output_kind(model, dataset)
    scores = score(model, dataset, objective, batch_size, group or Group())
    if math.isnan(scores.loss):  # argmax takes a NaN for the largest logit.
        raise FloatingPointError(
            "the model gives NaN or infinity for finite inputs, so it has no score: check its "
            "weights, and the scale of the inputs"
        )
    return scores


def score(
    model: Module | Program, data: Dataset, objective: Objective, batch_size: int, group: Group
) -> Scores:
    """`evaluate`, for data whose targets are already in the model's order."""
    tally, sums, start = TASKS[data.task].tally(data), np.zeros(2), 0
    with no_grad():
        for batch in batches(data, batch_size, rank=group.rank, ranks=group.size):
            outputs = outputs_of(model, batch.inputs)
            values = objective.logits(outputs).numpy()
            if start == 0:
                objective.check(outputs, batch.labels)
            value, mass = objective(outputs, batch.labels).item(), objective.mass(batch.labels)
            sums += value if objective.is_sum else value * mass, mass
            tally.add(
                values[:, None] if values.ndim == 1 else values, batch.labels, start + batch.offset
            )
            start += batch.total
    total, mass = group.sum(sums).tolist()
    return tally.scores(total / (mass or 1), group)


def numbered_for(model: Module | Program, data: Data) -> Dataset:
    """`data` as a data set of single classes, which have the model's class numbers."""
    objective = Objective.of(data, None, None, ModelInfo.of(model).task)
    if objective.task != "classification":
        raise ValueError(
            f"robustness is measured on a classifier, and the task is {objective.task}"
        )
    return matched_to_model(model, data, objective)


def matched_to_model(model: Module | Program, data: Data, objective: Objective) -> Dataset:
    """`data` as a data set for `objective`, `matched` to the classes that `model` knows."""
    info = ModelInfo.of(model)
    is_same_task = info.task in (None, objective.task)
    # Only training records the samples' type. An imported model's task may be a guess.
    if isinstance(model, Program) and info.dtype and not is_same_task:
        raise ValueError(f"the model is for {info.task}, and the data for {objective.task}")
    dataset = objective.dataset(data)
    if not len(dataset) or not dataset.named:
        return dataset
    if info.classes and (is_same_task or isinstance(model, Program)):
        return matched(dataset, info.classes)
    if dataset.task == "classification" and not is_numbered(dataset.classes):
        # Sorted names are numbered as in training only if none is missing.
        outputs = objective.logits(outputs_of(model, dataset.take([0]))).shape[1]
        if len(dataset.classes) != outputs:
            raise ValueError(
                f"the labels name {len(dataset.classes)} classes, but the model has {outputs}: "
                "give them all, as in Dataset(inputs, labels, classes)"
            )
    return dataset

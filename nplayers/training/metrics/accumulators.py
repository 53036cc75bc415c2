"""For each task, what adds up a model's outputs, a batch at a time, to its scores."""

from typing import Protocol

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset
from nplayers.datasets.splits import independent_units

from ..parallel import Group
from .scores import (
    Evaluation,
    MultilabelEvaluation,
    RegressionEvaluation,
    Scores,
    SegmentationEvaluation,
    ratio,
)


class Accumulator(Protocol):
    """What one rank has seen of a data set."""

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        """Count the host arrays of a batch that begins at sample `start`."""

    def scores(self, loss: float, group: Group) -> Scores:
        """The scores of all ranks' batches together."""


class ClassAccumulator:
    """The class that each sample was given."""

    def __init__(self, data: Dataset) -> None:
        self._labels, self._classes = data.labels, len(data.classes)
        self._predicted, self._margins = np.zeros(len(data), np.int64), np.zeros(len(data))
        self._groups = independent_units(data)

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        if outputs.ndim != 2 or targets.max(initial=0) >= outputs.shape[1]:
            raise ValueError(
                f"outputs of shape {outputs.shape} are not one logit for each of {self._classes} "
                'classes: for other targets, pass task="regression"'
            )
        self._classes = outputs.shape[1]
        self._predicted[start : start + len(outputs)] = outputs.argmax(axis=1)
        if self._classes == 2:
            self._margins[start : start + len(outputs)] = outputs[:, 1] - outputs[:, 0]

    def scores(self, loss: float, group: Group) -> Evaluation:
        margins = group.sum(self._margins) if self._classes == 2 else None
        predicted = group.sum(self._predicted)
        return Evaluation(loss, self._labels, predicted, self._classes, margins, self._groups)


class LabelAccumulator:
    """How often each label was given, and rightly."""

    def __init__(self, data: Dataset) -> None:
        self._samples, self._exact = len(data), 0
        self._counts = np.zeros((3, data.labels.shape[1]), np.int64)
        self._by_sample, self._groups = np.zeros((3, len(data)), np.int64), independent_units(data)

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        if outputs.shape != targets.shape:
            raise ValueError(f"outputs of shape {outputs.shape} are not one logit for each label")
        given, true = outputs > 0, targets >= 0.5
        self._exact += int((given == true).all(axis=tuple(range(1, true.ndim))).sum())
        marks, within = (given & true, given, true), tuple(range(1, true.ndim))
        self._counts += [_by_target(each) for each in marks]
        self._by_sample[:, start : start + len(true)] = [each.sum(within) for each in marks]

    def scores(self, loss: float, group: Group) -> MultilabelEvaluation:
        accuracy = float(group.sum(np.array(self._exact))) / self._samples
        (hits, given, true), by_sample = group.sum(self._counts), group.sum(self._by_sample)
        return MultilabelEvaluation(loss, accuracy, hits, given, true, by_sample, self._groups)


class MaskAccumulator:
    """For each sample and class, the pixels that rightly got it, that got it, and that have it."""

    def __init__(self, data: Dataset) -> None:
        self._data, self._counts = data, np.zeros((3, len(data), 0), np.int64)

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        if outputs.shape[2:] != targets.shape[1:]:
            raise ValueError(
                f"outputs of {outputs.shape} are no logits for masks of {targets.shape}"
            )
        count, classes, ignored = len(outputs), outputs.shape[1], self._data.ignore_index
        if not self._counts.size:
            self._counts = np.zeros((3, len(self._data), classes), np.int64)
        given, counted = outputs.argmax(axis=1), (targets >= 0) & (targets < classes)
        counted &= targets != ignored
        marks = counted & (given == targets), counted & (given != ignored), counted
        rows = classes * np.arange(count).reshape(-1, *[1] * (targets.ndim - 1))
        for total, numbers, marked in zip(
            self._counts, (given, given, targets), marks, strict=True
        ):
            cells = np.bincount((rows + numbers)[marked], minlength=count * classes)
            total[start : start + count] = cells.reshape(count, classes)

    def scores(self, loss: float, group: Group) -> SegmentationEvaluation:
        return SegmentationEvaluation(loss, group.sum(self._counts), independent_units(self._data))


class ErrorAccumulator:
    """Sums of each target's squared and absolute errors, and of its squared deviations."""

    def __init__(self, data: Dataset) -> None:
        axes = (0, *range(2, data.labels.ndim))
        self._mean = data.labels.mean(axes, np.float64, keepdims=True)
        self._count = data.labels.size // self._mean.size
        self._sums = np.zeros((3, self._mean.size))
        self._squares, self._groups = np.zeros(len(data)), independent_units(data)

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        if outputs.shape != targets.shape:
            self._sums[:] = np.nan
            return
        errors = outputs.astype(np.float64) - targets
        terms = errors**2, abs(errors), (targets - self._mean) ** 2
        self._sums += [_by_target(each) for each in terms]
        self._squares[start : start + len(errors)] = terms[0].mean(tuple(range(1, errors.ndim)))

    def scores(self, loss: float, group: Group) -> RegressionEvaluation:
        square, absolute, variance = group.sum(self._sums) / self._count
        r2, squares = 1 - ratio(square, variance), group.sum(self._squares)
        return RegressionEvaluation(loss, np.sqrt(square), absolute, r2, squares, self._groups)


def _by_target(values: Array) -> Array:
    return values.sum(axis=(0, *range(2, values.ndim)))

"""The tallies that add up to each task's scores, batch by batch and over all ranks."""

from functools import cached_property
from typing import Protocol

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset

from .metrics import Evaluation, MultilabelEvaluation, RegressionEvaluation, Scores, ratio
from .parallel import Group


class Tally(Protocol):
    """What one rank has seen of a data set."""

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        """Count the host arrays of a batch that begins at sample `start`."""

    def scores(self, loss: float, group: Group) -> Scores:
        """The scores of all ranks' batches together."""


class ClassTally:
    """The class that each sample was given."""

    def __init__(self, data: Dataset) -> None:
        self._labels, self._classes = data.labels, len(data.classes)
        self._predicted = np.zeros(len(data), np.int64)

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        if outputs.ndim != 2 or targets.max(initial=0) >= outputs.shape[1]:
            raise ValueError(
                f"outputs of shape {outputs.shape} are not one logit for each of {self._classes} "
                'classes: for other targets, pass task="regression"'
            )
        self._classes = outputs.shape[1]
        self._predicted[start : start + len(outputs)] = outputs.argmax(axis=1)

    def scores(self, loss: float, group: Group) -> Evaluation:
        return _SparseEvaluation(loss, self._labels, group.sum(self._predicted), self._classes)


class LabelTally:
    """How often each label was given, and rightly."""

    def __init__(self, data: Dataset) -> None:
        self._samples, self._exact = len(data), 0
        self._counts = np.zeros((3, data.labels.shape[1]), np.int64)

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        if outputs.shape != targets.shape:
            raise ValueError(f"outputs of shape {outputs.shape} are not one logit for each label")
        given, true = outputs > 0, targets >= 0.5
        self._exact += int((given == true).all(axis=tuple(range(1, true.ndim))).sum())
        self._counts += [_by_target(each) for each in (given & true, given, true)]

    def scores(self, loss: float, group: Group) -> MultilabelEvaluation:
        accuracy = float(group.sum(np.array(self._exact))) / self._samples
        return MultilabelEvaluation(loss, accuracy, *group.sum(self._counts))


class ErrorTally:
    """Sums of each target's squared and absolute errors, and of its squared deviations."""

    def __init__(self, data: Dataset) -> None:
        axes = (0, *range(2, data.labels.ndim))
        self._mean = data.labels.mean(axes, np.float64, keepdims=True)
        self._count = data.labels.size // self._mean.size
        self._sums = np.zeros((3, self._mean.size))

    def add(self, outputs: Array, targets: Array, start: int) -> None:
        if outputs.shape != targets.shape:
            self._sums[:] = np.nan
            return
        errors = outputs.astype(np.float64) - targets
        terms = errors**2, abs(errors), (targets - self._mean) ** 2
        self._sums += [_by_target(each) for each in terms]

    def scores(self, loss: float, group: Group) -> RegressionEvaluation:
        square, absolute, variance = group.sum(self._sums) / self._count
        return RegressionEvaluation(loss, np.sqrt(square), absolute, 1 - ratio(square, variance))


class _SparseEvaluation(Evaluation):
    """An `Evaluation` that holds a number a sample, until classes × classes are asked for."""

    _labels: Array
    _predicted: Array
    _classes: int

    def __init__(self, loss: float, labels: Array, predicted: Array, classes: int) -> None:
        vars(self).update(loss=loss, _labels=labels, _predicted=predicted, _classes=classes)

    @cached_property
    def confusion(self) -> Array:
        cells = self._labels * self._classes + self._predicted
        return np.bincount(cells, minlength=self._classes**2).reshape(self._classes, -1)

    @property
    def class_counts(self) -> Array:
        return np.bincount(self._labels, minlength=self._classes)

    @property
    def class_hits(self) -> Array:
        return np.bincount(self._labels[self._labels == self._predicted], minlength=self._classes)


def _by_target(values: Array) -> Array:
    return values.sum(axis=(0, *range(2, values.ndim)))

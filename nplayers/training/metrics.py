"""The scores of each task, their baselines, and the accumulators that add up to them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeAlias

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset

from .parallel import Group

_NAMES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "f1": "F1", "macro_f1": "macro F1"}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A classifier's mean loss, and each sample's true and predicted class, of `num_classes`."""

    loss: float
    labels: Array
    predicted: Array
    num_classes: int

    @cached_property
    def confusion(self) -> Array:
        """How often class i was taken for class j, at [i, j]. It is built only when it is read."""
        cells = self.labels * self.num_classes + self.predicted
        return np.bincount(cells, minlength=self.num_classes**2).reshape(self.num_classes, -1)

    @property
    def class_counts(self) -> Array:
        """The number of samples in each class."""
        return np.bincount(self.labels, minlength=self.num_classes)

    @property
    def class_hits(self) -> Array:
        """The number of samples in each class that were classified correctly."""
        return np.bincount(self.labels[self.labels == self.predicted], minlength=self.num_classes)

    @property
    def accuracy(self) -> float:
        """The fraction of samples whose largest logit is their label's."""
        return float(self.class_hits.sum() / self.class_counts.sum())

    @property
    def class_accuracy(self) -> Array:
        """The accuracy on each class; NaN for a class without samples."""
        return ratio(self.class_hits, self.class_counts)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the accuracies on the classes that have samples."""
        return float(np.nanmean(self.class_accuracy))

    @property
    def majority_share(self) -> float:
        """The accuracy of always naming the largest class."""
        return float(self.class_counts.max() / self.class_counts.sum())

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for the whole set, by name."""
        return _figures(self, "accuracy", "balanced_accuracy", "majority_share")

    def __repr__(self) -> str:
        return f"Evaluation(accuracy={self.accuracy:.4f}, loss={self.loss:.4f})"


@dataclass(frozen=True, eq=False)
class MultilabelEvaluation:
    """Scores where a label is given if its logit is above 0.

    `accuracy` is the fraction of samples with every label right. `hits`, `given` and `class_counts`
    count for each label the samples that rightly got it, that got it, and that have it.
    """

    loss: float
    accuracy: float
    hits: Array
    given: Array
    class_counts: Array

    @property
    def class_f1(self) -> Array:
        """Each label's F1 score; NaN for one that no sample has or got."""
        return ratio(2 * self.hits, self.given + self.class_counts)

    @property
    def f1(self) -> float:
        """The F1 score over all labels of all samples (the micro average)."""
        return float(ratio(2 * self.hits.sum(), (self.given + self.class_counts).sum()))

    @property
    def macro_f1(self) -> float:
        """The mean of the labels' F1 scores."""
        return self.f1 if math.isnan(self.f1) else float(np.nanmean(self.class_f1))

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for the whole set, by name."""
        return _figures(self, "f1", "macro_f1", "accuracy")


@dataclass(frozen=True, eq=False)
class RegressionEvaluation:
    """For each target, the root mean square error, the mean absolute error, and R².

    They are NaN where a loss of your own takes outputs of another shape than the targets'.
    """

    loss: float
    target_rmse: Array
    target_mae: Array
    target_r2: Array

    @property
    def rmse(self) -> float:
        """The root mean square error over all targets."""
        return math.sqrt(np.mean(self.target_rmse**2))

    @property
    def mae(self) -> float:
        """The mean absolute error over all targets."""
        return float(self.target_mae.mean())

    @property
    def r2(self) -> float:
        """The fraction of a target's variance that the model explains, averaged over targets."""
        return float(self.target_r2.mean())

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for the whole set, by name."""
        return _figures(self, "rmse", "mae", "r2")


Scores: TypeAlias = Evaluation | MultilabelEvaluation | RegressionEvaluation


def baseline(data: Dataset) -> float:
    """The task's main metric for the best answer that ignores the input.

    That is the largest class, the commonest labels, or the mean of each target.
    """
    if data.task == "classification":
        return float(np.bincount(data.labels).max() / len(data))
    axes = (0, *range(2, data.labels.ndim))
    if data.task == "regression":
        return math.sqrt(data.labels.var(axes, np.float64).mean())
    hits = np.cumsum(np.sort((data.labels >= 0.5).sum(axes))[::-1])
    given = np.arange(1, len(hits) + 1) * (data.labels.size // len(hits))
    return float((2 * hits / (given + hits[-1])).max())


def beside_baseline(key: str, value: float | None, constant: float) -> str:
    """The words that follow a score: its baseline, and whether the score fails to beat that."""
    answer = {"accuracy": "the majority class", "f1": "the commonest labels", "rmse": "the mean"}
    words = f"baseline {worded(key, constant).split()[-1]} ({answer[key]})"
    beats = value is not None and (value < constant if key == "rmse" else value > constant)
    return words if beats else f"{words}, which the model does not beat"


def metric_name(key: str) -> str:
    """A metric's name in a sentence."""
    return _NAMES.get(key, key.replace("_", " "))


def worded(key: str, value: float) -> str:
    """A metric and its value, such as "accuracy 54.20%" or "RMSE 0.8123"."""
    return f"{metric_name(key)} {value:{'.4g' if key in ('rmse', 'mae', 'r2') else '.2%'}}"


def ratio(part: Array, whole: Array) -> Array:
    """`part / whole`, and NaN where `whole` is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def _figures(scores: object, *names: str) -> dict[str, float]:
    return {name: getattr(scores, name) for name in names}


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
        return Evaluation(loss, self._labels, group.sum(self._predicted), self._classes)


class LabelAccumulator:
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


class ErrorAccumulator:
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


def _by_target(values: Array) -> Array:
    return values.sum(axis=(0, *range(2, values.ndim)))

"""The scores of each task, with their baselines and confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset
from nplayers.datasets.statistics import class_counts

_NAMES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "f1": "F1",
    "macro_f1": "macro F1",
    "auc": "AUC",
    "iou": "IoU",
}


# Where the balanced accuracy is worth a mention: the largest class's size over the mean size.
_UNBALANCED = 1.2


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A classifier's mean loss, and each sample's true and predicted class, of `num_classes`.

    For two classes, `margins` has each sample's second logit less its first.
    """

    loss: float
    labels: Array
    predicted: Array
    num_classes: int
    margins: Array | None = None
    groups: Array | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval of the accuracy, over the groups if there are any."""
        return wilson(self.labels == self.predicted, np.ones(len(self.labels)), self.groups)

    @property
    def auc(self) -> float:
        """For two classes, the area under the ROC curve; else NaN."""
        if self.margins is None:
            return math.nan
        _, places, ties = np.unique(self.margins, return_inverse=True, return_counts=True)
        ranks, (absent, present) = np.cumsum(ties) - (ties - 1) / 2, self.class_counts.tolist()
        wins = ranks[places][self.labels == 1].sum() - present * (present + 1) / 2
        return float(ratio(wins, np.array(absent * present)))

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
        binary = ["auc"] * (self.margins is not None)
        return _figures(self, "accuracy", *binary, "balanced_accuracy", "majority_share")

    def __repr__(self) -> str:
        return f"Evaluation(accuracy={self.accuracy:.4f}, loss={self.loss:.4f})"


@dataclass(frozen=True, eq=False)
class MultilabelEvaluation:
    """Scores where a label is given if its logit is above 0.

    `accuracy` is the fraction of samples with every label right. `hits`, `given` and `class_counts`
    count for each label the samples that rightly got it, that got it, and that have it.
    `sample_counts` has the same three for each sample's labels.
    """

    loss: float
    accuracy: float
    hits: Array
    given: Array
    class_counts: Array
    sample_counts: Array = field(repr=False)
    groups: Array | None = field(repr=False)

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval of the F1 score, over the groups if there are any."""
        hits, given, true = self.sample_counts
        return wilson(2 * hits, given + true, self.groups)

    @property
    def class_f1(self) -> Array:
        """Each label's F1 score; NaN for one that no sample has or got."""
        return ratio(2 * self.hits, self.given + self.class_counts)

    @property
    def f1(self) -> float:
        """The F1 score over all labels of all samples (the micro average)."""
        return float(ratio(2 * self.hits.sum(), (self.given + self.class_counts).sum()))

    @property
    def iou(self) -> float:
        """The mean of the labels' intersections over their unions, for masks."""
        each = ratio(self.hits, self.given + self.class_counts - self.hits)
        return self.f1 if math.isnan(self.f1) else float(np.nanmean(each))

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
    `sample_squares` has each sample's mean squared error.
    """

    loss: float
    target_rmse: Array
    target_mae: Array
    target_r2: Array
    sample_squares: Array = field(repr=False)
    groups: Array | None = field(repr=False)

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval of the RMSE, over the groups if there are any."""
        squares = self.sample_squares
        mean, error, t, _ = _ratio_of_sums(squares, np.ones(len(squares)), self.groups)
        factor = math.exp(t * error / (mean or 1) / 2)  # On a logarithmic scale, to stay above 0.
        return self.rmse / factor, self.rmse * factor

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


@dataclass(frozen=True, eq=False)
class SegmentationEvaluation:
    """Scores over the pixels or steps of masks, less those that the loss ignores.

    `sample_counts` is (3, samples, classes): the pixels that rightly got a class, that got it, and
    that have it.
    """

    loss: float
    sample_counts: Array = field(repr=False)
    groups: Array | None = field(repr=False)

    @property
    def class_counts(self) -> Array:
        """The number of pixels in each class."""
        return self.sample_counts[2].sum(axis=0)

    @property
    def class_iou(self) -> Array:
        """Each class's intersection over union; NaN for one that no pixel has or got."""
        hits, given, true = self.sample_counts.sum(axis=1)
        return ratio(hits, given + true - hits)

    @property
    def iou(self) -> float:
        """The mean of the classes' intersections over their unions."""
        return float(np.nanmean(self.class_iou)) if self.class_counts.any() else math.nan

    @property
    def accuracy(self) -> float:
        """The fraction of pixels whose largest logit is their label's."""
        return float(ratio(self.sample_counts[0].sum(), self.class_counts.sum()))

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval of the mean IoU, over the groups if there are any."""
        hits, given, true = self.sample_counts
        unions, count = given + true - hits, len(hits)
        # How far each sample pulls the mean, to first order.
        pulls = np.nanmean((hits - self.class_iou * unions) / unions.sum(axis=0), axis=1)
        pixels = np.full(count, true.sum() / count)
        return wilson((self.iou + count * pulls) * pixels, pixels, self.groups)

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for the whole set, by name."""
        return _figures(self, "iou", "accuracy")

    def __repr__(self) -> str:
        return f"SegmentationEvaluation(iou={self.iou:.4f}, loss={self.loss:.4f})"


Scores: TypeAlias = (
    Evaluation | MultilabelEvaluation | RegressionEvaluation | SegmentationEvaluation
)


def baseline(data: Dataset) -> float:
    """The task's main metric for the best answer that ignores the input.

    That is the largest class, the commonest labels, or the mean of each target.
    """
    if data.task == "classification":
        return float(np.bincount(data.labels).max() / len(data))
    if data.task == "segmentation":
        counts = np.array(list(class_counts(data).values()))
        return float(ratio(counts.max(), counts.sum() * np.count_nonzero(counts)))
    axes = (0, *range(2, data.labels.ndim))
    if data.task == "regression":
        return math.sqrt(data.labels.var(axes, np.float64).mean())
    hits = np.cumsum(np.sort((data.labels >= 0.5).sum(axes))[::-1])
    given = np.arange(1, len(hits) + 1) * (data.labels.size // len(hits))
    return float((2 * hits / (given + hits[-1])).max())


def beside_baseline(key: str, value: float | None, constant: float) -> str:
    """The words that follow a score: its baseline, and whether the score fails to beat that."""
    answer = {"accuracy": "the majority class", "f1": "the commonest labels", "rmse": "the mean"}
    answer["iou"] = answer["accuracy"]
    words = f"baseline {formatted(key, constant)} ({answer[key]})"
    beats = value is not None and (value < constant if key == "rmse" else value > constant)
    return words if beats else f"{words}, which the model does not beat"


def worded_interval(key: str, ends: Sequence[float | None]) -> str:
    """The words after a score for its confidence interval, if it has one."""
    shown = [formatted(key, end) for end in ends if end is not None and math.isfinite(end)]
    return " (95% interval {} to {})".format(*shown) if len(shown) == 2 else ""


def metric_name(key: str) -> str:
    """A metric's name in a sentence."""
    return _NAMES.get(key, key.replace("_", " "))


def worded(key: str, value: float) -> str:
    """A metric and its value, such as "accuracy 54.20%" or "RMSE 0.8123"."""
    return f"{metric_name(key)} {formatted(key, value)}"


def formatted(key: str, value: float) -> str:
    """A metric's value alone."""
    return format(value, ".4g" if key in ("rmse", "mae", "r2", "auc") else ".2%")


def ratio(part: Array, whole: Array) -> Array:
    """`part / whole`, and NaN where `whole` is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def finite(value: float | None) -> float | None:
    """`value`, or None for what JSON cannot hold."""
    return value if value is not None and math.isfinite(value) else None


def is_unbalanced(majority_share: float, classes: int) -> bool:
    """Whether the accuracy alone could mislead."""
    return majority_share * classes > _UNBALANCED


def _ratio_of_sums(parts: Array, wholes: Array, groups: Array | None) -> tuple[float, ...]:
    """Σparts / Σwholes, its standard error, Student's t for 95%, and the independent units."""
    from scipy.special import stdtrit

    if groups is not None:
        places = np.unique(groups.astype(str), return_inverse=True)[1]
        parts, wholes = np.bincount(places, parts), np.bincount(places, wholes)
    count, value = len(parts), float(ratio(parts.sum(), wholes.sum()))
    if count < 2 or math.isnan(value):
        return value, math.nan, math.nan, count
    squares = np.square(parts - value * wholes).sum() * count / (count - 1)
    return value, math.sqrt(squares) / float(wholes.sum()), float(stdtrit(count - 1, 0.975)), count


def wilson(parts: Array, wholes: Array, groups: Array | None) -> tuple[float, float]:
    """Wilson's interval of a fraction, for as many independent samples as its error implies."""
    value, error, t, count = _ratio_of_sums(parts, wholes, groups)
    size = min(value * (1 - value) / error**2, float(wholes.sum())) if error else count
    middle = (value + t**2 / (2 * size)) / (1 + t**2 / size)
    half = t * math.sqrt(value * (1 - value) / size + (t / (2 * size)) ** 2) / (1 + t**2 / size)
    return float(np.clip(middle - half, 0, value)), float(np.clip(middle + half, value, 1))


def _figures(scores: object, *names: str) -> dict[str, float]:
    return {name: getattr(scores, name) for name in names}

"""How well a detector tells anomalies from normal samples: the scores, in words and as a plot."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.plotting import figure, label
from nplayers.reports import percent, table

from .scores import Evaluation, finite, ratio, wilson, worded, worded_interval

# With more classes than this, a plot pools the anomalous ones.
_MAX_PLOTTED = 8


@dataclass(frozen=True, eq=False)
class AnomalyEvaluation:
    """A detector's score for each sample. The first `normal` of the `classes` are the normal ones.

    A figure is NaN where the data lacks the normal or the anomalous samples that it needs.
    """

    scores: Array = field(repr=False)
    threshold: float
    labels: Array = field(repr=False)
    classes: list[str]
    normal: int
    groups: Array | None = field(default=None, repr=False)

    @property
    def anomalous(self) -> Array:
        """Which samples are of another class than the normal ones."""
        return self.labels >= self.normal

    @property
    def flagged(self) -> Array:
        """Which samples score above the threshold."""
        return self.scores > self.threshold

    @property
    def auc(self) -> float:
        """The area under the ROC curve: how often an anomaly scores higher than a normal sample."""
        return self._auc(self.anomalous)

    @property
    def caught(self) -> float:
        """The fraction of the anomalies that are flagged."""
        return self._flagged_of(self.anomalous)

    @property
    def false_alarms(self) -> float:
        """The fraction of the normal samples that are flagged."""
        return self._flagged_of(~self.anomalous)

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval of the false alarms, over the groups if there are any."""
        normal = ~self.anomalous
        groups = None if self.groups is None else self.groups[normal]
        if (normal.sum() if groups is None else len(np.unique(groups))) < 2:
            return math.nan, math.nan
        return wilson(self.flagged[normal], np.ones(normal.sum()), groups)

    @property
    def loss(self) -> float:
        """The mean score of the normal samples."""
        return float(ratio(self.scores[~self.anomalous].sum(), (~self.anomalous).sum()))

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for the whole set, by name."""
        return {"auc": self.auc, "caught": self.caught, "false_alarms": self.false_alarms}

    @property
    def by_class(self) -> list[dict[str, Any]]:
        """For each class with samples: their number, the fraction flagged, and an anomaly's AUC."""
        return [
            {
                "class": self.classes[number],
                "normal": number < self.normal,
                "samples": int((own := self.labels == number).sum()),
                "flagged": self._flagged_of(own),
                "auc": None if number < self.normal else finite(self._auc(own)),
            }
            for number in np.unique(self.labels).tolist()
        ]

    def to_json(self) -> dict[str, Any]:
        """The figures as plain data, with None for NaN."""
        return {key: finite(value) for key, value in self.metrics.items()} | {
            "false_alarms_interval": list(map(finite, self.interval)),
            "classes": self.by_class,
        }

    def _flagged_of(self, chosen: Array) -> float:
        return float(ratio(self.flagged[chosen].sum(), chosen.sum()))

    def _auc(self, anomalies: Array) -> float:
        compared = anomalies | ~self.anomalous
        labels = anomalies[compared].astype(np.int64)
        return Evaluation(math.nan, labels, labels, 2, self.scores[compared]).auc


def in_words(scores: AnomalyEvaluation, rate: float | None) -> str:
    """The figures in a sentence. `rate` is the one that the threshold was set for."""
    anomalies = int(scores.anomalous.sum())
    caught = f"caught {scores.caught:.2%} of {anomalies:,} anomalies"
    if anomalies == len(scores.labels):
        return f"{caught}; there are no normal samples, so no AUC and no false alarms"
    alarms = (
        f"{worded('false_alarms', scores.false_alarms)} on {len(scores.labels) - anomalies:,} "
        f"normal samples{worded_interval('false_alarms', scores.interval)}, with the threshold set "
        f"for {100 * (rate or 0):.3g}%"
    )
    if not anomalies:
        return f"{alarms}; there are no labeled anomalies, so no AUC"
    return f"{worded('auc', scores.auc)}; {caught}; {alarms}"


def class_table(scores: AnomalyEvaluation) -> str:
    """`by_class` as a Markdown table."""
    rows = [
        [
            each["class"],
            "yes" if each["normal"] else "no",
            str(each["samples"]),
            percent(each["flagged"]),
            "" if each["auc"] is None else f"{each['auc']:.4f}",
        ]
        for each in scores.by_class
    ]
    return table(["Class", "Normal", "Samples", "Flagged %", "AUC"], rows)


def plot_scores(scores: AnomalyEvaluation, title: str, path: Path) -> None:
    """For each class, the fraction of its samples that each threshold would flag."""
    parts = {scores.classes[n]: scores.labels == n for n in np.unique(scores.labels)}
    if len(parts) > _MAX_PLOTTED:
        parts = {"normal": ~scores.anomalous, "anomalies": scores.anomalous}
    with figure(path) as (fig, axes):
        axes.set_xscale("symlog", linthresh=2)
        for name, chosen in parts.items():
            values = np.sort(scores.scores[chosen])
            above = np.linspace(100, 0, len(values) + 1)
            axes.step(np.r_[values[:1], values], above, where="post", label=label(name, 24))
        axes.axvline(scores.threshold, color="gray", ls=":", label="threshold")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="score", ylabel="samples with a higher score (%)")
        axes.set_title(label(title))
        fig.legend(loc="outside right center")

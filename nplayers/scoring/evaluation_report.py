"""An artifact's scores on data files, as a table, JSON and a plot."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.artifact import Program
from nplayers.autograd.backend import Array
from nplayers.plotting import figure, label, optional_plots
from nplayers.reports import Report, markdown, name_outputs, percent, relative, table
from nplayers.training.evaluation import evaluate
from nplayers.training.metrics.anomalies import (
    AnomalyEvaluation,
    class_table,
    in_words,
    plot_scores,
)
from nplayers.training.metrics.scores import (
    Evaluation,
    MultilabelEvaluation,
    Scores,
    SegmentationEvaluation,
    baseline,
    beside_baseline,
    finite,
    is_unbalanced,
    metric_name,
    worded,
    worded_interval,
)

from .held_out import (
    Source,
    load_split,
)

# With more classes than these, counts and then names are too small to read.
_MAX_COUNTED, _MAX_NAMED = 20, 100
# With more classes than these, the matrix would outweigh the model and the data.
_MAX_CONFUSED = 2000


def report_evaluation(
    program: Program, path: Path, source: Source, out: Path, batch_size: int = 128
) -> None:
    """Score the artifact that `path` holds, and report on it as `nplayers evaluate` does."""
    info = program.trained_on
    files = Report(out, "evaluation", ["scores" if info.task == "anomaly" else "confusion"], [path])
    files.paths()
    source, data = load_split(source, program, path)
    scores = evaluate(program, data, batch_size)
    if isinstance(scores, AnomalyEvaluation):
        report_detection(scores, info.false_alarms, data.name, source.split, files)
        return
    counts, columns = _by_output(scores)
    classes = name_outputs(data.classes, len(counts) if counts is not None else 0)
    (key, value), *others = scores.metrics.items()
    score, constant = worded(key, value), baseline(data)
    headline = (
        f"{score[0].upper()}{score[1:]} on {len(data):,} {'generated ' * data.generated}samples "
        f"of {data.name}, split {source.split}"
    )
    if isinstance(scores, Evaluation):
        present = np.count_nonzero(scores.class_counts)
        unbalanced = is_unbalanced(scores.majority_share, int(present))
        shown = ["auc", *["balanced_accuracy"] * unbalanced]
        others = [pair for pair in others if pair[0] in shown and math.isfinite(pair[1])]
    figures = ", ".join([f"loss {scores.loss:.4f}", *(worded(*pair) for pair in others)])
    records, listing = _listing(classes, counts, columns)
    report: dict[str, Any] = {
        "model": relative(path),
        "dataset": data.name,
        "task": data.task,
        "split": source.split,
        "generated_data": data.generated,
        "samples": len(data),
        "skipped": list(map(relative, data.skipped)),
        **{name: finite(figure) for name, figure in scores.metrics.items()},
        "interval": list(map(finite, scores.interval)),
        "baseline": finite(constant),
        "loss": finite(scores.loss),
        "targets" if counts is None else "classes": records,
    }
    confusion = None
    if isinstance(scores, Evaluation):
        confusion = scores.confusion if len(scores.class_counts) <= _MAX_CONFUSED else None
        report["confusion"] = None if confusion is None else confusion.tolist()
    interval = worded_interval(key, scores.interval)
    paragraphs = [
        markdown(f"{headline}{interval}; {figures}; {beside_baseline(key, value, constant)}."),
        markdown(f"Model: {report['model']}"),
        listing,
    ]
    with files.publishing(paragraphs, report) as (plot,), optional_plots():
        if confusion is not None:
            _plot(confusion, classes[: len(confusion)], headline, plot)


def report_detection(
    scores: AnomalyEvaluation, rate: float | None, dataset: str, split: str | None, files: Report
) -> None:
    """Print and save what `nplayers evaluate` says of a detector."""
    report: dict[str, Any] = {
        "model": relative(files.models[0]),
        "dataset": dataset,
        "task": "anomaly",
        "split": split,
        "generated_data": False,
        "samples": len(scores.labels),
        "threshold": scores.threshold,
        **scores.to_json(),
    }
    title = f"{dataset}, split {split}"
    paragraphs = [
        markdown(f"{title}: {in_words(scores, rate)}."),
        markdown(f"Model: {report['model']}, whose threshold is {scores.threshold:g}"),
        class_table(scores),
    ]
    with files.publishing(paragraphs, report) as (plot,), optional_plots():
        plot_scores(scores, title, plot)


def _by_output(scores: Scores) -> tuple[Array | None, dict[str, Array]]:
    """Each class's samples, or None for a regression; and each output's metrics."""
    if isinstance(scores, Evaluation):
        return scores.class_counts, {"accuracy": scores.class_accuracy}
    if isinstance(scores, MultilabelEvaluation):
        return scores.class_counts, {"f1": scores.class_f1}
    if isinstance(scores, SegmentationEvaluation):
        return scores.class_counts, {"iou": scores.class_iou}
    return None, {"rmse": scores.target_rmse, "mae": scores.target_mae, "r2": scores.target_r2}


def _listing(
    names: list[str], counts: Array | None, columns: dict[str, Array]
) -> tuple[list[dict[str, Any]], str]:
    """The outputs' metrics, for JSON and as a table. The table leaves out empty classes."""
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    figures = [dict(zip(columns, map(finite, row), strict=True)) for row in values]
    titles = [(title := metric_name(key))[0].upper() + title[1:] for key in columns]
    if counts is None:
        records = [{"target": n} | f for n, f in zip(names, figures, strict=True)]
        rows = [
            [name, *("undefined" if x is None else f"{x:.4g}" for x in own.values())]
            for name, own in zip(names, figures, strict=True)
        ]
        return records, table(["Target", *titles], rows)
    classes = list(zip(names, counts.tolist(), figures, strict=False))
    rows = [[name, str(n), *map(percent, own.values())] for name, n, own in classes if n]
    unit = "pixels" if "iou" in columns else "samples"
    records = [{"class": name, unit: n} | own for name, n, own in classes]
    return records, table(["Class", unit.title(), *(f"{title} %" for title in titles)], rows)


def _plot(confusion: Array, classes: list[str], title: str, path: Path) -> None:
    count = len(classes)
    percentages = 100 * confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    side = min(4.5 + 0.25 * count, 14)
    with figure(path, figsize=(side + 1, side)) as (fig, axes):
        image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        fig.colorbar(image, shrink=0.7, label="% of the true class")
        fig.suptitle(label(title), size="medium", wrap=True)
        axes.set(xlabel="predicted class", ylabel="true class")
        axes.grid(False)
        if count <= _MAX_NAMED:
            names, size = [label(name, 24) for name in classes], min(10, 700 / count)
            axes.set_xticks(range(count), names, rotation=90, size=size)
            axes.set_yticks(range(count), names, size=size)
        if count <= _MAX_COUNTED:
            for true, predicted in np.argwhere(confusion):
                color = "white" if percentages[true, predicted] > 55 else "black"
                cell = confusion[true, predicted]
                axes.text(predicted, true, cell, ha="center", va="center", color=color, size=8)

"""Score an artifact on labelled data, as a whole and for each class or target.

Prints the scores, and writes evaluation.md, evaluation.json and, for a classifier, confusion.png
into --out; a second model there gets evaluation-2.md and so on. Data is prepared and divided as in
training, and classes are matched by name.

examples:
  nplayers evaluate run/model.h5 --dataset cifar10 --data data
  nplayers evaluate run/model.h5 --dataset folder --data new-photos --split all
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.files import printable
from nplayers.plotting import figure, label, optional_plots
from nplayers.reports import Report, markdown, percent, relative, table
from nplayers.training import Evaluation, MultilabelEvaluation, evaluate
from nplayers.training.metrics import Scores, baseline, beside_baseline, metric_name, worded
from nplayers.training.report import finite, is_unbalanced

from .arguments import add_data_arguments, add_device_argument, load_program, name_outputs, positive
from .scoring import load_split

# With more classes than these, counts and then names are too small to read.
_MAX_COUNTED, _MAX_NAMED = 20, 100
# With more classes than these, the matrix would outweigh the model and the data.
_MAX_CONFUSED = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="an artifact")
    add_data_arguments(parser)
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "all"),
        help="(default: test, or else val; all of a folder that is itself named for a split)",
    )
    parser.add_argument(
        "--out", type=Path, default="evaluation", metavar="DIR", help="(default: evaluation)"
    )
    parser.add_argument(
        "--batch-size", type=positive, default=128, metavar="N", help="(default: 128)"
    )
    add_device_argument(parser, artifacts=True)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load_program(args.model, args)
    files = Report(args.out, "evaluation", ["confusion"], [args.model])
    files.paths()
    split, data = load_split(args, program, args.model)
    scores = evaluate(program, data, args.batch_size)
    counts, columns = _by_output(scores)
    classes = name_outputs(data.classes, len(counts) if counts is not None else 0)
    (key, value), *others = scores.metrics.items()
    score, constant = worded(key, value), baseline(data)
    headline = (
        f"{score[0].upper()}{score[1:]} on {len(data):,} {'generated ' * data.generated}samples "
        f"of {data.name}, split {split}"
    )
    if isinstance(scores, Evaluation):
        present = np.count_nonzero(scores.class_counts)
        unbalanced = is_unbalanced(scores.majority_share, int(present))
        others = [pair for pair in others if unbalanced and pair[0] != "majority_share"]
    figures = ", ".join([f"loss {scores.loss:.4f}", *(worded(*pair) for pair in others)])
    records, listing = _listing(classes, counts, columns)
    report: dict[str, Any] = {
        "model": relative(args.model),
        "dataset": data.name,
        "task": data.task,
        "split": split,
        "generated_data": data.generated,
        "samples": len(data),
        "skipped": list(map(relative, data.skipped)),
        **{name: finite(figure) for name, figure in scores.metrics.items()},
        "baseline": finite(constant),
        "loss": finite(scores.loss),
        "targets" if counts is None else "classes": records,
    }
    confusion = None
    if isinstance(scores, Evaluation):
        confusion = scores.confusion if len(scores.class_counts) <= _MAX_CONFUSED else None
        report["confusion"] = None if confusion is None else confusion.tolist()
    paragraphs = [
        markdown(f"{headline}; {figures}; {beside_baseline(key, value, constant)}."),
        markdown(f"Model: {report['model']}"),
        listing,
    ]
    with files.publishing(paragraphs, report) as (plot,), optional_plots():
        if confusion is not None:
            _plot(confusion, classes[: len(confusion)], headline, plot)
            print(f"\nThe confusion matrix is in {printable(plot)}")


def _by_output(scores: Scores) -> tuple[Array | None, dict[str, Array]]:
    """Each class's samples, or None for a regression; and each output's metrics."""
    if isinstance(scores, Evaluation):
        return scores.class_counts, {"accuracy": scores.class_accuracy}
    if isinstance(scores, MultilabelEvaluation):
        return scores.class_counts, {"f1": scores.class_f1}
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
    records = [{"class": name, "samples": n} | own for name, n, own in classes]
    return records, table(["Class", "Samples", *(f"{title} %" for title in titles)], rows)


def _plot(confusion: Array, classes: list[str], title: str, path: Path) -> None:
    count = len(classes)
    shares = 100 * confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    side = min(4.5 + 0.25 * count, 14)
    with figure(path, figsize=(side + 1, side)) as (fig, axes):
        picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        fig.colorbar(picture, shrink=0.7, label="% of the true class")
        fig.suptitle(label(title), size="medium", wrap=True)
        axes.set(xlabel="predicted class", ylabel="true class")
        axes.grid(False)
        if count <= _MAX_NAMED:
            names, size = [label(name, 24) for name in classes], min(10, 700 / count)
            axes.set_xticks(range(count), names, rotation=90, size=size)
            axes.set_yticks(range(count), names, size=size)
        if count <= _MAX_COUNTED:
            for true, predicted in np.argwhere(confusion):
                colour = "white" if shares[true, predicted] > 55 else "black"
                cell = confusion[true, predicted]
                axes.text(predicted, true, cell, ha="center", va="center", color=colour, size=8)

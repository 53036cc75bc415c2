"""Score an artifact on labelled data: accuracy, accuracy by class, and the confusion matrix.

Prints the scores, and writes evaluation.md, evaluation.json and confusion.png into --out. Images
are prepared as in training, and classes are matched by name.

examples:
  nplayers evaluate run/model.h5 --dataset cifar10 --data data
  nplayers evaluate run/model.h5 --dataset folder --data new-photos --split all
"""

import argparse
import math
from pathlib import Path

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.plotting import figure, optional_plots
from nplayers.reports import percent, publish, table
from nplayers.runtime import load
from nplayers.training import evaluate

from .arguments import add_data_arguments, add_device_argument, load_split, name_outputs, positive

# With more classes than these, counts and then names are too small to read.
_MAX_COUNTED, _MAX_NAMED = 20, 100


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
    add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load(args.model, device=args.device)
    split, data = load_split(args, program)
    scores = evaluate(program, data, args.batch_size)
    classes = name_outputs(data.classes, len(scores.confusion))
    counts = scores.confusion.sum(axis=1).tolist()
    accuracies = [None if math.isnan(share) else share for share in scores.class_accuracy.tolist()]
    by_class = list(zip(classes, counts, accuracies, strict=False))
    headline = (
        f"Accuracy {scores.accuracy:.2%} on {len(data):,} {'generated ' * data.generated}samples "
        f"of {data.name}, split {split}"
    )
    rows = [(name, str(count), percent(share)) for name, count, share in by_class if count]
    report = {
        "model": str(args.model),
        "dataset": data.name,
        "split": split,
        "generated_data": data.generated,
        "samples": len(data),
        "skipped": data.skipped,
        "accuracy": scores.accuracy,
        "loss": scores.loss,
        "classes": [{"class": n, "samples": c, "accuracy": a} for n, c, a in by_class],
        "confusion": scores.confusion.tolist(),
    }
    paragraphs = [
        f"{headline}; loss {scores.loss:.4f}.",
        table(("Class", "Samples", "Accuracy %"), rows),
    ]
    publish(args.out / "evaluation", paragraphs, report)
    with optional_plots():
        _plot(scores.confusion, classes[: len(counts)], headline, args.out / "confusion.png")
        print(f"\nThe confusion matrix is in {args.out / 'confusion.png'}")


def _plot(confusion: Array, classes: list[str], title: str, path: Path) -> None:
    count = len(classes)
    shares = 100 * confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    side = min(4.5 + 0.25 * count, 14)
    with figure(path, figsize=(side + 1, side)) as (fig, axes):
        picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        fig.colorbar(picture, shrink=0.7, label="% of the true class")
        fig.suptitle(title, size="medium", wrap=True, parse_math=False)
        axes.set(xlabel="predicted class", ylabel="true class")
        axes.grid(False)
        if count <= _MAX_NAMED:
            names = [name if len(name) <= 24 else name[:23] + "…" for name in classes]
            style = {"size": min(10, 700 / count), "parse_math": False}
            axes.set_xticks(range(count), names, rotation=90, **style)
            axes.set_yticks(range(count), names, **style)
        if count <= _MAX_COUNTED:
            for true, predicted in np.argwhere(confusion):
                colour = "white" if shares[true, predicted] > 55 else "black"
                cell = confusion[true, predicted]
                axes.text(predicted, true, cell, ha="center", va="center", color=colour, size=8)

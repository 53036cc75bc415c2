"""Rerun figure 7 and table 5 of the tensor-neuron paper, and redraw its figures 1, 5 and 6.

Trains a tensor network and a plain one alike on MNIST, at three widths each, with shifts of up to
2 pixels. Then plots accuracy against parameters: the paper's points as published, and these runs
and any given with --metrics as measured. After a stop, the same command continues.
"""

import csv
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import reproduction

from nplayers.plotting import figure, name_points, optional_plots
from nplayers.reports import publish, table

NETWORKS = reproduction.mnist_networks(
    "tcnn-7k", "tcnn-22k", "tcnn-47k", "cnn-7k", "cnn-22k", "cnn-47k"
)
# Tables 2 and 5 of Chen and Crandall. Our copy garbles three Tiny ImageNet rows:
# convnext_small is left out, and the sizes of resnet18 and mobilenet_v3_small come from their
# stated ratios to tcnn2's.
PUBLISHED = Path(__file__).with_name("published_accuracy.csv")
TITLES = {
    "cifar10": "CIFAR-10 (figure 1)",
    "cifar100": "CIFAR-100 (figure 5)",
    "tiny-imagenet": "Tiny ImageNet (figure 6)",
    "mnist": "MNIST (figure 7, table 5)",
}


class Point(NamedTuple):
    """A network's size, and its accuracy in per cent, "published" or "measured"."""

    dataset: str
    model: str
    parameters: int
    accuracy: float
    source: str


def published() -> list[Point]:
    """The paper's points."""
    _, *rows = csv.reader(PUBLISHED.read_text(encoding="utf-8").splitlines())
    return [Point(d, m, int(float(size)), float(a), "published") for d, m, size, a in rows]


def measured(name: str, metrics: Mapping[str, Any]) -> Point:
    """The point of one of our runs."""
    if metrics.get("test_accuracy") is None:
        raise ValueError(f"the metrics of {name} hold no test accuracy")
    accuracy = round(100 * metrics["test_accuracy"], 6)
    return Point(metrics["dataset"], name, metrics["parameters"], accuracy, "measured")


def plot(path: Path, points: list[Point]) -> None:
    """Accuracy against parameters, on one data set."""
    with figure(path, figsize=(9, 5.5)) as (fig, axes):
        for source, marker in ("published", "o"), ("measured", "D"):
            for tensor, kind, colour in (True, "tensor", "C1"), (False, "other", "C0"):
                group = [
                    p for p in points if (p.source, "tcnn" in p.model.lower()) == (source, tensor)
                ]
                if group:
                    face = colour if source == "measured" else "white"
                    places = [p.parameters for p in group], [p.accuracy for p in group]
                    axes.plot(*places, marker, c=colour, mfc=face, ms=6, label=f"{kind}, {source}")
        title = TITLES.get(points[0].dataset, points[0].dataset)
        axes.set(title=title, xscale="log", xlabel="Parameters", ylabel="Accuracy (%)")
        axes.margins(0.1)
        fig.legend(loc="outside lower center", ncols=4)
        name_points(axes, [(p.model, p.parameters, p.accuracy) for p in points], size=7)


def main() -> None:
    """Train, tabulate and plot."""
    parser = reproduction.make_parser(__doc__, NETWORKS, "runs/efficiency")
    parser.add_argument(
        "--metrics",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="other runs' metrics.json",
    )
    args = parser.parse_args()
    others = [json.loads(path.read_bytes()) for path in args.metrics]
    points = [measured(metrics.get("model", "a run"), metrics) for metrics in others]
    runs = reproduction.train(args, NETWORKS, **reproduction.mnist_recipe(crop=2))
    if args.only:
        return

    points += [measured(name, metrics) for name, metrics in runs.items()] + published()
    points.sort(key=lambda point: point.parameters)
    names = dict.fromkeys([*TITLES, *(point.dataset for point in points)])
    panels = {name: [p for p in points if p.dataset == name] for name in names}
    paragraphs = reproduction.training_table(runs)
    for name, panel in panels.items():
        rows = [
            [p.model, f"{p.parameters:,}", f"{p.accuracy:.2f}", f"{100 - p.accuracy:.2f}", p.source]
            for p in panel
        ]
        header = ["Network", "Parameters", "Accuracy (%)", "Error (%)", "Source"]
        paragraphs += [f"{TITLES.get(name, name)}:", table(header, rows)]
    data = {"runs": reproduction.outline(runs), "points": [point._asdict() for point in points]}
    publish(args.out / "efficiency", paragraphs, data)
    with optional_plots():
        for name, panel in panels.items():
            plot(args.out / f"efficiency-{name}.png", panel)


if __name__ == "__main__":
    reproduction.run(main)

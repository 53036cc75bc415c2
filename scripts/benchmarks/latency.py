"""Accuracy against the latency of one sample: our runs compiled, and ONNX files in ONNX Runtime.

All take turns on one thread, called from Python. Run it on an idle machine.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from benchmarking.onnx_peer import with_batch
from benchmarking.presets import random_images
from benchmarking.report import Report, make_parser
from benchmarking.timing import Sides, add_timing_arguments
from benchmarking.workloads import ArtifactInference, OnnxInference, Workload

import nplayers as nl
from nplayers.cli.errors import exit_status
from nplayers.plotting import figure, name_points

OURS, PEER = "nplayers, compiled", "ONNX Runtime"


class Point(NamedTuple):
    """A model's accuracy in per cent, and its latency in a runtime."""

    model: str
    runtime: str
    accuracy: float
    ms: float


def main() -> None:
    """Time, report and plot."""
    args = parse_arguments()
    models = {run.name: (OURS, *our_run(run)) for run in args.runs}
    models |= {name: (PEER, float(accuracy), onnx_file(file)) for name, file, accuracy in args.peer}
    if len(models) < len(args.runs) + len(args.peer):
        raise ValueError("two models have the same name: a run's is that of its folder")
    report = Report(args.out, "latency")
    with Sides(args.rounds, args.seconds) as sides:
        timed = sides.compare({name: workload for name, (*_, workload) in models.items()})
    points = [Point(name, *models[name][:2], timed[name].ms) for name in models]

    report.table("One sample on one thread")
    for model, runtime, accuracy, ms in sorted(points, key=lambda point: point.ms):
        cells = {"Model": model, "Runtime": runtime, "Accuracy (%)": f"{accuracy:.2f}", "ms": ms}
        report.row(cells, seconds=timed[model].seconds)
    for peer in (point for point in points if point.runtime == PEER):
        report.note(verdict(peer, [point for point in points if point.runtime == OURS]))
    plot(report.path.with_suffix(".png"), points, args.title)


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, help="folders that `nplayers train` wrote")
    add(
        "--peer",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "FILE", "ACCURACY"),
        help="an ONNX file, and its accuracy in per cent on the same test set; may be repeated",
    )
    add("--title", default="CIFAR-10", help="of the plot")
    add_timing_arguments(parser, rounds=15, seconds=0.1)
    return parser.parse_args()


def our_run(folder: Path) -> tuple[float, Workload]:
    """The accuracy of a run's artifact, and a call of it."""
    accuracy = json.loads((folder / "metrics.json").read_bytes()).get("test_accuracy")
    if accuracy is None:
        raise ValueError(f"the metrics of {folder} hold no test accuracy")
    path = folder / "model.h5"
    inputs = random_images(1, nl.load(path).input_shape)
    return 100 * accuracy, ArtifactInference(path=path, compiled=True, inputs=inputs, threads=1)


def onnx_file(path: str) -> Workload:
    """A call of the file as it is, but for a fixed batch size."""
    inputs = random_images(1, nl.from_onnx(path).input_shape)
    return OnnxInference(graph=with_batch(Path(path), 1), inputs=inputs, threads=1)


def verdict(peer: Point, ours: list[Point]) -> str:
    """How the quickest of ours that is at least as accurate compares with `peer`."""
    rivals = [point for point in ours if point.accuracy >= peer.accuracy]
    if not rivals:
        return f"None of ours is as accurate as {peer.model}."
    best = min(rivals, key=lambda point: point.ms)
    return (
        f"{best.model} is as accurate as {peer.model}, at {peer.ms / best.ms:.2f} times its speed."
    )


def plot(path: Path, points: list[Point], title: str) -> None:
    """Each model as a named point, with latency on a logarithmic axis."""
    with figure(path, figsize=(7.5, 4.2)) as (_, axes):
        for runtime, marker in (OURS, "o"), (PEER, "s"):
            if own := [point for point in points if point.runtime == runtime]:
                places = [point.ms for point in own], [point.accuracy for point in own]
                axes.plot(*places, marker, ms=7, label=runtime)
        axes.set(title=title, xscale="log", ylabel="Test accuracy (%)")
        axes.set_xlabel("Latency of one sample on one thread (ms)")
        axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.margins(0.12)
        axes.legend(loc="lower right", frameon=True)
        name_points(axes, [(point.model, point.ms, point.accuracy) for point in points], size=9)


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

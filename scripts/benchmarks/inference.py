"""Time folded models at inference. Run it on an idle machine.

Part "onnx" sets them beside ONNX Runtime on the matching ReLU network, with the accuracy of those
that come from checkpoints. Part "strategies" sets "auto" beside the other two strategies, in
time and in the memory of compact C. Part "bare" starts them under an interpreter that has only
numpy and h5py.
"""

import argparse
import functools
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from benchmarking import onnx_peer
from benchmarking.presets import SPEC_HELP, build_preset, random_images
from benchmarking.report import Report, make_parser
from benchmarking.timing import Sides, add_timing_arguments
from benchmarking.workloads import ArtifactInference, OnnxInference

from nplayers import datasets
from nplayers.artifact import load
from nplayers.autograd import no_grad
from nplayers.autograd.backend import Shape
from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.export import c_memory
from nplayers.folding import fold
from nplayers.folding.pipeline import STRATEGIES
from nplayers.layers import Module
from nplayers.runtime.primitive import as_floats
from nplayers.training import load_checkpoint, read_checkpoint

PARTS = ["onnx", "strategies", "bare"]
MODELS = ["base-respro", "lenet-cl", "dk-cl:depth=8", "dk-cl:depth=8:alpha=1.0"]
STRATEGY_MODELS = ["base-respro", "lenet-cl", "dk-cl:depth=1", "dk-cl", "base-relu", "tcnn-mnist"]


@dataclass
class Subject:
    """A model and a folder for its artifacts, each of which is folded when first asked for."""

    name: str
    model: Module
    shape: Shape
    folder: Path
    trained: bool = False

    def artifact(self, strategy: str, batch_size: int) -> Path:
        path = self.folder / f"{strategy}-{batch_size}.h5"
        if not path.exists():
            fold(self.model, self.shape, strategy=strategy, batch_size=batch_size).save(path)
        return path

    def workload(self, strategy: str, batch_size: int) -> ArtifactInference:
        inputs = random_images(batch_size, self.shape)
        return ArtifactInference(path=self.artifact(strategy, batch_size), inputs=inputs)


def main() -> None:
    """Run the parts that were asked for."""
    args = parse_arguments()
    test = datasets.load("cifar10", root=args.data, split="test") if args.checkpoints else None
    report = Report(args.out, "inference")
    with tempfile.TemporaryDirectory() as root, Sides(args.rounds, args.seconds) as sides:

        @functools.cache
        def preset(spec: str) -> Subject:
            return Subject(spec, *build_preset(spec), Path(tempfile.mkdtemp(dir=root)))

        def checkpoint(path: Path) -> Subject:
            model, shape = load_checkpoint(path), read_checkpoint(path).input_shape
            return Subject(str(path), model, shape, Path(tempfile.mkdtemp(dir=root)), trained=True)

        subjects = [*map(preset, args.models), *map(checkpoint, args.checkpoints)]
        if "onnx" in args.parts:
            report.table("Folded, beside ONNX Runtime on the matching ReLU network")
            for subject in subjects:
                row = beside_onnx(subject, sides, args.batch_sizes, args.compiled)
                report.row(row | score(subject, test, args.batch_sizes[0], args.test_images))
        if "strategies" in args.parts:
            report.table("Strategies, each planned for the batch that it runs")
            for spec in args.strategy_models:
                for batch_size in args.batch_sizes:
                    report.row(strategies(preset(spec), sides, batch_size, args.compiled))
        if "bare" in args.parts and args.bare_python:
            cold_starts(subjects, args.bare_python, report)


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    add("--models", nargs="*", default=MODELS, help=f"for onnx and bare: {SPEC_HELP}")
    add("--strategy-models", nargs="*", default=STRATEGY_MODELS, help="the same, for strategies")
    add("--checkpoints", nargs="*", type=Path, default=[], help="models trained on CIFAR-10")
    add("--data", type=Path, help="CIFAR-10's folder, for the checkpoints")
    add("--test-images", type=positive, default=10_000, help="how many of its test images to score")
    add("--batch-sizes", type=positive, nargs="+", default=[64, 1], help="the first is also scored")
    add("--compiled", action="store_true", help="also time compile()")
    add("--bare-python", type=Path, help="an interpreter for part bare, which is skipped without")
    add_timing_arguments(parser, rounds=5, seconds=0.1)
    return parser.parse_args()


def beside_onnx(
    subject: Subject, sides: Sides, batch_sizes: list[int], compiled: bool
) -> dict[str, Any]:
    """A row with the folded model's time and its ReLU twin's, at each batch size."""
    row: dict[str, Any] = {"Model": subject.name}
    twin = onnx_peer.relu_twin(subject.model)
    for batch_size in batch_sizes:
        folded = subject.workload("auto", batch_size)
        graph = onnx_peer.build(twin, folded.inputs.shape)
        workloads = {"auto": folded, "onnx": OnnxInference(graph=graph, inputs=folded.inputs)}
        workloads |= {"compiled": replace(folded, compiled=True)} if compiled else {}
        ours, theirs, *in_c = sides.compare(workloads).values()
        row[f"Batch {batch_size}: folded ms"] = ours.ms
        row[f"Batch {batch_size}: ONNX Runtime ms"] = theirs.ms
        row[f"Batch {batch_size}: speed"] = theirs.ms / ours.ms
        for side in in_c:
            row[f"Batch {batch_size}: compiled ms"] = side.ms
            row[f"Batch {batch_size}: compiled speed"] = theirs.ms / side.ms
    return row


def score(
    subject: Subject, test: datasets.Dataset | None, batch_size: int, count: int
) -> dict[str, Any]:
    """The folded model's accuracy, and how many of its predictions are the unfolded model's."""
    if test is None or not subject.trained:
        return {"Accuracy": None, "Same as unfolded": None}
    images, labels = test.images[:count], test.labels[:count]
    folded = load(subject.artifact("auto", batch_size))(images).argmax(1)
    batches = (images[start : start + 100] for start in range(0, len(images), 100))
    with no_grad():
        logits = [subject.model(as_floats(x, np.float32)).numpy() for x in batches]
    same = np.count_nonzero(folded == np.concatenate(logits).argmax(1))
    return {
        "Accuracy": f"{np.mean(folded == labels):.1%}",
        "Same as unfolded": f"{same:,} of {len(images):,}",
    }


def strategies(subject: Subject, sides: Sides, batch_size: int, compiled: bool) -> dict[str, Any]:
    """A row with each strategy's time, and what it takes of a microcontroller."""

    def columns(title: str, unit: str, costs: dict[str, float]) -> dict[str, float]:
        ratio = costs["auto"] / min(costs["collapse"], costs["layers"])
        cells = {f"{title}{name} {unit}": cost for name, cost in costs.items()}
        return cells | {f"{title}auto over the better": ratio}

    row: dict[str, Any] = {"Model": subject.name, "Batch": batch_size}
    for title, in_c in ({"": False} | ({"Compiled: ": True} if compiled else {})).items():
        workloads = {n: replace(subject.workload(n, batch_size), compiled=in_c) for n in STRATEGIES}
        row |= columns(title, "ms", {n: side.ms for n, side in sides.compare(workloads).items()})
    sizes = {name: c_memory(load(subject.artifact(name, batch_size))) for name in STRATEGIES}
    for place, title in enumerate(("Flash: ", "RAM: ")):
        row |= columns(title, "kB", {name: size[place] / 1e3 for name, size in sizes.items()})
    return row


def cold_starts(subjects: list[Subject], python: Path, report: Report) -> None:
    """Add a table of each artifact's start under the interpreter `python`."""
    report.table("A cold start at batch 1, in a bare environment")
    # The interpreter takes nplayers and the probe from this checkout.
    scripts = Path(__file__).resolve().parent
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (scripts, scripts.parents[1])))
    }
    packages = set()
    for subject in subjects:
        path = subject.artifact("auto", 1)
        command = [str(python), "-m", "benchmarking.cold_start", str(path)]
        found = json.loads(subprocess.check_output(command, env=environment))
        report.row({"Model": subject.name, "File MB": path.stat().st_size / 1e6} | found["row"])
        packages.update(found["packages"])
    report.note(f"Installed there: {', '.join(sorted(packages))}.")


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

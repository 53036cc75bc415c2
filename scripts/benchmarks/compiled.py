"""Time compiled artifacts beside ONNX Runtime, on the same function. Run it on an idle machine.

A model is a preset, which ONNX Runtime gets as our export, or an ONNX file, which it gets as it
is. Both sides are called from Python, with the same number of threads and a fixed batch size.
"""

import argparse
import dataclasses
import importlib.metadata
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarking.onnx_peer import with_batch
from benchmarking.presets import SPEC_HELP, build_preset, random_images, relative_error
from benchmarking.report import Report, make_parser
from benchmarking.timing import MEMORY_NOTE, Sides, add_timing_arguments
from benchmarking.workloads import ArtifactInference, OnnxInference, Workload

import nplayers as nl
from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.training import read_checkpoint

MODELS = ["lenet", "resnet8", "resnet20", "resnet18", "lenet-cl", "dk-cl:depth=8", "tcnn-mini"]


def main() -> None:
    """One row for each model."""
    args = parse_arguments()
    report = Report(args.out, "compiled")
    report.table(f"A batch of {args.batch_size} on {args.threads} thread(s)")
    with tempfile.TemporaryDirectory() as folder, Sides(args.rounds, args.seconds) as sides:
        if not args.keep_cache:
            os.environ["NPLAYERS_CACHE"] = folder  # So that each model is really built.
        for model in args.models:
            report.row(measure(model, Path(folder), sides, args))
    report.note(MEMORY_NOTE)
    sizes = (f"{name} {megabytes(name):.0f} MB" for name in ("numpy", "h5py", "onnxruntime"))
    report.note(f"Installed: {', '.join(sizes)}.")


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help=f"ONNX files, checkpoints, or {SPEC_HELP}")
    add("--batch-size", type=positive, default=1, help="samples in a call")
    add("--threads", type=positive, default=1, help="for each side")
    add("--no-numpy", action="store_true", help="leave out the artifact as NumPy runs it")
    add("--keep-cache", action="store_true", help="use libraries that were built before")
    add_timing_arguments(parser, rounds=5, seconds=0.1)
    return parser.parse_args()


def measure(name: str, folder: Path, sides: Sides, args: argparse.Namespace) -> dict[str, Any]:
    """The model's row."""
    program, graph = both_forms(name, folder)
    program.save(folder / "model.h5")
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        program.compile()
        seconds.append(time.perf_counter() - start)
    given = {"inputs": random_images(args.batch_size, program.input_shape), "threads": args.threads}
    plain = ArtifactInference(path=folder / "model.h5", **given)
    workloads: dict[str, Workload] = {
        "C": dataclasses.replace(plain, compiled=True),
        "ONNX Runtime": OnnxInference(graph=with_batch(graph, args.batch_size), **given),
    }
    found = sides.compare(workloads | ({} if args.no_numpy else {"NumPy": plain}))
    ours, theirs = found["C"], found["ONNX Runtime"]
    return (
        {"Model": Path(name).name}
        | {f"{side} ms": each.ms for side, each in found.items()}
        | {"Speed": theirs.ms / ours.ms, "Build s": seconds[0], "Cached ms": 1e3 * seconds[1]}
        | {"C MB": ours.mb, "ONNX Runtime MB": theirs.mb}
        | {"Difference": relative_error(ours.result, theirs.result)}
    )


def both_forms(name: str, folder: Path) -> tuple[nl.Program, Path]:
    """The folded model, and the same function as an ONNX file."""
    if name.endswith(".onnx"):
        imported = nl.from_onnx(name)
        return nl.fold(imported, imported.input_shape, batch_size=1), Path(name)
    if name.endswith(".h5"):
        model, shape = nl.load_checkpoint(name), read_checkpoint(name).input_shape
    else:
        model, shape = build_preset(name)
    program = nl.fold(model, shape, batch_size=1)
    nl.export.to_onnx(program, folder / "model.onnx")
    return program, folder / "model.onnx"


def megabytes(package: str) -> float:
    """The size of an installed package's files."""
    files = (Path(str(file.locate())) for file in importlib.metadata.files(package) or [])
    return sum(file.stat().st_size for file in files if file.is_file()) / 1e6


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

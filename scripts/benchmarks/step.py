"""Time one training step (forward, loss, backward, Adam) on each of our engines and in PyTorch.

All sides start from the same weights and batch, have as many threads, and take turns. PyTorch runs
eagerly and channels-last, with in-place ReLUs, a fused Adam, and tensor networks lowered to
ordinary convolutions. Run it on an idle machine.
"""

import argparse
import os
import statistics
from typing import Any

from benchmarking.presets import SPEC_HELP, resized
from benchmarking.report import Report, make_parser
from benchmarking.steps import ENGINES, PEER, step_workloads
from benchmarking.timing import MEMORY_NOTE, Measurement, Sides, add_timing_arguments

from nplayers import get_num_threads
from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.kernels.engine import training

MODELS = ["lenet", "lenet-cl", "base-relu", "dk:depth=4", "tcnn0"]
MORE_MODELS = ["pooled-cnn", "deep-chain", "separable", "resnet8", "resnet20", "mobilenet-tiny"]
# Each library reads these as it loads, in the process of its side.
AVX2 = {
    "NPLAYERS_CFLAGS": "-march=haswell",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "AVX512F AVX512CD AVX512_SKX X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main() -> None:
    """Time each model on all sides, and report."""
    args = parse_arguments()
    if args.avx2:
        os.environ.update(AVX2)
    engines = args.engines or default_engines(args.device)
    models = [*args.models, *(MORE_MODELS if args.all else [])]
    specs = [resized(spec, args.width, args.image_size) for spec in models]
    settings = (engines, args.batch_size, args.device, args.threads)
    workloads = {spec: step_workloads(spec, *settings) for spec in specs}

    report = Report(args.out, "step-avx2" if args.avx2 else "step", args.device)
    report.table(f"One training step at batch {args.batch_size}")
    with Sides(args.rounds, args.seconds) as sides:
        for spec, steps in workloads.items():
            measured = sides.compare(steps)
            for engine in engines:
                seconds = {"nplayers": measured[engine].seconds, PEER: measured[PEER].seconds}
                report.row({"Model": spec, **cells(engine, measured)}, seconds=seconds)
    report.note(f"Threads on each side: {args.threads}. {MEMORY_NOTE}")


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help=f"those of --all, or {SPEC_HELP}")
    add("--all", action="store_true", help=f"also {', '.join(MORE_MODELS)}")
    add("--engines", nargs="+", choices=ENGINES, help="ours; if not given, all that can run")
    add("--width", type=float, help="for the networks that have this option: a factor on channels")
    add(
        "--image-size", type=positive, help="the side of the pictures; if not given, each one's own"
    )
    add("--batch-size", type=positive, default=64, help="images in a step")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="for all sides")
    add("--threads", type=positive, default=get_num_threads(), help="for each side")
    add("--avx2", action="store_true", help="hold all sides to AVX2, on an x86 processor")
    add_timing_arguments(parser, rounds=5, seconds=0.4)
    return parser.parse_args()


def default_engines(device: str) -> list[str]:
    """Both engines, unless C has no use or cannot be built."""
    with training(has_kernels=device == "cpu") as fastest:
        return list(ENGINES) if fastest == "c" else ["numpy"]


def cells(engine: str, measured: dict[str, Measurement]) -> dict[str, Any]:
    """One engine's row. A ratio is the median of those within each round."""
    ours, theirs = measured[engine], measured[PEER]
    over_peer = ratios(ours, theirs)
    over_numpy = statistics.median(ratios(measured["numpy"], ours)) if "numpy" in measured else None
    return {
        "Engine": engine,
        "nplayers ms": ours.ms,
        "PyTorch ms": theirs.ms,
        "Time over PyTorch's": statistics.median(over_peer),
        "Range over rounds": f"{min(over_peer):.2f} to {max(over_peer):.2f}",
        "Speed over NumPy's": over_numpy,
        "nplayers MB": ours.mb,
        "PyTorch MB": theirs.mb,
        "First losses": f"{ours.result:.4f}, {theirs.result:.4f}",
    }


def ratios(first: Measurement, second: Measurement) -> list[float]:
    """The first's time over the second's, in each round."""
    return [a / b for a, b in zip(first.seconds, second.seconds, strict=True)]


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

"""Time one training step (forward, loss, backward, Adam) in `fit`, in PyTorch and in JAX.

All sides start from the same weights and batch, have as many threads, and take turns. `fit` replays
its step, and "c" and "numpy" are a loop of one's own on each engine. PyTorch runs eagerly and
channels-last, with in-place ReLUs, a fused Adam, and tensor networks lowered to ordinary
convolutions. JAX runs the small networks under jit, with its state donated, on all the cores that
the process has. Run it on an idle machine.
"""

import argparse
import os
import statistics
from typing import Any

from benchmarking.presets import SPEC_HELP, resized
from benchmarking.report import Report, make_parser
from benchmarking.steps import ENGINES, FIT, JAX, PEER, step_workloads
from benchmarking.timing import MEMORY_NOTE, Measurement, Sides, add_timing_arguments

from nplayers import get_num_threads
from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.kernels.engine import training

MODELS = ["lenet", "lenet-cl", "base-relu", "dk:depth=4", "tcnn0"]
MORE_MODELS = ["pooled-cnn", "deep-chain", "separable", "resnet8", "resnet20", "mobilenet-tiny"]
SMALL_MODELS = ["small-mlp", "small-cnn"]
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
    models = [*(args.models or MODELS * (args.jax is None)), *(MORE_MODELS if args.all else [])]
    small = args.jax or SMALL_MODELS * (not args.models and args.device == "cpu")
    specs = [resized(spec, args.width, args.image_size) for spec in models]
    tables = []
    for peer, names, size in (
        (JAX, small, args.batch_size or 32),
        (PEER, specs, args.batch_size or 64),
    ):
        settings = engines, size, args.device, args.threads, peer
        tables.append((peer, size, {spec: step_workloads(spec, *settings) for spec in names}))

    report = Report(args.out, "step-avx2" if args.avx2 else "step", args.device)
    with Sides(args.rounds, args.seconds) as sides:
        for peer, size, workloads in tables:
            if workloads:
                report.table(f"One training step at batch {size}{', beside JAX' * (peer == JAX)}")
            for spec, steps in workloads.items():
                measured = sides.compare(steps)
                for engine in engines:
                    seconds = {"nplayers": measured[engine].seconds, peer: measured[peer].seconds}
                    report.row({"Model": spec, **cells(engine, peer, measured)}, seconds=seconds)
    report.note(f"Threads on each side: {args.threads}. {MEMORY_NOTE}")


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"beside PyTorch: those of --all, or {SPEC_HELP}")
    add("--jax", nargs="+", help="to time beside JAX, such as small-mlp:units=256 or small-cnn")
    add("--all", action="store_true", help=f"also {', '.join(MORE_MODELS)}")
    add(
        "--engines", nargs="+", choices=(FIT, *ENGINES), help="ours; if not given, all that can run"
    )
    add("--width", type=float, help="for the networks that have this option: a factor on channels")
    add("--image-size", type=positive, help="the side of the images; if not given, each one's own")
    add("--batch-size", type=positive, help="if not given, 64, or beside JAX 32")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="for all sides")
    add("--threads", type=positive, default=get_num_threads(), help="for each side")
    add("--avx2", action="store_true", help="hold all sides to AVX2, on an x86 processor")
    add_timing_arguments(parser, rounds=5, seconds=0.4)
    return parser.parse_args()


def default_engines(device: str) -> list[str]:
    """All our sides, unless C has no use or cannot be built."""
    with training(has_kernels=device == "cpu") as fastest:
        return [FIT, *ENGINES] if fastest == "c" else ["numpy"]


def cells(engine: str, peer: str, measured: dict[str, Measurement]) -> dict[str, Any]:
    """One engine's row. A ratio is the median of those within each round."""
    ours, theirs = measured[engine], measured[peer]
    over_peer = ratios(ours, theirs)
    over_numpy = statistics.median(ratios(measured["numpy"], ours)) if "numpy" in measured else None
    return {
        "Engine": engine,
        "nplayers ms": ours.ms,
        f"{peer} ms": theirs.ms,
        f"Time over {peer}'s": statistics.median(over_peer),
        "Range over rounds": f"{min(over_peer):.2f} to {max(over_peer):.2f}",
        "Speed over NumPy's": over_numpy,
        "nplayers MB": ours.mb,
        f"{peer} MB": theirs.mb,
        "First losses": f"{ours.result:.4f}, {theirs.result:.4f}",
    }


def ratios(first: Measurement, second: Measurement) -> list[float]:
    """The first's time over the second's, in each round."""
    return [a / b for a, b in zip(first.seconds, second.seconds, strict=True)]


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

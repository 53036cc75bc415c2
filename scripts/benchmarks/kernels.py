"""The C engine's convolutions in GFLOP/s, beside the machine's peak. Run it on an idle machine.

The peak is that of multiply-adds on registers alone, with the same vectors and threads. Operations
are counted as the direct method needs them, so Winograd's, which needs a quarter, can exceed it.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable

import numpy as np
from benchmarking.report import Report, make_parser

from nplayers import kernels
from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.kernels import convolution, layout
from nplayers.kernels.compiled.calling import pointer, run
from nplayers.kernels.window import Window, counts
from nplayers.native.geometry import Size

# Channels in and out, the image's side, the kernel's side, the stride and the groups.
LAYERS = {
    "Winograd": [
        (16, 16, 32, 3, 1, 1),
        (32, 32, 16, 3, 1, 1),
        (64, 64, 8, 3, 1, 1),
        (36, 36, 15, 3, 1, 1),
        (128, 128, 7, 3, 1, 1),
        (256, 256, 4, 3, 1, 1),
    ],
    "direct": [
        (3, 32, 32, 3, 1, 1),
        (6, 16, 14, 5, 1, 1),
        (32, 64, 16, 3, 2, 1),
        (32, 64, 32, 1, 1, 1),
        (256, 256, 8, 1, 1, 1),
    ],
    "depthwise": [(32, 32, 32, 3, 1, 32), (128, 128, 16, 3, 2, 128), (256, 256, 4, 3, 1, 256)],
}


def main() -> None:
    """One row for each layer."""
    args = parse_arguments()
    kernels.set_engine("c")
    report, peak = Report(args.out, "kernels"), peak_gflops(args.seconds)
    report.table(f"GFLOP/s at batch {args.batch_size}")
    for method, layers in LAYERS.items():
        for layer in layers:
            inputs, outputs, side, taps, stride, _ = layer
            name = f"{taps}x{taps}/{stride}, {inputs} to {outputs}, on {side}x{side}"
            forward, backward = layer_gflops(layer, args.batch_size, args.seconds)
            rates = {"Forward": forward, "Both gradients": backward}
            shares = {f"{key}, over the peak": rate / peak for key, rate in rates.items()}
            report.row({"Method": method, "Layer": name} | rates | shares)
    report.note(f"The peak on {kernels.get_num_threads()} thread(s) is {peak:.0f} GFLOP/s.")


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    parser.add_argument("--batch-size", type=positive, default=64, help="images in a call")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each measurement")
    return parser.parse_args()


def peak_gflops(seconds: float) -> float:
    """The rate of multiply-adds that touch no memory."""
    results, operations = np.zeros(8 * kernels.get_num_threads(), np.float32), 3 << 22
    numbers = Size(len(results)), Size(operations), ctypes.c_double(0.5)
    taken = median_seconds(lambda: run("peak", *numbers, pointer(results, results.shape)), seconds)
    return len(results) * operations / taken / 1e9


def layer_gflops(layer: tuple[int, ...], batch_size: int, seconds: float) -> tuple[float, float]:
    """The rates of the forward pass, and of the gradients for the input and the weights."""
    inputs, outputs, side, taps, stride, groups = layer
    axes = Window((taps,) * 2, (stride,) * 2, (taps // 2,) * 2, (1, 1)).axes((side, side))
    rng = np.random.default_rng(0)
    x, g = (
        layout.channels_first(rng.random((batch_size, *shape), np.float32))
        for shape in ((side, side, inputs), (*counts(axes), outputs))
    )
    weight = rng.random((outputs, inputs // groups, taps, taps), np.float32)
    operations = 2e-9 * g.size * weight[0].size
    forward = median_seconds(lambda: convolution.convolve(x, weight, axes, groups), seconds)
    backward = median_seconds(lambda: convolution.gradients(x, g, weight, axes, groups), seconds)
    return operations / forward, 2 * operations / backward


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    """The median time of the calls that fit into `seconds`, after a first one."""
    call()
    times, deadline = list[float](), time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

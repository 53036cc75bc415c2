"""Time a data-parallel training step against the number of MPI ranks, at a fixed global batch.

It also measures what the model of communication in docs/platforms.md needs: the reductions in a
step, the latency of one, and the time that the gradients take. Run it on an idle machine.
"""

import argparse
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from benchmarking.presets import build_preset
from benchmarking.report import Report, make_parser

from nplayers.autograd.backend import Array
from nplayers.cli.errors import exit_status
from nplayers.extras import require
from nplayers.kernels import get_num_threads, set_num_threads
from nplayers.training import Group, fit


class CountingGroup(Group):
    """Counts its reductions."""

    reductions = 0

    def sum(self, array: Array) -> Array:
        self.reductions += 1
        return super().sum(array)


def main() -> None:
    """Time each model on each layout of ranks and threads, or be one of their workers."""
    args = parse_arguments()
    if args.worker:
        return work(args)
    require("mpi4py", "mpi")
    report = Report(args.out, "scaling")
    # The first row is the baseline, and the second is what threads give without MPI.
    layouts = dict.fromkeys([(1, 1), (1, get_num_threads()), *((n, 1) for n in args.ranks)])
    for model in args.models:
        report.table(f"{model}, global batch {args.batch_size}")
        # The layouts take turns, so that a slow spell of the machine falls on all of them.
        rounds = [[launch(args, model, *layout) for layout in layouts] for _ in range(args.rounds)]
        rows = [
            {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            for runs in zip(*rounds, strict=True)
        ]
        for (ranks, threads), row in zip(layouts, rows, strict=True):
            speed_up = {"speed-up": rows[0]["ms a step"] / row["ms a step"]}
            report.row({"ranks": ranks, "threads each": threads} | speed_up | row)
    return None


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    beside_python = shutil.which("mpiexec", path=Path(sys.executable).parent)
    add("--models", nargs="+", default=["lenet-cl", "dk:depth=4", "tcnn-mini"], help="presets")
    add("--ranks", type=int, nargs="+", default=[get_num_threads()], help="of one thread each")
    add("--batch-size", type=int, default=64, help="over all ranks")
    add("--rounds", type=int, default=3, help="the median is reported")
    add("--seconds", type=float, default=2.0, help="of training in each measurement")
    add("--mpiexec", default=beside_python or "mpiexec", help="the launcher, with its options")
    add("--worker", type=int, help=argparse.SUPPRESS)
    return parser.parse_args()


def launch(args: argparse.Namespace, model: str, ranks: int, threads: int) -> dict[str, float]:
    """Run `work` on `ranks` new processes."""
    options = ["--models", model, "--batch-size", args.batch_size, "--seconds", args.seconds]
    worker = [sys.executable, __file__, "--worker", threads, *options]
    command = map(str, [*shlex.split(args.mpiexec), "-n", ranks, *worker])
    output = subprocess.check_output(list(command), stdin=subprocess.DEVNULL, text=True)
    return dict(json.loads(output.splitlines()[-1]))


def work(args: argparse.Namespace) -> None:
    """Time `fit` on random images. Rank 0 prints the result as JSON."""
    group = CountingGroup(require("mpi4py.MPI", "mpi").COMM_WORLD)
    set_num_threads(args.worker)
    model, shape = build_preset(args.models[0])
    rng = np.random.default_rng(0)

    def step_seconds(steps: int) -> float:
        images = rng.integers(0, 256, (steps * args.batch_size, *shape), dtype=np.uint8)
        data = images, rng.integers(0, 10, len(images))
        options = {"epochs": 2, "batch_size": args.batch_size, "progress": False, "group": group}
        warm_up, timed = fit(model, data, **options).epochs
        return group.broadcast((timed.seconds - warm_up.seconds) / steps)

    def reduction_seconds(size: int) -> float:
        array, times = np.ones(size, np.float32), []
        for _ in range(50):
            start = time.perf_counter()
            group.sum(array)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    steps = max(1, round(args.seconds / step_seconds(1)))
    group.reductions = 0
    result = {"ms a step": 1e3 * step_seconds(steps), "reductions": group.reductions // (2 * steps)}
    parameters = sum(parameter.data.size for parameter in model.parameters())
    result |= {
        "µs for a small one": 1e6 * reduction_seconds(2),
        "gradient kB": 4 * parameters / 1e3,
        "µs for the gradient": 1e6 * reduction_seconds(parameters),
    }
    if group.rank == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

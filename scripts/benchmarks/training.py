"""Time whole runs of cnn-fast, and the same network and recipe in PyTorch.

Ours is the command `nplayers train --model cnn-fast --validation 0`. Each run is a new process,
timed from its start until it has scored the test set. Run it on an idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarking.report import Report, make_parser
from benchmarking.timing import new_process

from nplayers import get_num_threads
from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.models import PRESETS
from nplayers.training import Settings

MODEL = "cnn-fast"


def main() -> None:
    """Our seeds, with PyTorch's one run after the first of them."""
    args = parse_arguments()
    report = Report(args.out, "training")
    report.table(f"{MODEL} on {args.dataset}: {args.epochs} epochs on {args.threads} thread(s)")
    runs = [(in_nplayers, seed) for seed in args.seeds]
    runs.insert(1, (in_pytorch, args.seeds[0]))
    seconds, accuracies = [], []
    for side, seed in runs:
        start = time.perf_counter()
        accuracies.append(100 * side(args, seed))
        seconds.append(time.perf_counter() - start)
        library = "PyTorch" if side is in_pytorch else "nplayers"
        cells = {"Library": library, "Seed": seed, "Accuracy (%)": f"{accuracies[-1]:.2f}"}
        report.row(cells | {"Seconds": seconds[-1]})
    peer_seconds, _ = seconds.pop(1), accuracies.pop(1)
    report.note(
        f"Our mean is {statistics.mean(accuracies):.2f}% in {statistics.mean(seconds):.0f} s, "
        f"which is {statistics.mean(seconds) / peer_seconds:.2f} of PyTorch's time."
    )


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--dataset", default="cifar10", help="a set of images that fits in memory")
    add("--data", metavar="PATH", help="if not given, downloaded to a cache")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="a run of ours for each")
    add("--epochs", type=positive, default=PRESETS[MODEL].recipe.epochs, help="for each run")
    add("--threads", type=positive, default=get_num_threads(), help="for each side")
    return parser.parse_args()


def in_nplayers(args: argparse.Namespace, seed: int) -> float:
    """The test accuracy of the saved artifact. Its folder is kept in --out."""
    out = tempfile.mkdtemp(prefix=f"{MODEL}-seed-{seed}-", dir=args.out)
    flags = {"model": MODEL, "validation": 0, "seed": seed, "out": out}
    flags |= {name: getattr(args, name) for name in ("dataset", "data", "epochs", "threads")}
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    subprocess.run([sys.executable, "-m", "nplayers", "train", "--quiet", *given], check=True)
    return float(json.loads(Path(out, "metrics.json").read_bytes())["test_accuracy"])


def in_pytorch(args: argparse.Namespace, seed: int) -> float:
    """The test accuracy of the same recipe there."""
    given = {name: getattr(args, name) for name in ("dataset", "data", "epochs")}
    settings = Settings.from_recipe(MODEL, seed=seed, **given)
    with new_process() as process:
        return process.submit(_train_in_pytorch, settings, args.threads).result()


def _train_in_pytorch(settings: Settings, threads: int) -> float:
    from benchmarking import torch_recipe

    return torch_recipe.train_and_score(settings, threads)


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

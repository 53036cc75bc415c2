"""The host's CPU time in a step of `fit` on a GPU, replayed and on the tape. It needs no GPU.

Real CuPy runs over the tests' null device, so the driver's and the kernels' own time is left out.
The sides take turns, each in a process of its own. It needs the extra cuda12.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarking.report import Report, make_parser

from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status


def measure(keywords: dict[str, Any], release: Path | None = None) -> dict[str, Any]:
    """One turn of one side."""
    command = [sys.executable, "-m", "benchmarking.gpu_steps", json.dumps(keywords)]
    path = {} if release is None else {"PYTHONPATH": str(release.resolve())}
    folder = Path(__file__).parent
    return dict(json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | path)))


def main() -> None:
    """Measure each preset, and report."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["tcnn0", "lenet-cl"], help="presets for images")
    add("--baseline", type=Path, help="another release, installed with pip's --target")
    add("--batch-size", type=positive, default=64, help="images in a step")
    add("--steps", type=positive, default=50, help="in each turn")
    add("--turns", type=positive, default=3, help="for each side")
    args = parser.parse_args()
    report = Report(args.out, "gpu-host")
    report.table(f"A step of fit with Adam on the null device, at batch {args.batch_size}")
    sides = {"replay": ({"replay": True}, None), "tape": ({"replay": False}, None)}
    sides |= {"baseline": ({}, args.baseline)} if args.baseline else {}
    for model in args.models:
        sizes = {"model": model, "batch_size": args.batch_size, "steps": args.steps}
        turns = [
            {side: measure(sizes | options, release) for side, (options, release) in sides.items()}
            for _ in range(args.turns)
        ]
        times = {side: statistics.median(turn[side]["host_ms"] for turn in turns) for side in sides}
        for side, ms in times.items():
            cells = {"Model": model, "Side": side, "Calls": turns[0][side]["calls"], "Host ms": ms}
            report.row(cells | {"The replay's time over it": times["replay"] / ms})


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

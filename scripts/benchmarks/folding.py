"""The time and memory that folding takes with strategy "collapse", each case in a new process."""

import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarking import memory
from benchmarking.presets import SPEC_HELP, build_preset, random_images, relative_error
from benchmarking.report import Report, make_parser
from benchmarking.timing import new_process

from nplayers.autograd import no_grad
from nplayers.cli.errors import exit_status
from nplayers.folding import fold


def main() -> None:
    """Fold each model in a process of its own, and report."""
    parser = make_parser(__doc__)
    defaults = ["dk-cl:depth=32", "dk-cl:depth=8:input_shape=3,96,96"]
    parser.add_argument("models", nargs="*", default=defaults, help=SPEC_HELP)
    args = parser.parse_args()

    report = Report(args.out, "folding")
    report.table("Folding with collapse")
    for spec in args.models:
        with new_process() as process:
            report.row(process.submit(measure, spec).result())
    report.note("Peaks are the whole process's. The run is a batch of 64, after the fold.")


def measure(spec: str) -> dict[str, Any]:
    """One model's row: fold it, run it and save it."""
    model, shape = build_preset(spec)
    start = time.perf_counter()
    program = fold(model, shape, strategy="collapse")
    seconds, fold_peak = time.perf_counter() - start, memory.peak()

    images = random_images(64, shape)
    logits = program(images)
    run_peak = memory.peak()
    with no_grad():
        error = relative_error(logits[:4], model(images[:4]).numpy())
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "model.h5"))
        size = path.stat().st_size
    return {
        "Model": spec,
        "Fold s": seconds,
        "Fold peak MB": fold_peak / 1e6,
        "Fold and run peak MB": run_peak / 1e6,
        "File MB": size / 1e6,
        "Error against unfolded": error,
    }


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

"""Check a release on a GPU, in under 15 minutes: check its kernels, time it, and run the GPU tests.

Each result is saved as it comes, and a failure does not stop the rest. The exit status is 1 if
anything failed or ran out of time. Run it in a clone that has the extras test and cuda12 or cuda13.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().with_name("benchmarks")))

from benchmarking.gpu_jobs import install_mock
from benchmarking.report import Report, make_parser

from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.models import PRESETS

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = ROOT / "scripts" / "benchmarks"
# One job that hangs must leave time for the others, and the timings must leave some for the tests.
JOB_SECONDS, TESTS_SHARE = 120.0, 0.45
TRAINED = "cnn-fast"
PYTORCH_HAS_A_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


class JobError(Exception):
    """A job gave no result."""


class Check:
    """One run of all jobs, each in a process of its own, against one deadline."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.end = args, time.monotonic() + args.limit
        self.report = Report(args.out, "gpu-report", "cuda")
        self.failures: list[str] = []
        self.remarks: list[str] = []

    def check_kernels(self) -> None:
        """Each CUDA kernel against CuPy's plain operations, as on the first use of a GPU."""
        self.report.table("The kernels' check")
        if found := self._measure("the kernels' check", "kernels"):
            self.report.row({"Failed": len(found["faults"]), "Seconds": found["seconds"]})
            for name, cause in found["faults"].items():
                self._fail(f"kernel {name}", JobError(cause))
        self._add_remarks()

    def replay(self) -> None:
        """A table of `fit`'s step, replayed and on the tape."""
        self.report.table(f"A step of fit, at batch {self.args.batch_size}")
        sizes = {"batch_size": self.args.batch_size, "steps": self.args.fit_steps}
        for model in filter(self._exists, self.args.replays):
            for way, found in self._measure(
                f"replay of {model}", "replay", model=model, **sizes
            ).items():
                cells = {"Model": model, "Way": way, "ms": found["ms"], "Host ms": found["host_ms"]}
                self.report.row(
                    cells | {"Replayed steps": found["replayed"], "Last loss": found["loss"]}
                )
        self._add_remarks()

    def compare(self, title: str, job: str, models: list[str], beside_pytorch: bool) -> None:
        """A table of times, with a row for each of `models` that is a preset."""
        self.report.table(f"{title}, at batch {self.args.batch_size}")
        for model in filter(self._exists, models):
            sizes = {"model": model, "batch_size": self.args.batch_size}
            sizes["seconds"] = self.args.seconds
            ours = self._measure(f"{job} of {model}", job, **sizes, peer=False)
            theirs = {}
            if beside_pytorch:
                theirs = self._measure(f"{job} of {model} in PyTorch", job, **sizes, peer=True)
            cells = {"Model": model, "nplayers ms": ours.get("ms"), "PyTorch ms": theirs.get("ms")}
            cells["Time over PyTorch's"] = ours["ms"] / theirs["ms"] if ours and theirs else None
            cells["First value"], cells["PyTorch's"] = ours.get("first"), theirs.get("first")
            self.report.row(cells)
        self._add_remarks()

    def train(self) -> None:
        """The accuracy and time of a whole run, if there is data for one."""
        self.report.table(f"Training {TRAINED} on CIFAR-10")
        if self.args.data is None:
            self.remarks.append("Skipped: --data names no CIFAR-10.")
        elif self._exists(TRAINED):
            data = str(self.args.data.resolve())
            if metrics := self._measure("training", "training", model=TRAINED, data=data):
                names = ("test_accuracy", "training_seconds", "total_seconds")
                self.report.row({name: metrics[name] for name in names}, metrics=metrics)
        self._add_remarks()

    def test(self) -> None:
        """The GPU tests, in all the time that is left."""
        self.report.table("Tests")
        command = ["-m", "pytest", "-q", "-rf", "-m", "gpu", *self.args.tests]
        command += [] if self.args.mock else ["--gpu"]
        try:
            outcome = self._run("tests", command, self.end - time.monotonic(), ROOT)
            self.report.row({"Passed": "all", "pytest's summary": outcome})
        except JobError as error:
            self._fail("tests", error)
        self._add_remarks()

    def pytorch_runs(self) -> bool:
        """Whether PyTorch is installed, and sees the GPU."""
        try:
            if importlib.util.find_spec("torch") and not self.args.mock:
                self._run("PyTorch", ["-c", PYTORCH_HAS_A_GPU], self._allowance(), BENCHMARKS)
                return True
        except JobError:
            pass
        self.report.note("PyTorch is left out: it is not installed, or has no GPU.")
        return False

    def _measure(self, label: str, job: str, **keywords: Any) -> dict[str, Any]:
        command = ["-m", "benchmarking.gpu_jobs", job, json.dumps(keywords)]
        command += ["--mock"] if self.args.mock else []
        try:
            return dict(json.loads(self._run(label, command, self._allowance(), BENCHMARKS)))
        except (JobError, ValueError) as error:
            self._fail(label, error)
            return {}

    def _allowance(self) -> float:
        return min(JOB_SECONDS, self.end - TESTS_SHARE * self.args.limit - time.monotonic())

    def _run(self, label: str, arguments: list[str], seconds: float, folder: Path) -> str:
        """The last line that a Python process prints. All of its output goes into the log."""
        if seconds <= 0:
            raise JobError("no time was left for it")
        try:
            done = subprocess.run(
                [sys.executable, *arguments], capture_output=True, timeout=seconds, cwd=folder
            )
        except subprocess.TimeoutExpired as error:
            self._log(label, error.stdout, error.stderr)
            raise JobError(f"it was stopped after {seconds:.0f} s") from None
        self._log(label, done.stdout, done.stderr)
        if done.returncode:
            cause = _last_line(done.stdout) or _last_line(done.stderr)
            raise JobError(f"exit status {done.returncode}, {cause}")
        return _last_line(done.stdout)

    def _log(self, label: str, *outputs: bytes | None) -> None:
        with self.report.path.with_suffix(".log").open("ab") as log:
            log.write(b"\n".join([f"== {label}".encode(), *filter(None, outputs), b""]))

    def _exists(self, model: str) -> bool:
        if (name := model.partition(":")[0]) not in PRESETS:
            self.remarks.append(f"Skipped {model}: this version has no preset {name}.")
        return name in PRESETS

    def _fail(self, label: str, error: Exception) -> None:
        self.failures.append(label)
        self.remarks.append(f"**Failed:** {label}: {error}")

    def _add_remarks(self) -> None:
        """They wait for the end of a table, which a paragraph would cut in two."""
        while self.remarks:
            self.report.note(self.remarks.pop(0))


def main() -> None:
    """Run every job, and report."""
    args = parse_arguments()
    if args.mock:
        install_mock()
    check = Check(args)
    check.report.path.with_suffix(".log").write_bytes(b"")
    if args.mock:
        check.report.note("**This ran on the mock, so its times say nothing of a GPU.**")
    check.check_kernels()
    check.replay()
    beside_pytorch = check.pytorch_runs()
    check.compare("One training step", "step", args.steps, beside_pytorch)
    folded = [f"dk-cl:depth={depth}" for depth in args.depths]
    check.compare("Folded, beside PyTorch's layers", "inference", folded, beside_pytorch)
    check.train()
    check.test()
    log = check.report.path.with_suffix(".log").name
    failed = f"Failed: {'; '.join(check.failures)}. {log} has the output."
    check.report.note(failed if check.failures else "Nothing failed.")
    if check.failures:
        raise SystemExit(1)


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--steps", nargs="*", default=["tcnn0", TRAINED], help="presets whose step is timed")
    add("--replays", nargs="*", default=["tcnn0", "lenet-cl"], help="presets to replay in fit")
    add("--fit-steps", type=positive, default=200, help="that are timed in fit, each way")
    add("--depths", type=positive, nargs="*", default=[1, 2, 8], help="of the folded dk-cl")
    add("--data", type=Path, help=f"CIFAR-10, to train {TRAINED} on it as well")
    add("--tests", nargs="+", default=["tests"], help="for pytest, from the clone's root")
    add("--batch-size", type=positive, default=64, help="images in a step or a batch")
    add("--seconds", type=float, default=1.0, help="for each timing")
    add("--limit", type=positive, default=870, help="seconds for everything")
    add("--mock", "--stand-in", action="store_true", help="try this script without a GPU")
    return parser.parse_args()


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

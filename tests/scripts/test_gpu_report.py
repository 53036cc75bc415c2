"""The GPU report, on the mock."""

import json
import os
import subprocess
import sys

import gpu_report
import pytest
from benchmarking.steps import step_workloads

from tests.support.mock_cupy.raw import COMPILER


def run(folder, *arguments, **options):
    command = [sys.executable, gpu_report.__file__, "--out", folder, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def saved(folder):
    return json.loads((folder / "gpu-report-cuda.json").read_text(encoding="utf-8"))


@pytest.mark.skipif(not COMPILER, reason="the mock builds the CUDA kernels as C++")
def test_it_goes_on_after_a_failure_and_skips_what_does_not_exist(tmp_path):
    steps = ["--steps", "lenet:colour=red", "no-such-preset", "lenet-cl", "--depths", "1"]
    steps += ["--replays", "lenet-cl", "--fit-steps", "1"]
    briefly = ["--batch-size", "2", "--seconds", "0", "--tests", "tests/autograd/test_backend.py"]
    assert run(tmp_path, "--mock", *steps, *briefly).returncode == 1
    report = saved(tmp_path)
    (kernels,), (replayed, taped), (broken, step), (folded,), _, (tests,) = report[
        "tables"
    ].values()
    assert kernels["Failed"] == 0 == taped["Replayed steps"] < replayed["Replayed steps"]
    assert replayed["Last loss"] == pytest.approx(taped["Last loss"]) and replayed["ms"] > 0
    assert report["machine"]["GPU"] == "mock" and "numpy" in report["machine"]
    assert broken["nplayers ms"] is None and step["nplayers ms"] > 0 < folded["nplayers ms"]
    assert 1 < step["First value"] < 4  # About log 10.
    assert "passed" in tests["pytest's summary"]
    notes = "\n".join(report["notes"])
    assert "Skipped no-such-preset" in notes and "colour" in notes
    assert report["notes"][-1].startswith("Failed: step of lenet:colour=red.")
    assert "Traceback" in (tmp_path / "gpu-report-cuda.log").read_text(encoding="utf-8")


def test_it_keeps_to_its_time(tmp_path):
    arguments = ["--steps", "lenet", "--seconds", "1000", "--limit", "1"]
    assert run(tmp_path, "--mock", *arguments, timeout=120).returncode == 1
    # The first job, the kernels' check, may finish within the second.
    failed = saved(tmp_path)["notes"][-1].replace("the kernels' check; ", "")
    jobs = "replay of tcnn0; replay of lenet-cl; step of lenet; inference of dk-cl"
    assert failed.startswith(f"Failed: {jobs}")


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    done = run(tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"})
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "device cuda" in line


def test_pytorch_takes_the_same_step_of_the_trained_preset():
    pytest.importorskip("torch")
    sides = step_workloads(gpu_report.TRAINED, ["numpy"], batch_size=2).values()
    ours, theirs = (float(side.to_host(side.prepare()())) for side in sides)
    assert ours == pytest.approx(theirs, abs=1e-4)

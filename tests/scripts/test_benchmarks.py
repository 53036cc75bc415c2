"""The benchmark scripts, end to end at the smallest sizes. No timing is asserted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import benchmark_depth
import pytest
from benchmarking.energy import EnergyMeter

SCRIPTS = Path(benchmark_depth.__file__).parent
BRIEFLY = ["--rounds", "2", "--seconds", "0.01"]


def run(name, folder, *arguments):
    script = SCRIPTS / f"benchmark_{name}.py"
    subprocess.run([sys.executable, script, *arguments, "--out", folder], check=True)
    return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))["tables"]


@pytest.mark.parametrize("script", sorted(path.name for path in SCRIPTS.glob("benchmark_*.py")))
def test_help_prints_in_a_windows_code_page(script):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, SCRIPTS / script, "--help"]
    assert subprocess.check_output(command, env=environment).startswith(b"usage:")


def test_step_has_a_row_for_each_network_and_engine(tmp_path):
    pytest.importorskip("torch")
    sizes = ["--width", "0.25", "--image-size", "8", "--batch-size", "2"]
    tables = run("step", tmp_path, "separable", "dk:depth=1", *sizes, *BRIEFLY)
    rows = tables["One training step at batch 2"]
    assert [row["Model"] for row in rows if row["Engine"] == "numpy"] == [
        "separable:width=0.25:input_shape=3,8,8",
        "dk:depth=1:input_shape=3,8,8",
    ]
    for row in rows:
        ours, theirs = map(float, row["First losses"].split(","))
        assert ours == pytest.approx(theirs, abs=1e-3)
        assert [len(rounds) for rounds in row["seconds"].values()] == [2, 2]


def test_depth_compares_the_same_function_and_plots(tmp_path):
    for extra in ("torch", "onnx", "onnxruntime", "matplotlib"):
        pytest.importorskip(extra)
    arguments = ["--depths", "1", "--batch-sizes", "2", "--no-energy", *BRIEFLY]
    (row,) = run("depth", tmp_path, *arguments)["Milliseconds for a batch of 2"]
    assert row["Error against unfolded"] < 1e-4
    assert [len(rounds) for rounds in row["seconds"].values()] == [2] * 4
    assert (tmp_path / "depth.png").read_bytes().startswith(b"\x89PNG")


def test_inference_runs_every_part(tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    tiny = "dk-cl:depth=1:input_shape=3,8,8"
    arguments = ["--models", tiny, "--strategy-models", tiny, "--batch-sizes", "1", *BRIEFLY]
    tables = run("inference", tmp_path, *arguments, "--bare-python", sys.executable)
    assert [[row["Model"] for row in rows] for rows in tables.values()] == [[tiny]] * 3


def test_compiled_is_timed_on_the_same_function(compiler, tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    ((row,),) = run("compiled", tmp_path, "base-relu:input_shape=3,8,8", *BRIEFLY).values()
    assert row["Difference"] < 1e-4


def test_kernels_has_a_row_for_each_method(compiler, tmp_path):
    (rows,) = run("kernels", tmp_path, "--batch-size", "1", "--seconds", "0").values()
    assert {row["Method"] for row in rows} == {"Winograd", "direct", "depthwise"}


def test_folding_checks_what_it_folded(tmp_path):
    ((row,),) = run("folding", tmp_path, "dk-cl:depth=2:input_shape=3,8,8").values()
    assert row["Error against unfolded"] < 1e-4


def test_folding_wins_only_from_the_depth_where_it_keeps_winning():
    low, high, overlapping = [1.0, 1.1, 0.9], [5.0, 5.1, 4.9], [0.5, 3.0, 1.2]
    pairs = {1: (low, high), 2: (high, low), 3: (low, overlapping), 4: (low, high), 8: (low, high)}
    assert benchmark_depth.winning_depth(pairs) == 4
    assert benchmark_depth.winning_depth(pairs | {16: (high, low)}) is None


def test_energy_is_metered_offline_whatever_the_configuration(tmp_path, monkeypatch):
    pytest.importorskip("codecarbon")
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr("socket.getaddrinfo", refuse)
    monkeypatch.setattr("socket.socket.connect", refuse)
    monkeypatch.setenv("CODECARBON_SAVE_TO_API", "true")
    monkeypatch.setenv("CODECARBON_ELECTRICITYMAPS_API_TOKEN", "token")
    monkeypatch.chdir(tmp_path)
    meter = EnergyMeter(carbon_intensity=360)
    meter.start()
    joules, co2_grams = meter.stop()
    assert joules > 0
    assert co2_grams == pytest.approx(joules * 1e-4)
    assert not attempts
    assert not list(tmp_path.iterdir())

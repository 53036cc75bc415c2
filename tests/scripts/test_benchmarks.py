"""The benchmark scripts, end to end at the smallest sizes. No timing is asserted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import depth
import latency
import numpy as np
import pytest
from benchmarking.energy import EnergyMeter

import nplayers as nl
from nplayers import runtime as rt
from tests.support.c_programs import need

SCRIPTS = Path(depth.__file__).parent
BRIEFLY = ["--rounds", "2", "--seconds", "0.01"]
HELP_OF_EACH = """
import runpy, sys
for script in sys.argv[1:]:
    sys.argv = [script, "--help"]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0, script
"""


def run(name, folder, *arguments):
    script = SCRIPTS / f"{name}.py"
    subprocess.run([sys.executable, script, *arguments, "--out", folder], check=True)
    return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))["tables"]


def test_each_script_starts_with_only_its_own_folder_on_the_path():
    scripts = sorted(path.name for path in SCRIPTS.glob("*.py"))
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-c", HELP_OF_EACH, *scripts]
    printed = subprocess.check_output(command, cwd=SCRIPTS, env=environment)
    assert printed.count(b"usage:") == len(scripts)


@pytest.mark.toolchains
def test_cortex_m4_counts_about_an_instruction_for_each_multiply_add(tmp_path):
    need("arm-none-eabi-gcc", "qemu-system-arm")
    weight, ones = np.ones((32, 32, 3, 3), np.int8), np.ones(32, np.int32)
    layer = rt.IntegerConvolution(weight, ones, ones)
    program = nl.Program([rt.Quantize(1.0), layer, rt.Dequantize(1.0)], (32, 10, 10))
    program.save(tmp_path / "model.h5")
    (row,) = run("cortex_m4", tmp_path, tmp_path / "model.h5")["One inference on a Cortex-M4"]
    # A tile's step is 14 instructions for 16 multiply-adds.
    assert 14 / 16 < 1e6 * row["Million instructions"] / program.multiply_adds < 1.2
    assert 1.1 < row["Million modelled cycles"] / row["Million instructions"] < 1.4
    assert weight.size < 1e3 * row["Flash kB"] < weight.size + 6000
    assert 4 * (3200 + 2048) < 1e3 * row["RAM kB"] < 4 * (3200 + 2048) + 4000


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


def test_depth_and_inference_time_the_compiled_fold_too(compiler, tmp_path):
    for extra in ("torch", "onnx", "onnxruntime", "matplotlib"):
        pytest.importorskip(extra)
    common = ["--compiled", "--batch-sizes", "2", *BRIEFLY]
    tables = run("depth", tmp_path, "--depths", "1", "--no-energy", *common)
    (row,) = tables["Milliseconds for a batch of 2"]
    assert row["Error against unfolded"] < 1e-4
    assert "the fold uncompiled" in row
    tiny = "dk-cl:depth=1:input_shape=3,8,8"
    ((row,),) = run("inference", tmp_path, "--parts", "onnx", "--models", tiny, *common).values()
    assert "Batch 2: compiled speed" in row


def test_compiled_is_timed_on_the_same_function(compiler, tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    ((row,),) = run("compiled", tmp_path, "base-relu:input_shape=3,8,8", *BRIEFLY).values()
    assert row["Difference"] < 1e-4


def test_training_runs_each_seed_and_pytorch(tmp_path, rng):
    pytest.importorskip("torch")
    # Bright and dark pictures, which any working recipe tells apart.
    labels = np.arange(250) % 2
    images = (rng.integers(99, size=(250, 3, 8, 8)) + 150 * labels[:, None, None, None]).astype("B")
    splits = {"x_train": images, "y_train": labels, "x_test": images[:20], "y_test": labels[:20]}
    np.savez(tmp_path / "data.npz", **splits)
    data = ["--dataset", "npz", "--data", tmp_path / "data.npz"]
    (rows,) = run("training", tmp_path, *data, "--seeds", "4", "--epochs", "8").values()
    found = [(row["Library"], row["Seed"], row["Accuracy (%)"]) for row in rows]
    assert found == [("nplayers", 4, "100.00"), ("PyTorch", 4, "100.00")]


def test_latency_sets_each_run_beside_each_peer(compiler, tmp_path):
    for extra in ("onnx", "onnxruntime", "matplotlib"):
        pytest.importorskip(extra)
    (ours := tmp_path / "ours").mkdir()
    program = nl.fold(nl.Sequential(nl.Flatten(), nl.Linear(12, 2)), (3, 2, 2))
    program.save(ours / "model.h5")
    (ours / "metrics.json").write_text('{"test_accuracy": 0.75}')
    nl.export.to_onnx(program, tmp_path / "peer.onnx")
    peer = ["--peer", "theirs", tmp_path / "peer.onnx", "70"]
    (rows,) = run("latency", tmp_path, ours, *peer, *BRIEFLY).values()
    assert {row["Model"]: row["Accuracy (%)"] for row in rows} == {
        "ours": "75.00",
        "theirs": "70.00",
    }
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_is_compared_only_with_models_that_are_as_accurate():
    point, verdict = latency.Point, latency.verdict
    ours = [point("quick", "", 80, 1), point("good", "", 90, 2), point("best", "", 95, 9)]
    assert verdict(point("peer", "", 90, 5), ours).startswith(
        "good is as accurate as peer, at 2.50"
    )
    assert verdict(point("peer", "", 96, 5), ours).startswith("None")


def test_kernels_has_a_row_for_each_method(compiler, tmp_path):
    (rows,) = run("kernels", tmp_path, "--batch-size", "1", "--seconds", "0").values()
    assert {row["Method"] for row in rows} == {"Winograd", "direct", "depthwise"}


def test_folding_checks_what_it_folded(tmp_path):
    models = ["dk-cl:depth=2:input_shape=3,8,8", "dk-cl-1d:depth=2:input_shape=3,40"]
    (rows,) = run("folding", tmp_path, *models).values()
    assert [row["Error against unfolded"] < 1e-4 for row in rows] == [True, True]


def test_folding_wins_only_from_the_depth_where_it_keeps_winning():
    low, high, overlapping = [1.0, 1.1, 0.9], [5.0, 5.1, 4.9], [0.5, 3.0, 1.2]
    pairs = {1: (low, high), 2: (high, low), 3: (low, overlapping), 4: (low, high), 8: (low, high)}
    assert depth.winning_depth(pairs) == 4
    assert depth.winning_depth(pairs | {16: (high, low)}) is None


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


def test_int8_times_both_types_beside_onnx_runtime(compiler, tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model = nl.Sequential(nl.Linear(8, 16), nl.ReLU(), nl.Linear(16, 4))
    nl.export.to_onnx(nl.fold(model, (8,)), tmp_path / "a-small-one.onnx")
    ((row,),) = run("int8", tmp_path, tmp_path, "--networks", "small", *BRIEFLY).values()
    best = min(row["ONNX Runtime float"], row["ONNX Runtime int8"])
    assert row["Lead"] == pytest.approx(best / row["C int8"])
    assert row["LiteRT int8"] is None

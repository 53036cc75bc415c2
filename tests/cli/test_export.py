"""nplayers fold, inspect and export."""

import sys
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from tests.support import tampering

EXPECTED = dict(np.load(tampering.FIXTURES / "expected.npz"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tampering.copy_sample("artifact", tmp_path / "model.h5")
    tampering.copy_sample("checkpoint", tmp_path / "checkpoint.h5")


@pytest.mark.parametrize(("strategy", "kind"), [("layers", "block"), ("collapse", "collapsed")])
def test_fold(strategy, kind, capsys):
    options = ["--strategy", strategy, "--tolerance", "0", "--max-memory", "1.5GiB"]
    assert main(["fold", "checkpoint.h5", "new/folded.h5", *options]) == 0
    assert f"saved {Path('new/folded.h5')}" in capsys.readouterr().out
    program = nl.load("new/folded.h5")
    assert kind in [stage.kind for stage in program.stages]
    assert program.classes == ["ant", "bee", "cicada"]
    np.testing.assert_allclose(program(EXPECTED["inputs"]), EXPECTED["checkpoint"], 1e-4, 1e-5)


def test_inspect_shows_stages_cost_and_what_was_dropped(capsys):
    model = nl.load_checkpoint("checkpoint.h5")
    program = nl.fold(model, (3, 8, 8), strategy="collapse")
    program.save("folded.h5")
    assert main(["inspect", "folded.h5"]) == 0
    shown = capsys.readouterr().out
    for part in (
        "collapsed",
        "max_pool",
        f"{program.multiply_adds:,}",
        "before folding",
        "dropped",
        "rules fired:",
        "blocks collapsed (",
        "block 1 collapsed from ",
    ):
        assert part in shown


def test_export():
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", "model.h5", "model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {"input": EXPECTED["inputs"]})
    np.testing.assert_allclose(output, EXPECTED["artifact"], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("fold checkpoint.h5 ./checkpoint.h5", "is the checkpoint"),
        ("fold model.h5 checkpoint.h5", "is an artifact"),
        ("fold checkpoint.h5 .", "is a folder"),
        ("fold checkpoint.h5 model.h5 --tolerance -1", "tolerance"),
        ("fold checkpoint.h5 model.h5 --max-memory lots", "such as 500M"),
        ("fold checkpoint.h5 model.h5 --strategy collapse --max-memory 1K", "memory"),
        ("inspect checkpoint.h5", "is a checkpoint"),
        ("inspect absent.h5", "absent.h5: No such file"),
        ("export model.h5 checkpoint.h5", "is an HDF5 file"),
        ("export model.h5 model.tflite", "ONNX (.onnx)"),
        ("export model.h5 MODEL.PT", "cannot write .pt files"),
        ("export model.h5 model.onnx", 'pip install ".[onnx]"'),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(
    command, reason, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "onnx", None)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(command.split()) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

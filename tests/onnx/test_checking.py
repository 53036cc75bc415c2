"""The comparison of a converted file with ONNX Runtime."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.onnx.operators.table import OPERATORS
from tests.support.checks import assert_close
from tests.support.onnx_files import runtime, write


def test_int8_weights_pass_the_check(rng, tmp_path, capsys):
    weights = rng.integers(-127, 128, (64, 32), dtype=np.int8)
    body = "w = DequantizeLinear (q, s, z) y = MatMul (x, w)"
    path = write(tmp_path, "N, 64", body, 21, q=weights, s=np.float32(0.01), z=np.int8(0))
    assert main(["fold", str(path), str(tmp_path / "model.h5")]) == 0
    assert "largest difference from ONNX Runtime" in capsys.readouterr().out
    x = rng.standard_normal((3, 64), np.float32)
    assert_close(nl.load(tmp_path / "model.h5")(x), x @ (0.01 * weights), 1e-5)


@pytest.mark.parametrize("size", [5, 6])
def test_a_file_on_which_the_judges_disagree_is_not_blamed_on_the_conversion(
    size, tmp_path, capsys, monkeypatch
):
    class Wayward(runtime.InferenceSession):
        def run(self, names, feeds):
            return [np.resize(super().run(names, feeds)[0] + 1, (4, size))]

    monkeypatch.setattr(runtime, "InferenceSession", Wayward)
    command = ["fold", str(write(tmp_path, "N, 5", "y = Relu(x)")), str(tmp_path / "model.h5")]
    assert main(command) == 0
    assert "ONNX's reference, from which ONNX Runtime differs" in capsys.readouterr().out
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Tanh"])
    assert main(command) == 1
    how = "by 1" if size == 5 else "in shape"
    assert f"reference disagree on this file, {how}" in capsys.readouterr().err

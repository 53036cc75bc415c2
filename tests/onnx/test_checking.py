"""The comparison of a converted file with ONNX Runtime."""

import numpy as np

import nplayers as nl
from nplayers.cli import main
from tests.support.checks import assert_close
from tests.support.onnx_files import write


def test_int8_weights_pass_the_check(rng, tmp_path, capsys):
    weights = rng.integers(-127, 128, (64, 32), dtype=np.int8)
    body = "w = DequantizeLinear (q, s, z) y = MatMul (x, w)"
    path = write(tmp_path, "N, 64", body, 21, q=weights, s=np.float32(0.01), z=np.int8(0))
    assert main(["fold", str(path), str(tmp_path / "model.h5")]) == 0
    assert "largest difference from ONNX Runtime" in capsys.readouterr().out
    x = rng.standard_normal((3, 64), np.float32)
    assert_close(nl.load(tmp_path / "model.h5")(x), x @ (0.01 * weights), 1e-5)

"""Networks moved from PyTorch keep their outputs all the way to an artifact, and through ONNX."""

import numpy as np
import pytest

import nplayers as nl
from tests.support import zoo
from tests.support.checks import assert_close
from tests.support.onnx_files import assert_imports, run_in_runtime
from tests.support.torch_export import export, torch


@pytest.mark.parametrize("name", zoo.NAMES)
def test_moved_network(name, rng, tmp_path):
    theirs, ours = zoo.in_both(name)
    x = rng.standard_normal((3, *ours.shape), np.float32)
    expected = theirs(torch.from_numpy(x)).detach().numpy()
    assert_close(ours(x).numpy(), expected, 1e-5)

    nl.fold(ours, ours.shape).save(tmp_path / "model.h5")
    program = nl.load(tmp_path / "model.h5")
    assert_close(program(x), expected, 1e-5)

    nl.export.to_onnx(program, path := tmp_path / "model.onnx")
    assert_close(run_in_runtime(path, x), expected.reshape(len(x), -1), 1e-5)
    assert_close(nl.from_onnx(path)(x).numpy(), expected, 1e-5)


@pytest.mark.parametrize("name", ["Shuffle", "Wave", "UNet", "Attention"])
def test_their_export(name, tmp_path):
    theirs, _ = zoo.in_both(name)
    assert_imports(export(theirs, theirs.shape, tmp_path / "model.onnx", dynamo=False, free=True))

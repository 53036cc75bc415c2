"""Whole networks: published files, our own exports, and training what was imported."""

import numpy as np
import pytest

import nplayers as nl
from nplayers import datasets
from nplayers.export import to_onnx
from nplayers.models import PRESETS, build
from nplayers.onnx import from_onnx
from tests.support.checks import assert_close
from tests.support.onnx_files import assert_imports, write

# resnet50 is slow, and has no layer that resnet18 lacks.
ORDINARY = [name for name in PRESETS if not name.startswith("tcnn") and name != "resnet50"]


@pytest.mark.parametrize(
    ("name", "shape", "white"),
    [
        ("mlperf-resnet8-tf2onnx", (32, 32, 3), 255),
        ("mlperf-vww-tf2onnx", (96, 96, 3), 1),
        ("akamaster-resnet20-pytorch", (3, 32, 32), 1),
        ("zoo-mnist-8", (1, 28, 28), 1),
    ],
)
def test_published_files(name, shape, white, test_data, rng):
    x = white * rng.random((3, *shape), np.float32)
    assert assert_imports(test_data / "models" / f"{name}.onnx", x).input_shape == shape


@pytest.mark.parametrize("name", ORDINARY)
def test_presets_survive_export_and_import(name, tmp_path, rng):
    nl.manual_seed(0)
    shape = (3, 32, 32) if name == "resnet18" else PRESETS[name].input_shape
    program = nl.fold(build(name, 5, shape), shape, strategy="layers")
    to_onnx(program, tmp_path / "model.onnx")
    model, x = from_onnx(tmp_path / "model.onnx"), rng.random((2, *shape), np.float32)
    assert_close(model(x).numpy(), program(x), 1e-4)
    assert_close(nl.fold(model, shape)(x), program(x), 1e-4)


@pytest.mark.parametrize(("name", "operator"), [("lenet-cl", "Transpose"), ("tcnn-mnist", "Conv")])
def test_collapsed_blocks_and_tensor_layers_are_refused_by_name(name, operator, tmp_path):
    shape = (1, 16, 16)
    to_onnx(nl.fold(build(name, 5, shape), shape, strategy="collapse"), tmp_path / "m.onnx")
    with pytest.raises(ValueError, match=f"{operator}.*batch"):
        from_onnx(tmp_path / "m.onnx")


def test_every_weight_trains(tmp_path, rng):
    body = """c = Conv<pads=[0,1]>(x, w)  a = Add(c, b)  r = Relu(a)  f = Flatten(r)
        g = Gemm(f, d, e)  y = Softmax(g)"""
    path = write(tmp_path, "1,2,4", body, w=(4, 2, 2), b=(4, 1), d=(16, 2), e=(2,))
    model, x = from_onnx(path, logits=True), rng.normal(size=(256, 2, 4)).astype(np.float32)
    data, before = (x, (x[:, 0, 0] > 0).astype(int)), model.state_dict()
    nl.fit(model, data, epochs=15, batch_size=32, lr=0.03, seed=0, progress=False)
    assert len(before) == 4
    assert all((before[key] != array).any() for key, array in model.state_dict().items())
    assert nl.evaluate(nl.fold(model, (2, 4)), data).accuracy > 0.95


def test_fine_tuning_a_published_model(test_data, tmp_path):
    digits = datasets.load("mnist", test_data, "test")
    x, labels = 255 - digits.take(slice(900)), digits.labels[:900]  # Black on white is new to it.
    train, held_out = (x[:600], labels[:600]), (x[600:], labels[600:])
    path, saved = test_data / "models" / "zoo-mnist-8.onnx", tmp_path / "checkpoint.h5"
    model = from_onnx(path)
    with pytest.raises(ValueError, match="does not say what scale"):
        nl.evaluate(model, held_out)
    before = nl.evaluate(model, (held_out[0] / 255, held_out[1])).accuracy
    nl.fit(
        model, train, epochs=3, batch_size=32, lr=0.003, seed=0, checkpoint=saved, progress=False
    )
    assert (
        before
        < 0.6
        < 0.85
        < nl.evaluate(nl.load_checkpoint(saved, from_onnx(path)), held_out).accuracy
    )

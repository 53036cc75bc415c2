"""The reference vectors, from the implementations of the papers' authors."""

import json

import h5py
import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.layers import from_config
from tests.support.checks import assert_close, joined


def cases(path, **options):
    """Each case's name, its model in float64 with the case's parameters, and its arrays."""
    with h5py.File(path) as file:
        assert len(file) > 0
        for name, group in file.items():
            config = json.loads(group.attrs["model"])
            if "preset" in config and options:
                continue
            model = _model(config, options).to(dtype=np.float64)
            stored = group["parameter"].values()
            for parameter, values in zip(model.parameters(), stored, strict=True):
                assert parameter.shape == values.shape
                parameter.data = values[()].astype(np.float64)
            arrays = {
                key: group[key][()].astype(np.float64)
                for key in ("input", "output", "output_grad", "input_grad")
            }
            arrays["parameter_grad"] = joined(g[()] for g in group["parameter_grad"].values())
            yield name, model, arrays


def _model(config, options):
    if "preset" in config:
        return nl.models.build(config["preset"])
    for layer in config.get("layers", [config]):
        if "kernel_size" in layer:
            layer.update(options)
    return from_config(config)


@pytest.mark.parametrize("options", [{}, {"algorithm": "toeplitz"}], ids=["auto", "toeplitz"])
@pytest.mark.parametrize("file", ["conformal.h5", "tensor.h5"])
def test_outputs_and_gradients(file, options, test_data, device, subtests):
    for name, model, case in cases(test_data / "golden" / file, **options):
        with subtests.test(name):
            x = nl.Tensor(to_device(case["input"], device), requires_grad=True)
            y = model.to(device)(x)
            y.backward(to_device(case["output_grad"], device))
            assert_close(y.data, case["output"], 1e-9)
            assert_close(x.grad, case["input_grad"], 1e-9)
            gradients = joined(parameter.grad for parameter in model.parameters())
            # That one case's parameter gradients are stored as float32.
            assert_close(gradients, case["parameter_grad"], 1e-6 if name == "tcnn0" else 1e-9)


@pytest.mark.parametrize("strategy", ["layers", "collapse", "auto"])
def test_folds(strategy, test_data, device, subtests):
    for name, model, case in cases(test_data / "golden" / "conformal.h5"):
        with subtests.test(name):
            program = nl.fold(model, case["input"].shape[1:], strategy=strategy, tolerance=0)
            assert_close(program.to(device)(case["input"]), case["output"], 1e-9)


def test_the_papers_matrices(test_data, subtests):
    for name, model, case in cases(test_data / "golden" / "conformal.h5"):
        with subtests.test(name):
            l_m, l_t = model.matrices(case["input"].shape[1:])
            for x, expected in zip(case["input"], case["output"], strict=True):
                point = np.append(x, np.linalg.norm(x.ravel()))
                y = l_m @ point
                y[-1] += point @ (l_t @ point)
                assert_close(y[:-1] / y[-1], expected.ravel(), 1e-9)


@pytest.mark.parametrize("file", ["conformal.h5", "tensor.h5"])
def test_float32_on_each_engine(file, test_data, each_engine, subtests):
    for name, model, case in cases(test_data / "golden" / file):
        with subtests.test(name):
            x = nl.Tensor(case["input"].astype(np.float32), requires_grad=True)
            y = model.to(dtype=np.float32)(x)
            y.backward(case["output_grad"])
            gradients = joined(parameter.grad for parameter in model.parameters())
            assert_close(y.data, case["output"], 1e-4)
            assert_close(x.grad, case["input_grad"], 1e-4)
            assert_close(gradients, case["parameter_grad"], 1e-4)

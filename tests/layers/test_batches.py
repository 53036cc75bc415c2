"""Batches that are odd but right, and ones that are wrong."""

import re

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host
from tests.support import random_layers
from tests.support.checks import joined
from tests.support.random_layers import sample_shape, seeded


@pytest.mark.parametrize("training", [True, False])
def test_an_empty_batch_through_random_stacks(training, device):
    for seed in range(24):
        rng = seeded(seed)
        shape = sample_shape(rng, seed % 4)
        model = random_layers.stack(rng, shape, 8).to(device).train(training)
        x = nl.Tensor(to_device(np.zeros((0, *shape), np.float32), device), requires_grad=True)
        y = model(x)
        y.sum().backward()
        assert y.shape == (0, *model.output_shape(shape)) and x.grad.shape == x.shape
        assert not joined(parameter.grad for parameter in model.parameters()).any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nl.Conv2d(16, 16, 3),
        lambda: nl.Conv2d(16, 2, 3, algorithm="toeplitz"),
        lambda: nl.AvgPool2d(2, algorithm="toeplitz"),
        nl.Dropout,
    ],
)
def test_an_empty_batch_on_the_other_paths(make, device):
    x = nl.Tensor(to_device(np.zeros((0, 16, 6, 6), np.float32), device), requires_grad=True)
    make().to(device)(x).sum().backward()
    assert to_host(x.grad).shape == x.shape


WRONG = {
    "channels last": (lambda: nl.Conv2d(3, 4, 3), (2, 8, 8, 3), "3"),
    "no batch axis": (lambda: nl.Conv2d(3, 4, 3), (3, 8, 8), "3"),
    "kernel too large": (lambda: nl.Conv2d(3, 4, 5), (2, 3, 4, 9), "5"),
    "dilated kernel too large": (lambda: nl.Conv1d(1, 1, 3, dilation=3), (2, 1, 6), "7"),
    "transposed": (lambda: nl.ConvTranspose2d(3, 4, 3), (2, 8, 8, 5), "3"),
    "window too large": (lambda: nl.AvgPool2d(5), (2, 3, 4, 4), "5"),
    "no batch axis to pool": (lambda: nl.MaxPool2d(2), (3, 8, 8), "N"),
    "features": (lambda: nl.Linear(7, 3), (2, 6), "7"),
    "BatchNorm": (lambda: nl.BatchNorm(7), (2, 8, 8, 3), "7"),
    "PReLU": (lambda: nl.PReLU(7), (2, 8, 8, 3), "7"),
    "Normalize": (lambda: nl.Normalize([0] * 7, [1] * 7), (2, 8, 8, 3), "7"),
    "ToNeurons": (nl.ToNeurons, (3, 8, 8), "N"),
    "Residual": (lambda: nl.Residual(nl.Conv2d(3, 1, 1)), (2, 3, 8, 8), "1"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_shape_names_the_layer_and_both_shapes(name):
    make, shape, expected = WRONG[name]
    layer = make()
    for model in (layer, nl.Sequential(layer, nl.PReLU()), nl.Sequential(layer, nl.ReSPro())):
        with pytest.raises(ValueError, match=type(layer).__name__) as error:
            model(np.zeros(shape, np.float32))
        given = ", ".join(map(str, shape[1:]))
        assert given in str(error.value)
        assert re.search(rf"\b{expected}\b", str(error.value).replace(given, ""))
        with pytest.raises(ValueError, match=type(layer).__name__):
            model.output_shape(shape[1:])


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: nl.Conv2d(3, 4, 0), "kernel_size"),
        (lambda: nl.Conv2d(3, 4, (3, 3, 3)), "kernel_size"),
        (lambda: nl.Conv2d(3, 4, 2.5), "kernel_size"),
        (lambda: nl.Conv2d(3, 4, 3, stride=0), "stride"),
        (lambda: nl.Conv2d(3, 4, 3, padding=-1), "padding"),
        (lambda: nl.Conv2d(3, 4, 3, groups=2), "groups"),
        (lambda: nl.Conv2d(0, 4, 3), "channels"),
        (lambda: nl.Conv2d(3, 4, 3, algorithm="fft"), "fft"),
        (lambda: nl.ConvTranspose1d(1, 1, 3, output_padding=1), "output_padding"),
        (lambda: nl.AvgPool2d(2, padding=2), "padding"),
        (lambda: nl.MaxPool2d(2, padding=2), "padding"),
        (lambda: nl.Dropout(1.5), "1.5"),
        (lambda: nl.Hardtanh(1, -1), "lower limit"),
        (lambda: nl.Sequential(nl.ReLU), "ReLU"),
    ],
)
def test_a_wrong_argument_is_named(make, named):
    with pytest.raises((ValueError, TypeError), match=named):
        make()


def test_models_take_floats():
    with pytest.raises((TypeError, ValueError), match="uint8"):
        nl.Conv2d(3, 4, 3)(np.zeros((1, 3, 8, 8), np.uint8))


def test_a_float64_batch_in_a_float32_model(rng):
    model, batch = nl.Sequential(nl.Conv1d(2, 3, 3), nl.ReSPro()), rng.standard_normal((2, 2, 5))
    y = model(batch)
    y.sum().backward()
    np.testing.assert_allclose(y.numpy(), model(batch.astype(np.float32)).numpy(), atol=1e-6)
    assert model[0].weight.grad.dtype == np.float32


@pytest.mark.parametrize("make", [lambda: nl.Linear(2, 2), nl.Rescale])
def test_a_batch_goes_to_the_models_device(make, device):
    assert make().to(device)(np.ones((1, 2), np.float32)).device == device

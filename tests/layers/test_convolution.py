"""Convolutions of all kinds against PyTorch, and tensor convolutions against their definition."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd import grad
from nplayers.autograd.backend import to_device
from tests.support import random_layers
from tests.support.checks import assert_close, assert_matches_pytorch
from tests.support.random_layers import integers, sample_shape, seeded

each_dtype = pytest.mark.parametrize("dtype", [np.float64, np.float32])
each_algorithm = pytest.mark.parametrize("algorithm", ["auto", "toeplitz"])


@each_dtype
@each_algorithm
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("make", [random_layers.convolution, random_layers.transposed_convolution])
def test_random_options(make, axes, algorithm, dtype, device):
    for seed in range(20 if algorithm == "auto" else 6):
        rng = seeded(seed)
        shape = sample_shape(rng, axes)
        layer = make(rng, shape, algorithm=algorithm)
        assert_matches_pytorch(layer, (integers(rng, 1, 5), *shape), rng, device, dtype)


@each_dtype
@each_algorithm
@pytest.mark.parametrize("rank", [0, 1, 2, 4])
def test_random_tensor_convolutions(rank, algorithm, dtype, device):
    for seed in range(10):
        rng = seeded(seed)
        shape = (integers(rng, 1, 3), *integers(rng, 2, 6, 2), *integers(rng, 1, 3, rank))
        layer = random_layers.tensor_convolution(rng, shape, algorithm=algorithm)
        assert_matches_pytorch(layer, (integers(rng, 1, 3), *shape), rng, device, dtype)


@each_dtype
@pytest.mark.parametrize("make", [nl.Conv2d, nl.ConvTranspose2d])
def test_tall_kernels_on_many_images(make, dtype):
    """From 32 images on, these take another way than the small batches above."""
    for seed in range(15):
        rng = seeded(seed)
        channels, outputs = integers(rng, 1, 6, 2)
        kernel, stride = (integers(rng, 4, 6), integers(rng, 1, 5)), (1, integers(rng, 1, 3))
        layer = make(channels, outputs, kernel, stride, bias=bool(seed % 2))
        shape = (integers(rng, 32, 80), channels, *integers(rng, 6, 14, 2))
        assert_matches_pytorch(layer, shape, rng, "cpu", dtype)


def test_named_paddings():
    assert nl.Conv2d(1, 1, (3, 5), padding="same", dilation=2).output_shape((1, 7, 8)) == (1, 7, 8)
    assert nl.Conv2d(1, 1, (3, 5), padding="valid").output_shape((1, 7, 8)) == (1, 5, 4)


@pytest.mark.parametrize("frozen", ["input", "weight"])
@pytest.mark.parametrize("make", [nl.Conv2d, nl.ConvTranspose2d])
def test_one_gradient_alone_equals_its_share_of_both(make, frozen, rng, device):
    layer = make(16, 16, 3).to(device)
    x = nl.Tensor(to_device(rng.standard_normal((2, 16, 6, 7), np.float32), device), True)
    upstream = rng.standard_normal(layer(x).shape, np.float32)
    still, moving = (x, layer.weight) if frozen == "input" else (layer.weight, x)
    (expected,) = grad(layer(x), [moving], upstream)
    still.requires_grad = False
    layer(x).backward(upstream)
    assert still.grad is None
    assert_close(moving.grad, expected, 1e-5)


def test_the_papers_tensor_neuron(rng, device):
    layer = nl.TensorConv2d(1, 1, 3, contract=(3, 4), produce=(7, 8))
    assert layer.weight.shape == (1, 1, 3, 3, 4, 3, 7, 8)
    assert layer.output_shape((1, 5, 5, 1, 2, 3, 4)) == (1, 3, 3, 1, 2, 7, 8)
    assert_matches_pytorch(layer, (2, 1, 5, 5, 1, 2, 3, 4), rng, device)


def test_neurons_that_do_not_match_show_both_shapes():
    layer = nl.TensorConv2d(1, 1, 3, contract=(3, 4), produce=(2,))
    with pytest.raises(ValueError, match="TensorConv2d") as error:
        layer(np.zeros((2, 1, 5, 5, 4, 3), np.float32))
    assert "3, 4" in str(error.value) and "4, 3" in str(error.value)


def test_to_neurons(rng, device):
    assert nl.ToNeurons().output_shape((3, 4, 5)) == (1, 4, 5, 3, 1)
    assert_matches_pytorch(nl.ToNeurons(), (2, 3, 4, 5), rng, device)


def test_tensor_convolution_starts_he_normal():
    nl.manual_seed(0)
    weight = nl.TensorConv2d(2, 4, 3, contract=(6, 6), produce=(5, 5)).weight.numpy()
    assert weight.std() == pytest.approx(np.sqrt(2 / (2 * 9 * 36)), rel=0.02)
    assert np.abs(weight).max() > 3 * weight.std()


@each_algorithm
def test_follows_a_changed_weight(algorithm, rng):
    layer = nl.Conv2d(2, 3, 3, bias=False, algorithm=algorithm)
    x = rng.standard_normal((2, 2, 5, 5), np.float32)
    before = layer(x).numpy().copy()
    layer.weight.data = 2 * layer.weight.data
    assert_close(layer(x).data, 2 * before, 1e-6)

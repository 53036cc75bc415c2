"""Pooling against PyTorch."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host
from tests.support import random_layers
from tests.support.checks import assert_close, assert_matches_pytorch
from tests.support.random_layers import integers, sample_shape, seeded

KINDS = {
    "average": random_layers.average_pool,
    "toeplitz": lambda rng, shape: random_layers.average_pool(rng, shape, algorithm="toeplitz"),
    "max": random_layers.max_pool,
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_random_options(kind, axes, dtype, device):
    for seed in range(12):
        rng = seeded(seed)
        shape = sample_shape(rng, axes)
        layer = KINDS[kind](rng, shape)
        assert_matches_pytorch(layer, (integers(rng, 1, 4), *shape), rng, device, dtype)


@pytest.mark.parametrize("pool", [nl.AvgPool2d, nl.MaxPool2d])
@pytest.mark.parametrize("size", [(8, 8), (7, 9)])
def test_stride_defaults_to_the_window(pool, size, rng, device):
    assert_matches_pytorch(pool(2), (3, 4, *size), rng, device)


@pytest.mark.parametrize(("count_include_pad", "corner"), [(True, 4 / 9), (False, 1)])
def test_padding_in_the_average_also_after_saving(count_include_pad, corner, tmp_path):
    layer = nl.AvgPool2d(3, stride=1, padding=1, count_include_pad=count_include_pad)
    ones = np.ones((1, 1, 4, 4), np.float32)
    expected = layer(ones).numpy()
    assert expected[0, 0, 0, 0] == pytest.approx(corner)
    for strategy in ("layers", "collapse"):
        nl.fold(layer, (1, 4, 4), strategy=strategy).save(tmp_path / "pool.h5")
        assert_close(nl.load(tmp_path / "pool.h5")(ones), expected, 1e-6)


def test_a_tie_sends_the_gradient_to_the_first_maximum(device):
    x = nl.Tensor(to_device(np.zeros((1, 1, 2, 4)), device), requires_grad=True)
    nl.MaxPool2d(2)(x).sum().backward()
    assert to_host(x.grad)[0, 0].tolist() == [[1, 0, 1, 0], [0, 0, 0, 0]]


def test_max_pool_keeps_nan(device):
    y = nl.MaxPool1d(2)(to_device(np.array([[[1, np.nan, np.nan, 1, 2, 3]]]), device))
    np.testing.assert_array_equal(y.numpy(), [[[np.nan, np.nan, 3]]])

"""A BatchNorm's output is computed late, and nobody can tell."""

import copy

import numpy as np
import pytest

import nplayers as nl
from nplayers import functional as F
from nplayers.autograd import grad
from nplayers.kernels import channels


@pytest.fixture
def x(rng, device):
    values = rng.normal(size=(4, 3, 5, 5)).astype(np.float32)
    return nl.Tensor(values, requires_grad=True).to(device) * 1


@pytest.fixture
def norm(device):
    return nl.BatchNorm2d(3).to(device)


def standardized(x):
    x = x.numpy()
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        (lambda y, x: F.relu(y), lambda y, x: y.clip(0)),
        (lambda y, x: F.relu(y + x, inplace=True), lambda y, x: (y + x).clip(0)),
        (lambda y, x: nl.Hardtanh()(x + y), lambda y, x: (y + x).clip(-1, 1)),
        (lambda y, x: y + x, lambda y, x: y + x),
    ],
)
def test_a_sum_and_a_clip_share_its_pass(x, norm, monkeypatch, written, wanted):
    nl.set_engine("numpy")
    calls, kernel = [], channels.scale_shift
    monkeypatch.setattr(channels, "scale_shift", lambda *a: calls.append(a) or kernel(*a))
    y = norm(x)
    found = written(y, x).numpy()
    np.testing.assert_allclose(found, wanted(standardized(x), x.numpy()), atol=1e-5)
    assert len(calls) == 1
    np.testing.assert_allclose(y.numpy(), standardized(x), atol=1e-5)


def test_it_has_a_gradient_of_its_own(x, norm):
    y = norm(x)
    total = y + x
    for each in grad(F.relu(total).sum(), [y, total]):
        np.testing.assert_array_equal(nl.Tensor(each).numpy(), total.numpy() > 0)


def test_later_changes_do_not_reach_it(x, norm):
    leaf, wanted = nl.Tensor(x.data.copy()), standardized(x) + x.numpy()
    sums = norm(x) + x, norm(x) + leaf, norm(leaf) + x
    x += 1
    leaf.data[...] = 0
    norm.weight.data[...] = 2
    for each in sums:
        np.testing.assert_allclose(each.numpy(), wanted, atol=1e-5)


def test_it_behaves_as_a_tensor(x, norm):
    y = norm(x)
    assert (y.shape, y.ndim, y.dtype, y.device, len(y)) == (x.shape, 4, x.dtype, x.device, 4)
    assert repr(norm(x)).startswith("Tensor(") and not hasattr(norm(x), "nothing")
    np.testing.assert_array_equal(copy.copy(norm(x)).numpy(), y.numpy())
    y = norm(x)
    y.data = x.data
    np.testing.assert_array_equal(F.relu(y).numpy(), x.numpy().clip(0))

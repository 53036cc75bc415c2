"""Linear, the activations, Dropout and the layers that only reshape."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host
from nplayers.layers import training_step
from tests.support.checks import assert_close, assert_matches_pytorch, shaken

LAYERS = {
    "ReLU": nl.ReLU,
    "PReLU": nl.PReLU,
    "PReLU a channel": lambda: nl.PReLU(3),
    "PReLU above one": lambda: nl.PReLU(init=2.5),
    "PReLU below zero": lambda: nl.PReLU(init=-2.5),
    "Hardtanh": nl.Hardtanh,
    "Hardtanh with limits": lambda: nl.Hardtanh(0.25, 1.5),
    "Linear": lambda: nl.Linear(3, 5),
    "Linear without bias": lambda: nl.Linear(3, 1, bias=False),
    "Flatten": nl.Flatten,
    "Flatten the last axis": lambda: nl.Flatten(-1),
    "Identity": nl.Identity,
    "Dropout in evaluation": lambda: nl.Dropout().eval(),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", LAYERS)
def test_against_pytorch(name, dtype, rng, device):
    for shape in [(4, 3), (1, 3, 3), (2, 3, 4, 3), (2, 3, 2, 2, 2, 3)]:
        assert_matches_pytorch(shaken(LAYERS[name](), rng), shape, rng, device, dtype)


def test_flatten_some_axes(rng, device):
    assert_matches_pytorch(nl.Flatten(2, -2), (2, 3, 4, 5, 6), rng, device)


@pytest.mark.parametrize("make", [nl.ReLU, nl.PReLU, nl.Hardtanh])
def test_activations_pass_nan_on(make, device):
    """Or a run that diverges would not be seen to."""
    x = to_device(np.full((1, 2), np.nan, np.float32), device)
    assert np.isnan(make().to(device)(x).numpy()).all()


@pytest.mark.parametrize(
    ("make", "expected"),
    [(nl.ReLU, [0, 0, 1]), (nl.PReLU, [0.25, 0.25, 1]), (nl.Hardtanh, [0, 1, 0])],
)
def test_gradients_at_the_corners_are_pytorchs(make, expected, device):
    x = nl.Tensor(to_device(np.float32([[-1, 0, 1]]), device), requires_grad=True)
    make().to(device)(x).sum().backward()
    assert x.grad.tolist() == [expected]


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_dropout_drops_and_scales(p, rng, device):
    batch, upstream = rng.uniform(1, 2, (2, 40, 5, 100)).astype(np.float32)
    x = nl.Tensor(to_device(batch, device), requires_grad=True)
    y = nl.Dropout(p)(x)
    y.backward(to_device(upstream, device))
    kept = y.numpy() != 0
    assert kept.mean() == pytest.approx(1 - p, abs=0.015)
    assert y.dtype == np.float32
    assert_close(y.data, kept * batch / (1 - p or 1), 1e-6)
    assert_close(x.grad, kept * upstream / (1 - p or 1), 1e-6)


def kept_by_two_dropouts(count, device, **step):
    model = nl.Sequential(nl.Dropout(), nl.Dropout())
    with training_step(**step):
        return to_host(model(to_device(np.ones((count, 999), np.float32), device)).data) != 0


def test_dropout_draws_from_the_seed_the_step_and_the_samples_place(device):
    whole = kept_by_two_dropouts(8, device, seed=1, index=5)
    share = kept_by_two_dropouts(3, device, seed=1, index=5, offset=5, total=8)
    np.testing.assert_array_equal(share, whole[5:])
    assert whole.mean() == pytest.approx(1 / 4, abs=0.02)
    for other in (
        kept_by_two_dropouts(8, device, seed=2, index=5),
        kept_by_two_dropouts(8, device, seed=1, index=6),
        np.roll(whole, 1, axis=0),
        np.roll(whole, 1, axis=1),
    ):
        assert (whole & other).mean() == pytest.approx(1 / 16, abs=0.012)


def test_dropout_outside_a_step_follows_manual_seed():
    def two_draws():
        nl.manual_seed(3)
        return [nl.Dropout()(np.ones((2, 50), np.float32)).numpy().tolist() for _ in range(2)]

    first, second = two_draws()
    assert first != second and [first, second] == two_draws()

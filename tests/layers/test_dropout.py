"""Dropout of whole channels."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host
from nplayers.layers import training_step


@pytest.mark.parametrize("places", [(3, 4), (5,)])
def test_a_channel_is_zeroed_or_scaled_as_one(places, rng, device, each_engine):
    inputs = rng.uniform(1, 2, (50, 40, *places)).astype(np.float32)
    x = nl.Tensor(to_device(inputs, device), requires_grad=True)
    y = nl.Dropout2d(0.25)(x)
    y.backward(x.data)
    factors = (y.numpy() / inputs).reshape(2000, -1)
    kept = factors[:, :1] > 0
    np.testing.assert_allclose(factors, np.broadcast_to(kept / 0.75, factors.shape), 1e-6)
    np.testing.assert_allclose(to_host(x.grad), y.numpy(), 1e-6)
    assert kept.mean() == pytest.approx(0.75, abs=0.04)


def test_a_share_of_a_batch_drops_the_channels_that_the_whole_does():
    x, layer = np.ones((6, 9, 2, 2), np.float32), nl.Dropout2d()
    with training_step(1, 2):
        whole = layer(x).numpy()
    with training_step(1, 2, offset=4):
        np.testing.assert_array_equal(layer(x[4:]).numpy(), whole[4:])

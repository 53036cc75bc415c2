"""A `forward` that computes something else for a batch of one is refused."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.tracing import TraceError
from tests.support.checks import assert_close


class Calling(nl.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x if len(x) == 1 else x.tanh(),
        lambda x: x * 1.01 if x.shape[0] < 2 else x,
        lambda x: x[:, :1] if len(x) == 1 else x,
    ],
)
def test_another_function_is_refused(forward):
    with pytest.raises(TraceError, match="batch of one sample"):
        nl.fold(Calling(forward), (3, 1, 4))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.squeeze(),
        lambda x: x.mean((2, 3), keepdims=True).squeeze().tanh(),
        lambda x: x.unsqueeze(0).tanh().squeeze(0),
        lambda x: x.reshape(1, len(x), -1).swapaxes(0, 1) * np.arange(12),
        lambda x: x + x if len(x) == 1 else 2 * x,
    ],
)
def test_the_same_function_is_folded(forward, rng):
    model, x = Calling(forward), rng.standard_normal((5, 3, 1, 4), np.float32)
    assert_close(nl.fold(model, (3, 1, 4))(x), model(x).data, 1e-6)

"""A `forward` that branches on the size of its batch is refused, whatever the size."""

import numpy as np
import pytest

import nplayers as nl
from tests.support.checks import assert_close

LIMIT = 100_000


class Calling(nl.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


def by_a_variable(x):
    count = len(x)
    is_large = count * 4 > 1000
    return x.tanh() if is_large else x


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.tanh() if len(x) >= 128 else x,
        lambda x: x.tanh() if x.shape[0] == 32 else x,
        lambda x: x.tanh() if len(x) == LIMIT else x,
        lambda x: x.tanh() if 100 < len(x) < 110 else x,
        lambda x: x if len(x) % 16 else x.tanh(),
        lambda x: x.tanh() if len(x) in (8, 256) else x,
        lambda x: x.tanh() if len(x) in {8, 256} else x,
        lambda x: x.tanh() if x.size > 1e6 else x,
        lambda x: x.tanh() if x.shape == (10, 3, 4) else x,
        lambda x: x.tanh() if int(x.shape[0]) > 500 else x,
        lambda x: x.tanh() if np.prod(x.shape) > 5000 else x,
        lambda x: x * (1 + len(x) // 128),
        lambda x: x * max(len(x), 100),
        lambda x: x / x.numpy().max() if len(x) == 1 else x,
        lambda x: x - x.mean(0) if x.shape[0] > 100 else x,
        by_a_variable,
    ],
)
def test_a_branch_is_refused(forward):
    with pytest.raises(nl.TraceError, match=r"size of the batch|batch of one"):
        nl.fold(Calling(forward), (3, 4))
    assert "len" not in globals()


def asserting(x):
    assert 0 < len(x) <= 1024 and x.shape == (x * 2).shape and len(x.shape) == 3
    return x.tanh()


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.reshape(len(x), -1),
        lambda x: x.reshape(int(x.shape[0]), x.size // len(x)),
        lambda x: x + np.ones((len(x), 1, 4), np.float32),
        lambda x: x.tanh() if len(x) else x,
        lambda x: x.tanh() if x.shape[1] > 2 else x,
        asserting,
    ],
)
def test_other_uses_of_the_size_fold(forward, rng):
    model, x = Calling(forward), rng.standard_normal((5, 3, 4), np.float32)
    assert_close(nl.fold(model, (3, 4))(x), model(x).data, 1e-6)

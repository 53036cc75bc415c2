"""A block gives a batch what it gives each sample, though a batch takes other kernels."""

import numpy as np
import pytest

from nplayers import runtime as rt
from tests.support.checks import LAYOUTS, assert_close, laid_out


def conv(rng, inputs, outputs, taps, **window):
    weight = rng.standard_normal((outputs, inputs, *taps))
    return rt.Convolution(weight, rng.standard_normal(outputs), **window)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_convolutions_and_poolings_of_any_geometry(layout, rng):
    first = [conv(rng, 3, 5, (3, 2), padding=(2, 1), stride=(1, 2)), rt.AveragePool((3, 2))]
    second = [conv(rng, 5, 20, (2, 2), stride=(3, 1)), conv(rng, 20, 2, (1, 1))]
    block = rt.Block([first, [], second, [rt.AveragePool((2, 1))]], [0.5, 2.0, 0.1], 3.0)
    assert block.runs_batch_last((3, 16, 23), 17) and not block.runs_batch_last((3, 16, 23), 1)
    for count in (17, 24, 17):
        x = rng.standard_normal((count, 3, 16, 23))
        earlier = block.run(laid_out(x, layout, "cpu"))
        block.run(2 * x)  # A result is not left in scratch memory.
        assert_close(earlier, np.concatenate([block.run(each[None]) for each in x]))


@pytest.mark.parametrize("size", [0, 1e-25, 1e25, np.nan])
def test_a_sample_whose_squares_leave_float32(size, rng):
    weight = rng.standard_normal((4, 2, 3, 3))
    exact = rt.Block([[rt.Convolution(weight)], []], [0.5], 1.0)
    x = rng.standard_normal((16, 2, 6, 6))
    x[3] *= size
    found = exact.map_arrays(np.float32).run(np.float32(x))
    for ours, sample in zip(found, x, strict=True):
        expected = exact.run(sample[None])[0]
        np.testing.assert_allclose(ours, expected, atol=1e-5 * np.nan_to_num(expected).max())

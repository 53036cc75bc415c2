"""What a step starts from, in C, against the batches that NumPy prepares."""

import numpy as np
import pytest

from nplayers.datasets import Dataset, batches
from nplayers.kernels import batches as kernels


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(7,), (2, 9), (3, 5, 6), (2, 4, 5, 4), (1, 4, 4, 4, 4)])
@pytest.mark.parametrize("order", "CF")
def test_gathering(both, rng, dtype, shape, order):
    whole = Dataset(rng.integers(1, 256, (30, *shape)).astype(dtype, order), np.arange(30) % 2)
    for data, reflect in (whole, False), (whole.subset(slice(None, None, -2)), True):
        options = {"shuffle": True, "reflect": reflect}
        options |= {"crop": 3, "flip": True} if len(shape) > 1 else {}
        (picks,), (wanted,) = (
            batches(data, 30, deferred=each, **options) for each in (True, False)
        )
        for found in both(lambda: kernels.take(*data.storage(), picks.inputs, reflect)):  # noqa: B023
            np.testing.assert_array_equal(found, wanted.inputs, strict=True)
    assert both.calls["take_batch"] == (2 if len(shape) < 5 else 0)


@pytest.mark.parametrize(
    ("before", "after"), [((32, 16), (24, 12)), ((9, 7), (2, 7)), ((50,), (13,))]
)
def test_shrinking(both, rng, before, after):
    pixels = rng.integers(0, 256, (5, 3, *before), np.uint8)
    found, wanted = both(lambda: kernels.shrunk(pixels, after))
    assert found.dtype == np.uint8 and abs(found.astype(int) - wanted).max() <= 1
    assert (found != wanted).mean() < 0.02  # Only a tie may round the other way.
    np.testing.assert_array_equal(*both(lambda: kernels.from_pixels(pixels, np.float32)))
    np.testing.assert_allclose(*both(lambda: kernels.shrunk(pixels.astype("f"), after)), rtol=1e-6)
    assert {"shrink", "from_pixels"} <= set(both.calls)


def test_random_words_are_numpys(both, rng):
    for seed, index, draw in [(0, 0, 0), *rng.integers(0, 2**32, (5, 3)).tolist()]:
        found, wanted = both(lambda: kernels.random_words(np.array(index), seed, draw))  # noqa: B023
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert both.calls["random_words"] == 6

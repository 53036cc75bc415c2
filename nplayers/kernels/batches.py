"""What a training step starts from: its samples, perhaps shrunk, and its random words."""

from typing import Any

import numpy as np

from nplayers.autograd.backend import (
    Array,
    Shape,
    array_module,
    device_cache,
    replaceable,
)
from nplayers.datasets.augmentation import cropped, mirror

from .threads import serial_blas


@replaceable
def take(samples: Array, rows: Array | None, picks: Array, reflect: bool) -> Array:
    """The batch that `datasets.batches` has deferred. `rows` are a subset's, in `samples`."""
    batch = samples[picks["row"] if rows is None else rows[picks["row"]]]
    if padding := int(abs(picks["shifts"]).max(initial=0)):
        batch = cropped(batch, picks["shifts"] + padding, padding, reflect)
    mirror(batch, picks["mirrored"])
    return np.ascontiguousarray(batch)


@replaceable
def shrunk(x: Array, sides: Shape) -> Array:
    """Samples with other sides, by means over areas. Pixels are rounded to uint8 again."""
    xp, small = array_module(x), x.astype(np.result_type(x.dtype, np.float32))
    with serial_blas:
        for before, after in zip(x.shape[2:], sides, strict=True):
            # Each product takes axis 2, and puts its result last.
            small = xp.tensordot(small, area_means(before, after, small.dtype, xp), axes=(2, 1))
    return xp.rint(small).astype(np.uint8) if x.dtype == np.uint8 else small


@device_cache(16)
def area_means(before: int, after: int, dtype: Any, xp: Any) -> Array:
    """Row i has the fraction of each old pixel in the area that the new pixel i covers."""
    edges = np.linspace(0, before, after + 1)[:, None]
    areas = np.diff((edges - np.arange(before)).clip(0, 1), axis=0) * after / before
    return xp.asarray(areas.astype(dtype))


@replaceable
def from_pixels(x: Array, dtype: Any) -> Array:
    """uint8 pixels as floats from 0 to 1."""
    floats = x.astype(dtype)
    floats /= 255
    return floats


@replaceable
def random_words(index: int | Array, seed: int, draw: int) -> Array:
    """Two uint32 words for one draw in the step `index` of a run."""
    return np.random.SeedSequence([seed, int(index), draw]).generate_state(2)

"""From a caller's array to the floats that a program computes on."""

from typing import Any

import numpy as np

from nplayers.autograd.backend import Array


def as_floats(array: Array, dtype: Any) -> Array:
    """Samples as `dtype`: uint8 pixels are divided by 255, and other numbers keep their values."""
    if array.dtype == np.uint8:
        floats = array.astype(dtype)
        floats /= 255
        return floats
    if array.dtype.kind not in "fiub":
        raise TypeError(f"inputs must be real numbers, not {array.dtype}: convert them")
    return array.astype(dtype, copy=False)

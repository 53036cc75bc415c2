"""From a caller's array to the floats that a program computes on, and the check of their scale."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array

from .info import ModelInfo

# Inputs this many times larger than any in training are taken for another unit. A lower factor
# would warn of outliers, and a higher one miss dark pictures given as 0 to 255.
_OTHER_UNIT = 16
# The samples of a batch that are looked at. A batch has one unit, so more would only cost time.
_INSPECTED = 16
# What is assumed of a model that takes pictures and has no record.
_PICTURES = ModelInfo(dtype="uint8", low=0.0, high=1.0)


def as_floats(array: Array, dtype: Any) -> Array:
    """Samples as `dtype`: uint8 pixels are divided by 255, and other numbers keep their values."""
    if array.dtype == np.uint8:
        floats = array.astype(dtype)
        floats /= 255
        return floats
    if array.dtype.kind not in "fiub":
        raise TypeError(f"inputs must be real numbers, not {array.dtype}: convert them")
    return array.astype(dtype, copy=False)


def warn_of_scale(
    batch: Array, record: ModelInfo | None, preprocessing: Mapping[str, Any] | None = None
) -> None:
    """Warn if a host batch is plainly in other units than the model was trained on."""
    is_silent = record is None or (record.low is None and not record.guessed_scale)
    if is_silent and preprocessing and "shape" in preprocessing:
        record = _PICTURES
    if record is None or not isinstance(batch, np.ndarray) or not batch.size:
        return
    if mismatch := _mismatch(batch, record):
        warnings.warn(f"{mismatch}: only uint8 is divided by 255", stacklevel=3)


def _mismatch(batch: Array, record: ModelInfo) -> str | None:
    pixels, low, high = batch.dtype == np.uint8, record.low, record.high
    if pixels and record.guessed_scale:
        return "the model does not say what scale its pixels have, so 0 to 1 is a guess"
    if low is None or high is None or batch.dtype.kind not in "iuf":
        return None
    if pixels:
        if low > -0.25 and 0.25 < high < 2:
            return None
        problem = "uint8 inputs become 0 to 1"
    else:
        head, seen = batch[:_INSPECTED], max(-low, high)
        # argmax starts up faster than max, which counts where a whole call takes microseconds.
        peak = max(head.item(head.argmax()), -head.item(head.argmin()))
        if peak > _OTHER_UNIT * seen > 0:
            problem = "the inputs are far too large"
        elif 0 < peak <= 1 and batch.ndim == 4 and low >= 0 and 128 <= high <= 255:
            problem = "the inputs go no higher than 1"
        else:
            return None
    return f"{problem}, and the model was trained on {low:.4g} to {high:.4g}"

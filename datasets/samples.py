"""Arrays as the batches that models take: their type, their order of axes and their length."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_UNEQUAL_LENGTHS = (
    "the samples differ in length or shape: datasets.pad_signals brings signals to one length"
)
# Numbers checked at a time.
_CHUNK = 1 << 20
# Floats with a shorter side than this are not taken for pictures.
_MIN_PICTURE_SIDE = 8


def as_samples(inputs: ArrayLike) -> NDArray[Any]:
    """`inputs` as a batch of uint8 or of floats."""
    array = _as_array(inputs)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"samples must be real numbers, not {array.dtype}")
    if array.ndim < 2:
        raise ValueError(f"samples must have shape (N, ...), with two axes or more: {array.shape}")
    if array.dtype == np.uint8 or array.dtype.kind == "f":
        return array
    return array.astype(np.float32)


def channels_first(samples: NDArray[Any]) -> NDArray[Any]:
    """Pictures and volumes as other libraries store them, with their channels on axis 1.

    They are (N, H, W, C) or (N, D, H, W, C), and if uint8 also (N, S, S).
    """
    shape, is_uint8 = samples.shape, samples.dtype == np.uint8
    if is_uint8 and samples.ndim == 3 and shape[1] == shape[2]:
        return samples[:, None]
    ends_in_colours = samples.ndim in (4, 5) and shape[-1] in (1, 3) and shape[1] not in (1, 3)
    if ends_in_colours and (is_uint8 or min(shape[1:-1]) >= _MIN_PICTURE_SIDE):
        return np.moveaxis(samples, -1, 1)
    return samples


def as_batch(array: NDArray[Any], shape: Sequence[int]) -> tuple[NDArray[Any], bool] | None:
    """`array` as samples of `shape`, and whether it was a single one. None if it has another shape.

    Its channels may be first or last.
    """
    for arrange in (np.asarray, channels_first):
        for batch, is_single in ((array, False), (array[None], True)):
            if arrange(batch).shape[1:] == tuple(shape):
                return as_samples(arrange(batch)), is_single
    return None


def check_finite(samples: NDArray[Any], name: str) -> None:
    """Refuse NaN and infinity, which would spread to every weight and output."""
    if samples.dtype.kind != "f":
        return
    step = max(1, _CHUNK // max(1, math.prod(samples.shape[1:])))
    for start in range(0, len(samples), step):
        finite = np.isfinite(samples[start : start + step]).all(tuple(range(1, samples.ndim)))
        if not finite.all():
            raise ValueError(f"sample {start + finite.argmin()} of {name} holds NaN or infinity")


def pad_signals(signals: Sequence[ArrayLike], length: int | None = None) -> NDArray[np.float32]:
    """Signals (steps,) or (channels, steps) of unequal length as one (N, channels, length) array.

    Each goes on at its last value up to `length`, by default the longest. Longer ones are cut.
    """
    arrays = [np.atleast_2d(np.asarray(signal, np.float32)) for signal in signals]
    if not arrays:
        raise ValueError("there are no signals to pad")
    length = length or max(array.shape[-1] for array in arrays)
    padded = np.empty((len(arrays), len(arrays[0]), length), np.float32)
    for number, (sample, array) in enumerate(zip(padded, arrays, strict=True)):
        if array.shape[:-1] != sample.shape[:-1] or not array.size:
            raise ValueError(
                f"signal {number} has shape {array.shape}, not ({len(sample)} channels, steps)"
            )
        sample[:, : array.shape[1]] = array[:, :length]
        sample[:, array.shape[1] :] = array[:, -1:]
    return padded


def _as_array(inputs: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asanyarray(inputs)
    except ValueError as error:
        raise ValueError(_UNEQUAL_LENGTHS) from error
    if array.dtype.kind != "O":
        return array
    # A frame whose columns differ in type, such as floats beside booleans, gives objects.
    try:
        numbers = array.astype(np.float32)
    except (ValueError, TypeError):
        numbers = None
    if numbers is not None and not np.isnan(numbers).any():
        return numbers
    for place, cell in np.ndenumerate(array):
        if np.ndim(cell):
            raise ValueError(_UNEQUAL_LENGTHS)
        if not isinstance(cell, Real | np.bool_) or cell != cell:
            column = f", column {place[1]}," if len(place) > 1 else ""
            raise ValueError(f"sample {place[0]}{column} holds {cell!r}, which is not a number")
    raise ValueError("the samples hold numbers too large for floats")

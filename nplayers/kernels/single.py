"""Kernels for a batch of one small sample on the CPU, each prepared for one shape.

There Python's own time outweighs the arithmetic. So all is worked out beforehand, nothing is tiled,
and what is returned makes a handful of calls to NumPy.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from nplayers.autograd.backend import Array

from .window import Axes, counts

Kernel: TypeAlias = Callable[..., Array]


def convolver(weight: Array, bias: Array | None, axes: Axes) -> Kernel:
    """A convolution of one group, as a copy of all its windows and one matrix product.

    The copy costs by the run, so the channels go first or last, whichever makes the runs longer.
    """
    (outputs, depth, *taps), rank, last = weight.shape, len(axes), axes[-1]
    first = last.stride == 1 and last.count > depth * last.taps
    to_memory = tuple(range(rank + 2)) if first else (0, *range(2, rank + 2), 1)
    to_public = tuple(np.argsort(to_memory).tolist())
    spans = [max(axis.extent, axis.size - axis.start) for axis in axes]
    template = np.zeros([(1, depth, *spans)[axis] for axis in to_memory], weight.dtype)
    inside: Any = (..., *(slice(-axis.start, axis.size - axis.start) for axis in axes))
    is_padded = spans != [axis.size for axis in axes]

    _, by_channel, *by_pixel = template.transpose(to_public).strides
    by_tap = [step * axis.dilation for step, axis in zip(by_pixel, axes, strict=True)]
    by_output = [step * axis.stride for step, axis in zip(by_pixel, axes, strict=True)]
    size, pixels, frame = counts(axes), math.prod(counts(axes)), template.shape
    if first:
        windows, strides = (depth, *taps, *size), (by_channel, *by_tap, *by_output)
        matrix, result = weight.reshape(outputs, -1), (1, outputs, *size)
    else:
        windows, strides = (*size, *taps, depth), (*by_output, *by_tap, by_channel)
        matrix, result = weight.transpose(to_memory).reshape(outputs, -1).T, (1, *size, outputs)
    shift = None if bias is None else bias[:, None] if first else bias

    def run(x: Array) -> Array:
        if is_padded:
            image = np.zeros(frame, x.dtype)
            image.transpose(to_public)[inside] = x
        else:
            image = np.ascontiguousarray(x.transpose(to_memory))
        view = np.ndarray(windows, x.dtype, image, 0, strides)
        y = matrix @ view.reshape(-1, pixels) if first else view.reshape(pixels, -1) @ matrix
        if shift is not None:
            y += shift
        return y.reshape(result).transpose(to_public)

    return run


def pooler(combine: np.ufunc, axes: Axes, factor: float = 1.0) -> Kernel:
    """`factor` times a pooling of a few taps that all lie inside, along one axis after another."""
    reads = [
        [(slice(None),) * place + (axis.reads(tap)[1],) for tap in range(axis.taps)]
        for place, axis in enumerate(axes, 2)
    ]

    def run(x: Array) -> Array:
        for taps in reads:
            x = functools.reduce(combine, map(x.__getitem__, taps))
        return x if factor == 1 else x * factor

    return run


def multiplier(weight: Array, bias: Array | None) -> Kernel:
    """x @ weight.T + bias."""
    matrix = weight.T
    return (lambda x: x @ matrix) if bias is None else (lambda x: x @ matrix + bias)


def relu(x: Array) -> Array:
    """max(x, 0). NumPy vectorizes `maximum` of two arrays, but not of an array and a number."""
    out = np.empty_like(x)
    out.fill(0)
    return np.maximum(x, out, out=out)

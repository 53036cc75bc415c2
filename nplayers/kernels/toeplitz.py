"""Convolution and average pooling as sparse Toeplitz matrices over flattened samples.

The functions mirror those of `convolution`, so that a layer can run on either.
"""

import functools
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, sparse_module

from .layout import reshape
from .pooling import divisors
from .threads import tiles
from .window import Axes, counts, sizes


def convolution_matrix(weight: Array, axes: Axes, groups: int = 1) -> Any:
    """The sparse matrix of a convolution, on the device of `weight`."""
    outputs, channels = weight.shape[:2]
    taps, columns, starts = _pattern(axes, outputs, channels, groups, array_module(weight))
    shape = (outputs * math.prod(counts(axes)), channels * groups * math.prod(sizes(axes)))
    return sparse_module(weight).csr_matrix(
        (weight.reshape(-1)[taps], columns.copy(), starts.copy()), shape=shape
    )


def pooling_matrix(axes: Axes, channels: int, count_include_pad: bool, like: Array) -> Any:
    """The sparse matrix of an average pooling, with the type and device of `like`."""
    xp = array_module(like)
    ones = xp.ones((channels, 1, *(axis.taps for axis in axes)), like.dtype)
    matrix = convolution_matrix(ones, axes, groups=channels)
    scales = xp.tile(1 / divisors(axes, count_include_pad, xp, like.dtype).reshape(-1), channels)
    matrix.data *= scales[_entry_rows(matrix.indptr, matrix.nnz)]
    return matrix


def multiply(matrix: Any, x: Array, sample_shape: Shape) -> Array:
    """Apply a matrix to each flattened sample of `x`, and give the results `sample_shape`."""
    if not len(x):
        return array_module(x).zeros((0, *sample_shape), x.dtype)
    return (matrix @ reshape(x, (matrix.shape[1],)).T).T.reshape(len(x), *sample_shape)


def convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    """As `convolution.convolve`."""
    y = multiply(convolution_matrix(weight, axes, groups), x, (len(weight), *counts(axes)))
    return y if bias is None else y + bias.reshape(-1, *(1,) * len(axes))


def transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """As `convolution.transpose`."""
    matrix = convolution_matrix(weight, axes, groups)
    return multiply(matrix.T, g, (weight.shape[1] * groups, *sizes(axes)))


def weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """As `convolution.weight_gradient`: each weight collects the gradients of its entries."""
    xp = array_module(x)
    total = xp.zeros(weight.size, weight.dtype)
    if len(x):
        taps, columns, starts = _pattern(axes, weight.shape[0], weight.shape[1], groups, xp)
        rows = _entry_rows(starts, len(taps))
        inputs, outputs = (xp.ascontiguousarray(a.reshape(len(a), -1).T) for a in (x, g))
        for part in tiles(len(taps), len(x) * x.itemsize, x):
            entries = (outputs[rows[part]] * inputs[columns[part]]).sum(axis=1)
            xp.add.at(total, taps[part], entries)
    return total.reshape(weight.shape)


def gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    """As `convolution.gradients`."""
    return [transpose(g, weight, axes, groups), weight_gradient(x, g, weight, axes, groups)]


def _entry_rows(starts: Array, entries: int) -> Array:
    xp = array_module(starts)
    return xp.searchsorted(starts, xp.arange(entries, dtype=starts.dtype), side="right") - 1


def _reads(axes: Axes) -> Array:
    """For each output and each tap, the flat index of the input that it reads; -1 for padding."""
    read: Array = np.zeros((1, 1), int)
    for axis in axes:
        starts = axis.start + axis.stride * np.arange(axis.count)
        along = (starts[:, None] + axis.dilation * np.arange(axis.taps))[None, :, None]
        read = read[:, None, :, None]
        real = (read >= 0) & (along >= 0) & (along < axis.size)
        read = np.where(real, read * axis.size + along, -1).reshape(len(read) * axis.count, -1)
    return read


@functools.lru_cache(maxsize=8)  # Enough for a small network's layers; a pattern can be large.
def _pattern(axes: Axes, outputs: int, channels: int, groups: int, xp: Any) -> list[Array]:
    """The matrix in CSR form, with each entry's index into the flat weight for its value."""
    inputs, taps = math.prod(sizes(axes)), math.prod(axis.taps for axis in axes)
    read = _reads(axes)[:, None]

    # The entries of one output channel, which the others repeat with an offset.
    row, channel, tap_of = np.nonzero(np.broadcast_to(read >= 0, (len(read), channels, taps)))
    output = np.arange(outputs)[:, None]
    weights = (output * channels + channel) * taps + tap_of
    columns = (output // (outputs // groups) * channels + channel) * inputs + read[row, 0, tap_of]
    lengths = np.tile(np.bincount(row, minlength=len(read)), outputs)
    starts = np.concatenate([[0], np.cumsum(lengths)])
    largest = max(weights.size, groups * channels * inputs, outputs * channels * taps)
    index = np.int32 if largest < 2**31 else np.int64
    return [xp.asarray(each.reshape(-1).astype(index)) for each in (weights, columns, starts)]

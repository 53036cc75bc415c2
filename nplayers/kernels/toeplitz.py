"""Convolution and average pooling as sparse Toeplitz matrices over flattened samples.

The functions mirror those of `convolution`, so that a layer can run on either.
"""

import math
import threading
from typing import Any

import numpy as np

from nplayers.autograd.backend import (
    Array,
    Shape,
    array_module,
    device_cache,
    replaceable,
    sparse_module,
)

from .convolution import image_weight
from .layout import reshape
from .pooling import divisors
from .threads import tiles
from .window import Axes, counts, sizes


class _Pattern:
    """A matrix in CSR form, with each entry's index into the flat weight for its value."""

    def __init__(self, shape: Shape, taps: Array, columns: Array, starts: Array) -> None:
        self.shape, self.taps, self.columns, self.starts = shape, taps, columns, starts
        self._matrices: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def matrix(self, weight: Array) -> Any:
        """A new matrix. Making one waits for a GPU."""
        parts = weight.reshape(-1)[self.taps], self.columns.copy(), self.starts.copy()
        return sparse_module(weight).csr_matrix(parts, shape=self.shape)

    def multiply(self, weight: Array, x: Array, sample_shape: Shape) -> Array:
        """The matrix times each flattened sample. It is built once, and then only refilled."""
        if not len(x):
            return array_module(x).zeros((0, *sample_shape), x.dtype)
        columns = reshape(x, self.shape[1:]).T
        with self._lock:  # Layers of one geometry share the matrix.
            if (matrix := self._matrices.get(weight.dtype)) is None:
                matrix = self._matrices[weight.dtype] = self.matrix(weight)
                matrix.has_canonical_format = True  # Or CuPy would wait to find out.
            else:
                matrix.data[...] = weight.reshape(-1)[self.taps]
            return (matrix @ columns).T.reshape(len(x), *sample_shape)


def convolution_matrix(weight: Array, axes: Axes, groups: int = 1) -> Any:
    """The sparse matrix of a convolution, on the device of `weight`."""
    xp = array_module(weight)
    return _pattern(axes, weight.shape[:2], groups, False, xp).matrix(weight)


def pooling_matrix(axes: Axes, channels: int, count_include_pad: bool, like: Array) -> Any:
    """The sparse matrix of an average pooling, with the type and device of `like`."""
    xp = array_module(like)
    matrix = convolution_matrix(_ones(axes, channels, like), axes, groups=channels)
    scales = xp.tile(1 / divisors(axes, count_include_pad, xp, like.dtype).reshape(-1), channels)
    matrix.data *= scales[_entry_rows(matrix.indptr, matrix.nnz)]
    return matrix


def held(x: Array, weight: Array, axes: Axes, groups: int, modes: int | None = None) -> list[Array]:
    """As `convolution.held`."""
    return [x, weight if modes is None else image_weight(weight, modes)]


@replaceable
def convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    """As `convolution.convolve`."""
    pattern = _pattern(axes, weight.shape[:2], groups, False, array_module(x))
    y = pattern.multiply(weight, x, (len(weight), *counts(axes)))
    return y if bias is None else y + bias.reshape(-1, *(1,) * len(axes))


@replaceable
def transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """As `convolution.transpose`."""
    pattern = _pattern(axes, weight.shape[:2], groups, True, array_module(g))
    return pattern.multiply(weight, g, (weight.shape[1] * groups, *sizes(axes)))


@replaceable
def average(x: Array, axes: Axes, count_include_pad: bool) -> Array:
    """As `pooling.average`."""
    sums = convolve(x, _ones(axes, x.shape[1], x), axes, groups=x.shape[1])
    return sums / divisors(axes, count_include_pad, array_module(x), x.dtype)


@replaceable
def average_transpose(g: Array, axes: Axes, count_include_pad: bool) -> Array:
    """As `pooling.average_transpose`."""
    scaled = g / divisors(axes, count_include_pad, array_module(g), g.dtype)
    return transpose(scaled, _ones(axes, g.shape[1], g), axes, groups=g.shape[1])


@replaceable
def weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """As `convolution.weight_gradient`: each weight collects the gradients of its entries."""
    xp = array_module(x)
    total = xp.zeros(weight.size, weight.dtype)
    if len(x):
        pattern = _pattern(axes, weight.shape[:2], groups, False, xp)
        taps, columns = pattern.taps, pattern.columns
        rows = _entry_rows(pattern.starts, len(taps))
        inputs, outputs = (xp.ascontiguousarray(a.reshape(len(a), -1).T) for a in (x, g))
        for part in tiles(len(taps), len(x) * x.itemsize, x):
            entries = (outputs[rows[part]] * inputs[columns[part]]).sum(axis=1)
            xp.add.at(total, taps[part], entries)
    return total.reshape(weight.shape)


def gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    """As `convolution.gradients`."""
    return [transpose(g, weight, axes, groups), weight_gradient(x, g, weight, axes, groups)]


def _ones(axes: Axes, channels: int, like: Array) -> Array:
    """The weight of a convolution that sums each channel's windows."""
    return array_module(like).ones((channels, 1, *(axis.taps for axis in axes)), like.dtype)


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


@device_cache(32)  # Enough for both passes of a small network's layers; a pattern can be large.
def _pattern(axes: Axes, depths: Shape, groups: int, transposed: bool, xp: Any) -> _Pattern:
    outputs, channels = depths
    inputs, taps = math.prod(sizes(axes)), math.prod(axis.taps for axis in axes)
    read = _reads(axes)[:, None]

    # The entries of one output channel, which the others repeat with an offset.
    row, channel, tap_of = np.nonzero(np.broadcast_to(read >= 0, (len(read), channels, taps)))
    output = np.arange(outputs)[:, None]
    weights = (output * channels + channel) * taps + tap_of
    columns = (output // (outputs // groups) * channels + channel) * inputs + read[row, 0, tap_of]
    rows = output * len(read) + row
    weights, rows, columns = weights.ravel(), rows.ravel(), columns.ravel()
    shape = (outputs * len(read), groups * channels * inputs)
    if transposed:
        order = np.argsort(columns, kind="stable")
        weights, rows, columns, shape = weights[order], columns[order], rows[order], shape[::-1]
    starts = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=shape[0]))])
    index = np.int32 if max(weights.size, *shape, outputs * channels * taps) < 2**31 else np.int64
    return _Pattern(shape, *(xp.asarray(each.astype(index)) for each in (weights, columns, starts)))

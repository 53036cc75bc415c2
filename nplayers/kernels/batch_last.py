"""ReSPro blocks on a batch of small images, held with the batch last, as lists of NumPy calls.

With few channels, channels-last images have short runs, which NumPy copies and adds slowly. With
the batch last every run is long, and the windows of one place are a matrix that BLAS reads where it
lies. Threads wait for each other while Python runs, so every view is made beforehand.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape

from . import banded
from .buffers import scratch, thread_buffers
from .layout import strided
from .threads import serial_blas
from .window import Axes

# What one number of a window costs, in multiply-adds: BLAS packs it, and a strip may copy it.
_PACKING_COST, _COPY_COST = 3, 8
# Sums of squares that are kept apart for each sample, so that the inner loop is long.
_PARTIAL_SUMS = 32
# Numbers between samples. Without them, samples could compete for a few lines of the cache.
_STAGGER = 16


class Calls:
    """The calls for batches like one, in one thread's scratch memory. Each method adds some.

    Attributes:
        source: Where the batch is put.
        image: The last result, as (rows, columns, channels, N).
    """

    def __init__(self, like: Array) -> None:
        self._count, self._calls = len(like), list[Callable[[], Any]]()
        self._sums: list[Array] = []
        rows = scratch("staggered", (len(like), like[0].size + _STAGGER), like)[:, :-_STAGGER]
        self.source, self._results = rows.reshape(like.shape), 0
        self._add_sum(np.vecdot, self._count, rows, rows)
        self.image = self.source.transpose(2, 3, 1, 0)

    def run(self, x: Array) -> Array:
        """Run them. Gives ‖x‖² and each later sum as a row of float64; they may overflow."""
        self.source[...] = x
        with serial_blas, np.errstate(all="ignore"):
            for call in self._calls:
                call()
            return np.array([np.add.reduce(each, 0, np.float64) for each in self._sums])

    def convolve(self, weight: Array, bias: Array | None, axes: Axes) -> None:
        """A convolution of one group and no dilation. Each column of windows is copied once."""
        (outputs, depth, *_), (y, x), count = weight.shape, axes, self._count

        def cost(wide: int) -> float:
            each_number = wide * outputs + _PACKING_COST + _COPY_COST * y.stride / y.taps
            return float((x.taps + (wide - 1) * x.stride) * each_number / wide)

        # One window serves several neighboring outputs.
        wide = min((n for n in range(1, 9) if x.count % n == 0), key=cost)
        across, span = x.count // wide, x.taps + (wide - 1) * x.stride
        matrix = np.zeros((wide, outputs, y.taps, span, depth), weight.dtype)
        for place, part in enumerate(matrix):
            part[:, :, place * x.stride :][:, :, : x.taps] = weight.transpose(0, 2, 3, 1)
        if any(axis.start or axis.extent > axis.size for axis in axes):
            inputs, places = zip(y.overlap, x.overlap, strict=True)
            image = np.zeros((y.extent, x.extent, depth, count), weight.dtype)
            self._add(np.copyto, image[places], self.image[inputs])
        else:
            image = self._contiguous()
        windows = self._windows(
            image,
            (across, y.extent, span * depth * count),
            (wide * x.stride * depth * count, image[0].size, 1),
            (y.count, y.stride, y.taps),
        )[1]
        out = self._next((y.count, x.count, outputs))
        by_strip = out.reshape(y.count, across, -1, count).swapaxes(0, 1)
        self._add(np.matmul, matrix.reshape(wide * outputs, -1), windows, by_strip)
        if bias is not None:
            self._add(np.add, out, bias.repeat(count).reshape(outputs, count), out)

    def average(self, axes: Axes) -> None:
        """The means of windows that lie side by side and cover the image."""
        (y, x), image = axes, self._contiguous()
        rows = scratch("strip", (y.count, image[0].size), image)
        self._add(np.matmul, np.ones(y.taps, image.dtype), image.reshape(y.count, y.taps, -1), rows)
        out = self._next((y.count, x.count, image.shape[2])).reshape(y.count * x.count, -1)
        factors = np.full(x.taps, 1 / (y.taps * x.taps), image.dtype)
        self._add(np.matmul, factors, rows.reshape(len(out), x.taps, -1), out)

    def sum_squares(self) -> None:
        """Add a sum: that of each sample's squares."""
        image = self._contiguous()
        width = self._count * math.gcd(image.size // self._count, _PARTIAL_SUMS)
        self._add_sum(np.einsum, width, "ij,ij->j", *[image.reshape(-1, width)] * 2)

    def sum_form(self, blocks: Array, layout: banded.Layout) -> None:
        """Add a sum: `banded.quadratic`, where each tile has its own block."""
        (rows, depth, columns), (tall, wide), (below, beside) = layout
        (across, down, numbers, _), span, count = layout.blocks, layout.window[1], self._count
        height, line = down * tall + below, (across * wide + 2 * beside) * count
        padded = np.zeros((height, depth, line // count, count), blocks.dtype)
        self._add(np.copyto, padded[:rows, :, beside : beside + columns], self.image.swapaxes(1, 2))
        strips, windows = self._windows(
            padded,
            (across, height, depth, span * count),
            (wide * count, depth * line, line, 1),
            (down, tall, tall + below),
        )
        own = strips[:, : down * tall, :, beside * count : (beside + wide) * count]
        products = scratch("products", (across, down, numbers, count), padded)
        self._add(np.matmul, blocks, windows, products)
        terms = products.reshape(own.shape)
        self._add_sum(np.einsum, wide * count, "abcj,abcj->j", terms, own)

    def _windows(
        self, image: Array, shape: Shape, steps: Shape, down: Shape
    ) -> tuple[Array, Array]:
        """Strips of that shape, and in each the windows of a count, a stride and a height."""
        (count, stride, height), strips = down, scratch("strip", shape, image)
        self._add(np.copyto, strips, strided(image, shape, steps))
        row = strips[0, 0].size
        shape = (len(strips), count, height * row // self._count, self._count)
        return strips, strided(strips, shape, (strips[0].size, stride * row, self._count, 1))

    def _contiguous(self) -> Array:
        if not (image := self.image).flags.c_contiguous:
            self._add(np.copyto, self._next(image.shape[:-1]), image)
        return self.image

    def _next(self, shape: Shape) -> Array:
        """A new `image`, in the place of the one before the last."""
        self._results += 1
        self.image = scratch(f"image{self._results % 2}", (*shape, self._count), self.source)
        return self.image

    def _add(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self._calls.append(functools.partial(function, *arguments, **options))

    def _add_sum(self, function: Callable[..., Any], size: int, *arguments: Any) -> None:
        out = np.empty(size, self.source.dtype)
        self._add(function, *arguments, out=out)
        self._sums.append(out.reshape(-1, self._count))


def calls_for(owner: object, x: Array, add: Callable[[Calls], None]) -> Calls:
    """The calls that `add` makes for images (N, C, H, W). Each thread keeps an owner's last."""
    kept = thread_buffers()
    known = kept.get("batch last") or kept.setdefault("batch last", weakref.WeakKeyDictionary())
    calls: Calls | None = known.get(owner)
    if calls is None or (calls.source.shape, calls.source.dtype) != (x.shape, x.dtype):
        add(calls := Calls(x))
        known[owner] = calls
    return calls

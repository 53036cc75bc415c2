"""A convolution in pieces, for when the windows of a single image would fill too much memory.

Each piece is a range of the first spatial axis, and a convolution of its own. Arrays here are
channels-last: images (N, *size, C), and kernels (*taps, C / groups, O).
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from nplayers.autograd.backend import Array

from .threads import map_tiles, sum_tiles
from .window import Axes

# The numbers in the windows of one piece. Fewer take less memory, and make smaller products.
_HOST_NUMBERS = 1 << 23
_GPU_NUMBERS = 1 << 28
# Along a signal, pieces are multiples of this many outputs, so that im2col can widen their rows.
_WIDENED = 32


class Method(Protocol):
    """A way to run a convolution of one geometry."""

    def prepare(self, kernel: Array) -> Array:
        """The kernel in the form that `run` takes."""

    def run(self, x: Array, prepared: Array, bias: Array | None, out: Array, /) -> None:
        """Write the convolution of `x` into `out`, which may be strided."""

    def kernel_gradient(self, x: Array, g: Array) -> Array:
        """The gradient of the kernel, for a batch that is not empty."""


class _Piece(NamedTuple):
    inputs: slice
    outputs: slice
    method: Method


class Piecewise:
    """`length` outputs of the first axis at a time, each piece by the method for its axes."""

    def __init__(self, axes: Axes, length: int, method_for: Callable[[Axes], Method]) -> None:
        whole, self.pieces = axes[0], []
        for first in range(0, whole.count, length):
            count = min(length, whole.count - first)
            axis = whole._replace(count=count, start=whole.start + first * whole.stride)
            inputs, _ = axis.overlap
            axis = axis._replace(size=inputs.stop - inputs.start, start=axis.start - inputs.start)
            self.pieces.append(
                _Piece(inputs, slice(first, first + count), method_for((axis, *axes[1:])))
            )

    def prepare(self, kernel: Array) -> dict[int, Array]:
        """The kernel for each length of piece: its form does not depend on the padding."""
        methods = {_length(piece): piece.method for piece in self.pieces}
        return {length: method.prepare(kernel) for length, method in methods.items()}

    def run(self, x: Array, kernels: dict[int, Array], bias: Array | None, out: Array) -> None:
        """Write the convolution of `x` into `out`, which may be strided."""

        def work(item: tuple[int, _Piece]) -> None:
            image, piece = item
            source, target = x[image, piece.inputs][None], out[image, piece.outputs][None]
            piece.method.run(source, kernels[_length(piece)], None, target)

        map_tiles(work, list(itertools.product(range(len(x)), self.pieces)), x)
        if bias is not None:
            out += bias

    def kernel_gradient(self, x: Array, g: Array) -> Array:
        """The gradient of the kernel, for a batch that is not empty."""

        def work(item: tuple[int, _Piece]) -> Array:
            image, (inputs, outputs, method) = item
            return method.kernel_gradient(x[image, inputs][None], g[image, outputs][None])

        return sum_tiles(work, list(itertools.product(range(len(x)), self.pieces)), x)


def piece_length(axes: Axes, channels: int, on_host: bool) -> int:
    """How many outputs of the first axis to compute at once."""
    numbers = channels * axes[0].taps * math.prod(axis.count * axis.taps for axis in axes[1:])
    length = max((_HOST_NUMBERS if on_host else _GPU_NUMBERS) // numbers, 1)
    return length if len(axes) > 1 else -(-length // _WIDENED) * _WIDENED


def _length(piece: _Piece) -> int:
    return int(piece.outputs.stop - piece.outputs.start)

"""Any convolution as matrix products over its windows, a few images at a time.

Arrays here are channels-last: images (N, *size, C), and kernels (*taps, C / groups, O).
"""

import functools
import math

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module

from .buffers import scratch
from .layout import assign, gather, strided
from .threads import TILE_BYTES, map_tiles, sum_tiles, tiles
from .window import Axes, counts, sizes

# What a window costs, in multiply-adds of a large product: for each contiguous run that is
# copied, and for each number that is copied and then packed by BLAS. They set the widening.
_RUN_COST = 200
_NUMBER_COST = 10
# The images that `Strips` multiplies at once. With fewer, its products are too small to pay.
_STRIP_IMAGES = 32


class Im2col:
    """A convolution's windows, laid out as the rows of a matrix.

    With few channels that matrix is large for the work it holds. So one row is *widened* to serve
    several neighboring outputs, against a kernel repeated as a small dense Toeplitz block.
    """

    def __init__(self, axes: Axes, channels: int, outputs: int, groups: int, widen: bool) -> None:
        self.groups, self.outputs, self.channels, self.last = groups, outputs, channels, axes[-1]
        adjacent = groups == 1 and self.last.dilation == 1
        self.spread = _best_spread(axes, channels, outputs) if widen and adjacent else 1
        self.kernel_shape = (*(axis.taps for axis in axes), channels // groups, outputs)

        self.pads = any(a.start != 0 or a.extent > a.size for a in axes)
        self.padded = (*(tuple(a.extent for a in axes) if self.pads else sizes(axes)), channels)
        self.source = (slice(None), *(axis.overlap[0] for axis in axes))
        self.target = (slice(None), *(axis.overlap[1] for axis in axes))

        wide = self.last._replace(
            count=self.last.count // self.spread,
            taps=self.last.taps + (self.spread - 1) * self.last.stride,
            stride=self.last.stride * self.spread,
        )
        axes = (*axes[:-1], wide)
        pitch = [math.prod(self.padded[place + 1 :]) for place in range(len(axes))]
        self.taps = tuple(axis.taps for axis in axes)
        window = [*self.taps, channels // groups]
        window_steps = [*(a.dilation * step for a, step in zip(axes, pitch, strict=True)), 1]
        if adjacent:  # A row of the window is then one run of memory.
            window[-2:], window_steps[-2:] = [wide.taps * channels], [1]
        self.windows: Shape = (*counts(axes), *window)
        self.steps = (
            channels // groups,
            math.prod(self.padded),
            *(axis.stride * step for axis, step in zip(axes, pitch, strict=True)),
            *window_steps,
        )
        self.depth = math.prod(window)
        # CuPy copies the operands of a stack of products, even of one, but not of a plain product.
        self.stack = (groups,) if groups > 1 else ()

    def prepare(self, kernel: Array) -> Array:
        """The kernel, or a stack of them, as the matrix (depth, outputs) for the windows."""
        stack = kernel.shape[: -len(self.kernel_shape)]
        if self.spread == 1:
            return array_module(kernel).ascontiguousarray(kernel).reshape(*stack, self.depth, -1)
        wide = np.zeros((*stack, self.depth, self.spread * self.outputs), kernel.dtype)
        self._copies(wide)[...] = kernel
        return wide

    def narrow(self, matrix: Array) -> Array:
        """The transpose of `prepare`: from a matrix's gradient to its kernel's."""
        if self.spread == 1:
            return matrix.reshape(*matrix.shape[:-2], *self.kernel_shape)
        return self._copies(matrix).sum(axis=0)

    def run(self, x: Array, matrix: Array, bias: Array | None, out: Array) -> None:
        """Write the convolution of `x` into `out`, which may be strided."""
        xp, direct, matrices = array_module(x), out.flags.c_contiguous, self._by_group(matrix)

        def work(images: slice) -> None:
            target = out[images]
            result = target if direct else scratch("result", target.shape, x)
            xp.matmul(self.rows(x[images]), matrices, out=self._by_group(result))
            if bias is not None:
                result += bias
            if not direct:
                assign(target, result)

        map_tiles(work, self._tiles(x), x)

    def kernel_gradient(self, x: Array, g: Array) -> Array:
        """The gradient of the kernel, for a batch that is not empty."""

        def work(images: slice) -> Array:
            return self.rows(x[images]).swapaxes(-1, -2) @ self._by_group(g[images])

        total = sum_tiles(work, self._tiles(x), x)
        return self.narrow(total.swapaxes(0, 1).reshape(self.depth, -1) if self.stack else total)

    def pad(self, x: Array) -> Array:
        """The images with the zeros that their windows read, in scratch memory if there are any."""
        if not self.pads:
            return x
        padded = scratch("padded", (len(x), *self.padded), x)
        padded.fill(0)
        assign(padded[self.target], x[self.source])
        return padded

    def rows(self, x: Array) -> Array:
        """The windows of the images as a matrix in scratch memory, or a stack for the groups."""
        rows = scratch("rows", (self.groups, len(x), *self.windows), x)
        gather(self.pad(x), self.steps, rows)
        return rows.reshape(*self.stack, -1, self.depth)

    def _by_group(self, y: Array) -> Array:
        """Outputs as a matrix, or as a stack of one for each group."""
        matrix = y.reshape(-1, *self.stack, self.spread * self.outputs // self.groups)
        return matrix.swapaxes(0, 1) if self.stack else matrix

    def _copies(self, wide: Array) -> Array:
        """The places of the kernel's copies in a widened one, as (spread, *stack, *kernel)."""
        stack = wide.shape[:-2]
        wide = wide.reshape(*stack, *self.taps, self.channels, self.spread, self.outputs)
        *taps, channel, copy, output = (step // wide.itemsize for step in wide.strides)
        steps = (copy + self.last.stride * taps[-1], *taps, channel, output)
        return strided(wide, (self.spread, *stack, *self.kernel_shape), steps)

    def _tiles(self, x: Array) -> list[slice]:
        # A large kernel is packed anew for each tile, so it needs larger tiles to pay for it.
        tile = max(TILE_BYTES, 2 * math.prod(self.kernel_shape) * x.itemsize)
        return tiles(len(x), self.groups * math.prod(self.windows) * x.itemsize, x, tile)


class Strips(Im2col):
    """For a tall, unpadded 2-D kernel, for each of whose rows im2col would copy the image again.

    A column of windows is copied only once, as a strip. There a window is one run of memory, so
    BLAS reads it in place: one product for each window's place, with a row for each image.
    """

    def run(self, x: Array, matrix: Array, bias: Array | None, out: Array) -> None:
        if len(x) < _STRIP_IMAGES or not out.flags.c_contiguous:
            super().run(x, matrix, bias, out)
            return
        (down, across, _, run), height = self.windows, x.shape[1]
        _, image, line, shift, *_ = self.steps

        def work(images: slice) -> None:
            result = out[images]
            strips = scratch("rows", (len(result), across, height, run), x)
            gather(x[images], (image, shift, line, 1), strips)
            shape = (across, down, len(result), self.depth)
            windows = strided(strips, shape, (height * run, run, strips[0].size, 1))
            places = result.reshape(len(result), down, across, -1).swapaxes(0, 2)
            np.matmul(windows, matrix, out=places)
            if bias is not None:
                result += bias

        map_tiles(work, tiles(len(x), 1, x, _STRIP_IMAGES), x)


@functools.lru_cache(maxsize=256)
def method_for(axes: Axes, channels: int, outputs: int, groups: int, on_host: bool) -> Im2col:
    """The layout for one geometry, worked out once."""
    method = Im2col(axes, channels, outputs, groups, widen=on_host)
    tall = len(axes) == 2 and axes[0].taps > 3 and axes[0].stride == axes[0].dilation == 1
    # BLAS packs the kernel for each product, which must cost less than the copies that are saved.
    narrow = method.spread * outputs <= _STRIP_IMAGES
    if on_host and tall and narrow and not method.pads and groups == axes[1].dilation == 1:
        return Strips(axes, channels, outputs, groups, widen=True)
    return method


def _best_spread(axes: Axes, channels: int, outputs: int) -> int:
    last = axes[-1]

    def cost(spread: int) -> float:
        run = (last.taps + (spread - 1) * last.stride) * channels
        columns = -(-spread * outputs // 4) * 4  # BLAS works on at least four at a time.
        return (_RUN_COST + run * (_NUMBER_COST + columns)) / spread

    return min((n for n in range(1, 33) if last.count % n == 0), key=cost)

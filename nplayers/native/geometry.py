"""How the C kernels cut their work: the `window` of window.h, and the `copy_plan` of copying.h."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, add, filled, write

PANEL = 16
"""As in vector.h."""

# A patch's pixels of the output's gradient should stay in the fastest cache. Fewer than the least
# would not repay reading the weights.
_PATCH_PIXELS, _LEAST_PIXELS = 256, 48
# A depthwise kernel has no weights to speak of, so its patch is sized by its inputs.
_DEPTHWISE_FLOATS = 1 << 14
# A block of Winograd's tiles and their products should stay in the second cache. If the weights
# are too many to stay there too, it must be long enough to repay reading them.
_BLOCK_FLOATS, _CACHED_WEIGHTS = 1 << 16, 3 << 15
# Rows that tiles of either height, in product.h, divide.
_WHOLE_TILES = 24
# Tiles of five must cut the multiplications to this fraction, to repay their rounding errors, which
# are twice as large, and their longer transforms.
_FIVES_GAIN = 0.875
# Widening must cut the arithmetic to this fraction, to repay rearranging the weights.
_WIDENING_GAIN = 0.75
# Work is cut into at least this many tasks where it can be, whatever the number of threads.
_LEAST_TASKS = 8

Axis = tuple[int, int, int, int, int, int]
"""size, count, taps, stride, dilation and start, as in `kernels.window`."""


def struct(name: str, **fields: Any) -> Any:
    """A ctypes mirror of a C struct."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


Size = ctypes.c_ssize_t
Window = struct(
    "window",
    **dict.fromkeys(("y", "x"), Size * 6),
    **dict.fromkeys(("images", "channels", "outputs", "groups"), Size),
    **dict.fromkeys(("steps", "patch"), Size * 3),
    **dict.fromkeys(("tiles", "scratch"), Size),
)
MOST_AXES = 8
CopyPlan = struct("copy_plan", rank=Size, axes=(Size * 3) * MOST_AXES)


class Geometry(NamedTuple):
    """A window over channels-last images: the first fields of `window`."""

    y: Axis
    x: Axis
    images: int
    channels: int
    outputs: int
    groups: int = 1

    @classmethod
    def over(cls, axes: Sequence[Axis], *counts: int) -> "Geometry":
        """That of one or two axes: a signal is an image of one row."""
        y, x = ((1, 1, 1, 1, 1, 0), *axes)[-2:]
        return cls(y, x, *counts)

    @property
    def dense_steps(self) -> tuple[int, int, int]:
        """The steps through a contiguous output."""
        return self.y[1] * self.x[1] * self.outputs, self.x[1] * self.outputs, self.outputs

    @property
    def depthwise(self) -> bool:
        """Whether each of several channels has one filter of its own."""
        return self.channels == self.outputs == self.groups > 1

    @property
    def padded(self) -> bool:
        """Whether any window reaches beyond the image."""
        return any(a[5] < 0 or a[5] + _span(a, a[1]) > a[0] for a in (self.y, self.x))

    @property
    def suits_winograd(self) -> bool:
        """Whether Winograd's kernel can run it, and saves multiplications."""
        return (
            self.groups == 1
            and min(self.channels, self.outputs) >= PANEL
            and all(axis[2:5] == (3, 1, 1) and axis[1] >= 3 for axis in (self.y, self.x))
        )

    def widening(self, lanes: int) -> int:
        """How many neighboring pixels to compute as one, so that few outputs fill a vector.

        Their windows together are wider than one's, which costs back some of the gain.
        """
        _, count, taps, stride, dilation, _ = self.x
        fitting = range(2, lanes // self.outputs + 1) if self.groups == dilation == 1 else ()
        costs = {n: (taps + (n - 1) * stride) / n for n in fitting if count % n == 0}
        costs[1] = _WIDENING_GAIN * taps
        return min(costs, key=costs.__getitem__)

    def widened(self, pixels: int) -> "Geometry":
        """The same convolution, with that many pixels as the channels of one."""
        size, count, taps, stride, dilation, start = self.x
        x = (size, count // pixels, taps + (pixels - 1) * stride, stride * pixels, dilation, start)
        return self._replace(x=x, outputs=self.outputs * pixels)

    def tiles(self, side: int) -> int:
        """How many of Winograd's tiles, of `side` outputs each way, cover the batch."""
        return self.images * parts(self.y[1], side) * parts(self.x[1], side)

    @property
    def training_side(self) -> int:
        """The side of the tiles that take the fewest multiplications, as 3 does for 6×6 images."""
        costs = {side: self.tiles(side) * (side + 2) ** 2 for side in (4, 3, 5)}
        return min(costs, key=lambda side: costs[side] / (_FIVES_GAIN if side == 5 else 1))


def choose_kernel(
    geometry: Geometry, side: int = 4, steps: Sequence[int] = (), tasks: int = _LEAST_TASKS
) -> tuple[str, Any]:
    """The name of the kernel that runs a convolution, in training and in exports, and its window.

    `side` is that of Winograd's tiles, and 0 rules them out. So do `steps` through the output.
    """
    if side and geometry.suits_winograd and not steps:
        return "winograd", blocks(geometry, side, tasks)
    return "depthwise" if geometry.depthwise else "direct", patches(geometry, steps, tasks)


def plain(geometry: Geometry) -> Any:
    """A window for a kernel that cuts its own work."""
    return Window(*geometry, geometry.dense_steps)


def patches(geometry: Geometry, steps: Sequence[int] = (), tasks: int = _LEAST_TASKS) -> Any:
    """A window for the direct and the depthwise kernels."""
    y, x, images, channels, *_ = geometry
    pixels = _DEPTHWISE_FLOATS // (channels * y[3] * x[3]) if geometry.depthwise else _PATCH_PIXELS
    pixels = max(min(pixels, images * y[1] * x[1] // tasks), _LEAST_PIXELS)
    columns = _even_part(x[1], pixels)
    rows = _even_part(y[1], pixels // columns)
    patch = (_even_part(images, pixels // (rows * columns)), rows, columns)
    scratch = patch[0] * _span(y, rows) * _span(x, columns) * channels + PANEL
    return Window(*geometry, tuple(steps) or geometry.dense_steps, patch, 0, scratch)


def blocks(geometry: Geometry, side: int = 4, tasks: int = _LEAST_TASKS) -> Any:
    """A window for Winograd's kernel."""
    widths, planes = (geometry.channels, geometry.outputs), (side + 2) ** 2
    least = 1 if planes * widths[0] * widths[1] <= _CACHED_WEIGHTS else 2
    tiles = max(_BLOCK_FLOATS // (planes * sum(widths) * _WHOLE_TILES), least) * _WHOLE_TILES
    total = geometry.tiles(side)
    count = parts(total, tiles)
    count = round_up(count, min(tasks, 1 << (count - 1).bit_length()))
    tiles = min(tiles, round_up(parts(total, count), 4), total)
    # These bound `planes_at` and the rows of `transform_tiles`, for vectors of any width.
    plane = sum(tiles * (round_up(width, PANEL) + PANEL) + 3 * PANEL for width in widths)
    row = (min(parts(geometry.x[1], side), tiles) * side + 2) * max(widths) + 4 * PANEL
    scratch = planes * plane + (side + 3) * row
    return Window(*geometry, geometry.dense_steps, (1, side, side), tiles, scratch)


def parts(count: int, size: int) -> int:
    """How many parts of `size` hold `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    """The least multiple of `size` that holds `count`."""
    return parts(count, size) * size


def widened_filters(filters: Array, pixels: int, stride: int) -> Array:
    """The filters of a `Geometry.widened`: a copy for each pixel, each one stride further along.

    Filters are (outputs, channels, *taps), and `stride` is the last axis's before widening.
    """
    outputs, *middle, taps = filters.shape
    wide = filled(filters, (pixels * outputs, *middle, taps + (pixels - 1) * stride), 0)
    for copy in _copies(outputs, taps, pixels, stride):
        write(wide[copy], filters)
    return wide


def narrowed_gradient(wide: Array, pixels: int, stride: int) -> Array:
    """The transpose of `widened_filters`: the sum over the copies."""
    outputs, taps = len(wide) // pixels, wide.shape[-1] - (pixels - 1) * stride
    return functools.reduce(add, (wide[copy] for copy in _copies(outputs, taps, pixels, stride)))


def copy_axes(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int]
) -> list[tuple[int, int, int]]:
    """The size and both steps of as few axes as do the copy, in the order that suits the cache."""
    axes: list[tuple[int, int, int]] = []
    for count, read, written in sorted(zip(shape, source, target, strict=True), key=lambda a: a[2]):
        if axes and (read, written) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * count, *axes[-1][1:])
        elif count > 1:
            axes.append((count, read, written))
    if len(axes) > 2 and axes[0][1] != 1:  # A matrix is read along its rows.
        axes.insert(1, axes.pop(min(range(1, len(axes)), key=lambda i: abs(axes[i][1]))))
    return [*axes, (1, 1, 1), (1, 0, 0)][: max(len(axes), 2)]


def copy_plan(axes: Sequence[tuple[int, int, int]]) -> Any:
    """The struct of at most MOST_AXES `copy_axes`."""
    return CopyPlan(len(axes), tuple(axes))


def _even_part(count: int, most: int) -> int:
    return parts(count, parts(count, max(most, 1)))


def _span(axis: Axis, count: int) -> int:
    return (count - 1) * axis[3] + (axis[2] - 1) * axis[4] + 1


def _copies(outputs: int, taps: int, pixels: int, stride: int) -> list[Any]:
    return [
        np.s_[n * outputs : (n + 1) * outputs, ..., n * stride : n * stride + taps]
        for n in range(pixels)
    ]

"""A quadratic form that only couples nearby pixels, as dense blocks for a batched product.

A sample is seen as a grid of (rows, depth, columns), which is cut into tiles. A tile's *window*
is the tile, `band[0]` more rows below it and `band[1]` more columns on each side, with zeros
beyond the grid. Then xᵀQx = Σ tileᵀ · block · window, both flattened in (row, depth, column)
order. Q is symmetric, so rows above are left out, and a block's entries for rows below are doubled.

Where fewer blocks are stored than there are tiles, one *repeated* block on each axis serves all the
tiles in the middle, and those before and after it serve the two borders.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nplayers.autograd.backend import Array, Shape, array_module

from .buffers import constant, scratch
from .layout import gather, strided
from .threads import sum_tiles, tiles

# Multiply-adds in a tile. Less work than this is done before another thread has woken.
_TILE_WORK = 1 << 24
# Reading a block from memory takes about as long as using it for this many samples.
_READING = 8


class Layout(NamedTuple):
    """A `grid` of (rows, depth, columns), with a `tile` and a `band` of (rows, columns)."""

    grid: Shape
    tile: Shape
    band: Shape

    @property
    def window(self) -> Shape:
        """A window's rows and columns."""
        return self.tile[0] + self.band[0], self.tile[1] + 2 * self.band[1]

    @property
    def blocks(self) -> Shape:
        """The shape of all blocks: (tiles across, tiles down, tile's numbers, window's numbers)."""
        rows, depth, columns = self.grid
        across, down = -(-columns // self.tile[1]), -(-rows // self.tile[0])
        return across, down, depth * math.prod(self.tile), depth * math.prod(self.window)


def runs(tiles: range, total: int, stored: int, repeated: int) -> list[tuple[slice, slice]]:
    """Some of `total` tiles on one axis, counted from their first, each run with its blocks."""
    extra = total - stored
    edges = [0, repeated, repeated + extra + 1, total] if extra else [0, total]
    found = []
    for part, (low, high) in enumerate(itertools.pairwise(edges)):
        low, high = max(low, tiles.start), min(high, tiles.stop)
        blocks = (low, high), (repeated, repeated + 1), (low - extra, high - extra)
        if low < high:
            found.append((slice(low - tiles.start, high - tiles.start), slice(*blocks[part])))
    return found


def grid(shape: Shape) -> Shape:
    """(rows, depth, columns) for a sample (C, rows, columns, *rest), where depth is C·Π rest."""
    channels, rows, columns, *rest = (*shape, 1, 1, 1)
    return rows, channels * math.prod(rest), columns


def to_grid(x: Array) -> Array:
    """A batch as (N, rows, depth, columns)."""
    rows, depth, columns = grid(x.shape[1:])
    channels = x.shape[1] if x.ndim > 1 else 1
    split = x.reshape(len(x), channels, rows, columns, depth // channels)
    return split.transpose(0, 2, 1, 4, 3).reshape(len(x), rows, depth, columns)


def from_grid(x: Array, shape: Shape) -> Array:
    """The inverse of `to_grid`."""
    count, rows, _, columns = x.shape
    split = x.reshape(count, rows, shape[0] if shape else 1, -1, columns)
    return split.transpose(0, 2, 1, 4, 3).reshape(count, *shape)


def places(layout: Layout, shape: Shape) -> tuple[Array, Array]:
    """The indices of each tile and each window in a flattened sample with a zero appended."""
    (rows, depth, columns), (tall, wide), (below, beside) = layout
    across, down = layout.blocks[:2]
    size = math.prod(shape)
    grid = np.full((down * tall + below, depth, across * wide + 2 * beside), size, np.int32)
    grid[:rows, :, beside : beside + columns] = to_grid(np.arange(size).reshape(1, *shape))
    windows = sliding_window_view(grid, (layout.window[0], depth, layout.window[1]))
    windows = windows[::tall, 0, ::wide].swapaxes(0, 1)
    tiles = windows[:, :, :tall, :, beside : beside + wide]
    return tiles.reshape(across, down, -1), windows.reshape(across, down, -1)


def quadratic(x: Array, blocks: Array, layout: Layout, repeated: Shape = (0, 0)) -> Array:
    """xᵀQx for each sample of a batch, in float64. `repeated` is a place in `blocks`.

    The batch goes last, so that a column of tiles is copied in long runs. Within such a strip
    each window is one matrix, which BLAS reads in place.
    """
    xp, count = array_module(x), len(x)
    if not count:
        return xp.zeros(0)
    (rows, depth, columns), (tall, wide), (below, beside) = layout
    across, down, numbers, reach = layout.blocks
    height, span = down * tall + below, layout.window[1]
    if xp is not np:
        # All strips run at once there, and CuPy copies the overlapping windows for its product.
        peak = across * (2 * height * depth * span + down * (reach + 2 * numbers))
        if len(parts := tiles(count, peak * x.itemsize, x)) > 1:
            return xp.concatenate([quadratic(x[part], blocks, layout, repeated) for part in parts])
    padded = scratch("padded", (height, depth, across * wide + 2 * beside, count), x)
    padded.fill(0)
    padded[:rows, :, beside : beside + columns] = _staggered(to_grid(x)).transpose(1, 2, 3, 0)

    def work(part: slice) -> Array:
        first, strips = part.start * wide * count, part.stop - part.start
        strip = scratch("strip", (strips, height, depth, span * count), x)
        line = padded.shape[2] * count
        gather(padded.reshape(-1)[first:], (wide * count, depth * line, line, 1), strip)
        row = depth * span * count
        windows = strided(strip, (strips, down, reach, count), (height * row, tall * row, count, 1))
        products = scratch("products", (strips, down, numbers, count), x)
        if blocks.shape[:2] == (across, down):
            xp.matmul(blocks[part], windows, out=products)
        else:
            for (a, stored_a), (d, stored_d) in itertools.product(
                runs(range(across)[part], across, len(blocks), repeated[0]),
                runs(range(down), down, blocks.shape[1], repeated[1]),
            ):
                xp.matmul(blocks[stored_a, stored_d], windows[a, d], out=products[a, d])
        own = strip[:, : down * tall, :, beside * count : (beside + wide) * count]
        terms = products.reshape(own.shape)
        if xp is np:  # One pass, where CuPy's `einsum` would make several.
            sums = np.einsum("abcj,abcj->j", terms, own)
            return sums.reshape(-1, count).sum(axis=0, dtype=np.float64)
        terms *= own
        terms = terms.reshape(-1, count)
        return (xp.dot(constant(1, len(terms), x), terms)).astype(np.float64)

    work_a_strip = down * numbers * reach * (count + _READING)
    return sum_tiles(work, tiles(across, work_a_strip, x, _TILE_WORK), x)


def is_one_task(blocks: Array, count: int) -> bool:
    """Whether `count` samples are too little work to share among threads."""
    return bool(blocks.size * (count + _READING) <= _TILE_WORK)


def _staggered(x: Array) -> Array:
    """A batch that is quick to transpose.

    Samples a multiple of 1 kB apart compete for a few lines of the CPU's cache, which makes
    reading across them six times slower than copying them to another spacing first.
    """
    if array_module(x) is not np or len(x) <= 8 or x.strides[0] % 1024:
        return x
    spaced = scratch("staggered", (len(x), x[0].size + 16), x)[:, :-16].reshape(x.shape)
    spaced[...] = x
    return spaced

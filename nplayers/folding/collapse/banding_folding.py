"""From the stencils of Q to the cheapest banded blocks that keep within the tolerance."""

import itertools
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.banded import Layout

from .. import cost
from ..target import Target


class Band(NamedTuple):
    """The rows and columns within which couplings are `kept`, their layout, and the loss."""

    kept: Shape
    layout: Layout
    dropped: float


def choose_band(stencils: Array, tail: float, grid: Shape, periods: Shape, target: Target) -> Band:
    """The fastest band whose dropped row sums, with `tail`, are within the tolerance.

    `stencils` is (points, *window). `tail` bounds the row sums of terms that they leave out.
    A tile's rows and columns are multiples of `periods`.
    """
    outside, largest = _row_sums(stencils)
    least = largest - tail  # Of the largest row sum of the whole Q.
    allowed = outside + tail <= target.tolerance * least
    allowed[-1, -1] = True  # Nothing lies outside, and the tail was sized to fit.
    narrowest = [(rows, int(np.argmax(fits))) for rows, fits in enumerate(allowed) if fits.any()]
    corners = [next(group) for _, group in itertools.groupby(narrowest, key=lambda kept: kept[1])]
    kept, layout = min(
        ((kept, layout) for kept in corners for layout in _layouts(grid, kept, periods)),
        key=lambda choice: cost.form_seconds(choice[1], target.batch_size),
    )
    return Band(kept, layout, float((outside[kept] + tail) / least) if least > 0 else 0.0)


def to_blocks(stencils: Array, band: Band) -> Array:
    """Stencils (rows, depth, columns, *window) as the blocks that `kernels.banded` multiplies."""
    (below, beside), layout = band.kept, band.layout
    (tall, wide), (height, span), depth = layout.tile, layout.window, layout.grid[1]
    middle_row, middle_column = stencils.shape[3] // 2, stencils.shape[5] // 2
    blocks = np.zeros((*layout.blocks[:2], tall, depth, wide, height, depth, span), stencils.dtype)
    for row, column in itertools.product(range(tall), range(wide)):
        own = column + layout.band[1]
        down = min(below + 1, height - row)
        left, right = min(beside, own), min(beside + 1, span - own)
        source = stencils[row::tall, :, column::wide].transpose(2, 0, 1, 3, 4, 5)
        target = blocks[: source.shape[0], : source.shape[1], row, :, column]
        target = target[..., row : row + down, :, own - left : own + right]
        target[...] = source[
            ..., middle_row : middle_row + down, :, middle_column - left : middle_column + right
        ]
        target[..., 1:, :, :] *= 2
    return blocks.reshape(layout.blocks)


def _row_sums(stencils: Array) -> tuple[Array, float]:
    """The largest absolute row sum outside each band (rows, columns), and over everything."""
    outside, largest = np.zeros((stencils.shape[1] // 2 + 1, stencils.shape[3] // 2 + 1)), 0.0
    for part in np.array_split(stencils, -(-stencils.size // 2**20)):
        sums = np.abs(part).sum(axis=2, dtype=np.float64)
        if not len(sums):
            continue
        rings = _by_distance(_by_distance(sums).swapaxes(1, 2)).swapaxes(1, 2)
        # Summed from the far end, so that a small remainder is not lost beside the whole.
        far_rows = _beyond(rings.sum(axis=2))[:, :, None]
        outside = np.maximum(outside, (far_rows + _beyond(rings).cumsum(axis=1)).max(axis=0))
        largest = max(largest, float(sums.sum(axis=(1, 2)).max()))
    return outside, largest


def _by_distance(sums: Array) -> Array:
    """Along the last axis, add what lies equally far on either side of the middle."""
    middle = sums.shape[-1] // 2
    folded = sums[..., middle:].copy()
    folded[..., 1:] += sums[..., :middle][..., ::-1]
    return folded


def _beyond(values: Array) -> Array:
    """Along the last axis, the sum of the entries after each one."""
    after = np.zeros_like(values)
    after[..., :-1] = values[..., :0:-1].cumsum(axis=-1)[..., ::-1]
    return after


def _layouts(grid: Shape, kept: Shape, periods: Shape) -> list[Layout]:
    """Tiles of several sizes. A tile as large as the grid needs nothing around it."""
    sides = grid[0], grid[2]
    choices = [
        {min(side, period * 2**power) for power in range(8)} | {side}
        for side, period in zip(sides, periods, strict=True)
    ]
    return [
        Layout(
            grid, tile, tuple(0 if t == n else k for t, n, k in zip(tile, sides, kept, strict=True))
        )
        for tile in itertools.product(*map(sorted, choices))
    ]

"""Weights in the order in which the kernels read them."""

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.native.geometry import PANEL, parts

# As in banded.h.
_PIECE_ROWS = 3


def winograd_planes(weight: Array, side: int) -> Array:
    """G k Gᵀ, packed as winograd.h takes it."""
    points = np.array([0, 1, -1] if side == 2 else [0, 0.625, -0.625, 1.5, -1.5])
    distances = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
    if side == 2:
        distances = np.abs(distances)  # There the sign is in Bᵀ.
    g = np.vstack([np.vander(points, 3, increasing=True) / distances[:, None], [0, 0, 1]])
    planes = np.ascontiguousarray(weight.transpose(3, 2, 1, 0))
    for _ in range(2):  # Not by BLAS, whose rounding differs between machines.
        first, second, third = (np.multiply.outer(g[:, tap], planes[tap]) for tap in range(3))
        planes = (first + second + third).swapaxes(0, 1)
    planes = planes.swapaxes(0, 1).astype(np.float32).reshape(-1, weight.shape[1], len(weight))
    return np.pad(panels(planes).reshape(len(planes), -1), [(0, 0), (0, PANEL)])


def panels(matrices: Array) -> Array:
    """(count, depth, columns) as (count, panels, depth, PANEL)."""
    count, depth, columns = matrices.shape
    return whole_panels(matrices).reshape(count, depth, parts(columns, PANEL), PANEL).swapaxes(1, 2)


def whole_panels(array: Array) -> Array:
    """With zeros after each row, up to a multiple of PANEL."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % PANEL)])


def pieces(blocks: Array, own: Array) -> tuple[Array, Array]:
    """The table (blocks, pieces, columns) and the weights of banded.h.

    `blocks` is (count, rows, window), and `own` has the place in a window of each row's number.
    """
    spare = -len(own) % _PIECE_ROWS
    rows = whole_panels(np.pad(blocks, [(0, 0), (0, spare), (0, 0)]))
    split = rows.reshape(len(blocks), -1, _PIECE_ROWS, rows.shape[-1] // PANEL, PANEL)
    used = split.any(axis=(2, 4))
    kept = (used.cumsum(axis=-1) > 0) & (used[..., ::-1].cumsum(axis=-1)[..., ::-1] > 0)
    kept[0, 0, 0] |= not kept.any()  # C has no empty arrays.
    first, count = kept.argmax(axis=-1), kept.sum(axis=-1)
    table = np.empty((*count.shape, 3 + _PIECE_ROWS), np.int32)
    table[..., 0] = _PIECE_ROWS * (count.cumsum().reshape(count.shape) - count)
    table[..., 1], table[..., 2] = first * PANEL, (first + count) * PANEL
    table[..., 3:] = np.pad(own, (0, spare)).reshape(-1, _PIECE_ROWS)
    return table, split.swapaxes(2, 3)[kept]

"""The categories of a table's cells, and their vectors. Samples lie along the last axis.

A cell's *slot* is the row of its category's vector, or else `NUMBER` or `GAP`.
"""

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, replaceable

KEY_BASE = 1 << 24
"""A key is a column's number times this, plus a category's index. float32 counts exactly so far."""

NUMBER, GAP = -1, -2


def are_indices(x: Array) -> Array:
    """Which cells could name a category."""
    return (x >= 0) & (x < KEY_BASE - 1) & (array_module(x).floor(x) == x)


@replaceable
def find_slots(cells: Array, keys: Array) -> Array:
    """The slots of (columns, N) cells. A column with none of the sorted `keys` holds numbers."""
    xp = array_module(cells)
    slots = xp.where(xp.isnan(cells), GAP, NUMBER).astype(np.int64)
    firsts = xp.searchsorted(keys, xp.arange(len(cells) + 1) * KEY_BASE)
    has_keys = firsts[1:] > firsts[:-1]
    places = _columns(has_keys, len(keys))
    indices = xp.where(are_indices(cells[places]), cells[places], KEY_BASE - 1)
    wanted = places[:, None] * KEY_BASE + indices.astype(np.int64)
    found = xp.minimum(xp.searchsorted(keys, wanted), len(keys) - 1)
    found = xp.where(keys[found] == wanted, found, GAP)
    slots[places] = found if xp is np else xp.where(has_keys[places, None], found, slots[places])
    return slots


@replaceable
def add_vectors(y: Array, vectors: Array, slots: Array, gains: Array) -> None:
    """Add to (columns, features, N) each category's vector, times its column's gain."""
    places, rows, factors = _categories(slots, gains, len(vectors))
    y[places] += vectors.take(rows, axis=0).swapaxes(1, 2) * factors


@replaceable
def vector_gradients(g: Array, shape: Shape, slots: Array, gains: Array) -> Array:
    """The gradient of `add_vectors` for vectors of this shape."""
    (places, rows, factors), xp = _categories(slots, gains, shape[0]), array_module(g)
    gradients = xp.zeros(shape, g.dtype)
    xp.add.at(gradients, rows, (g[places] * factors).swapaxes(1, 2))
    return gradients


def _columns(wanted: Array, categories: int) -> Array:
    """The places of the wanted columns. A GPU takes all, since finding those would wait for it."""
    xp = array_module(wanted)
    return np.flatnonzero(wanted) if xp is np else xp.arange(len(wanted) if categories else 0)


def _categories(slots: Array, gains: Array, count: int) -> tuple[Array, Array, Array]:
    """The columns that have any, their cells' rows, and the factors for those: 0 at a gap."""
    xp = array_module(slots)
    places = _columns((slots >= 0).any(axis=1), count)
    rows = slots[places]
    return places, xp.maximum(rows, 0), ((rows >= 0) * gains[places, None])[:, None]

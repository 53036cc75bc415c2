"""Rows of a table by their indices, which may be integers or floats."""

import numpy as np

from nplayers.autograd.backend import Array, array_module, replaceable

MOST_ROWS = 2**24
"""float32, in which models take their inputs, holds every whole number up to this."""


@replaceable
def check_indices(indices: Array, rows: int) -> None:
    """Raise IndexError unless each number is the index of one of `rows` rows."""
    is_float = indices.dtype.kind == "f"
    whole = array_module(indices).floor(indices) == indices if is_float else True
    if (valid := (indices >= 0) & (indices < rows) & whole).all():
        return
    wrong = float(indices[~valid][0])
    advice = ". A uint8 input is divided by 255, so give indices as int64" * (0 < wrong < 1)
    raise IndexError(
        f"index {wrong:.10g} is not among the embedding's rows, the whole numbers from 0 to "
        f"{rows - 1}{advice}"
    )


@replaceable
def look_up(table: Array, indices: Array) -> Array:
    """The rows at checked `indices`, along a new last axis."""
    return table.take(indices.astype(np.intp), axis=0)


@replaceable
def table_gradient(g: Array, indices: Array, rows: int, frozen: int) -> Array:
    """The transpose of `look_up`, but with zeros in the row `frozen`, unless that is -1."""
    xp, width = array_module(g), g.shape[-1]
    gradient = xp.zeros((rows, width), g.dtype)
    xp.add.at(gradient, indices.astype(np.intp).reshape(-1), g.reshape(-1, width))
    if frozen >= 0:
        gradient[frozen] = 0
    return gradient

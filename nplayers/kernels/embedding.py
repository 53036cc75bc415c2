"""The indices of a table's rows, which may come as integers or as floats."""

import numpy as np

from nplayers.autograd.backend import Array, array_module, replaceable

MOST_ROWS = 2**24
"""float32, in which models take their inputs, holds every whole number up to this."""


@replaceable
def checked_indices(indices: Array, rows: int) -> Array:
    """The numbers as a flat array of integers. IndexError, unless each names one of `rows` rows."""
    is_float = indices.dtype.kind == "f"
    whole = array_module(indices).floor(indices) == indices if is_float else True
    if (valid := (indices >= 0) & (indices < rows) & whole).all():
        return indices.astype(np.intp).reshape(-1)
    wrong = float(indices[~valid][0])
    advice = ". A uint8 input is divided by 255, so give indices as int64" * (0 < wrong < 1)
    raise IndexError(
        f"index {wrong:.10g} is not among the embedding's rows, the whole numbers from 0 to "
        f"{rows - 1}{advice}"
    )

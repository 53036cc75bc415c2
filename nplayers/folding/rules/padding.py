"""A `Pad` as the padding of the window that reads it."""

import dataclasses
import math
import operator

from nplayers.runtime import AveragePool, Convolution, MaxPool, Pad, ShapeError, Transpose

from ..rewriting import Value, apply
from .moves import before_transpose, inverted


def into_window(value: Value) -> Value | None:
    """A window pads both ends alike. An uneven `Pad` fits if that gives the same windows."""
    if not isinstance(window := value.primitive, Convolution | AveragePool | MaxPool):
        return None
    move = value.source.primitive if isinstance(value.source.primitive, Transpose) else None
    padded = value.source if move is None else value.source.source
    if not isinstance(pad := padded.primitive, Pad):
        return None
    shape = padded.source.shape
    if move is not None:
        pad, shape = before_transpose(pad, inverted(move.axes)), move.output_shape(shape)
        assert isinstance(pad, Pad)
    if pad.before[0] or pad.after[0] or (wider := _widened(window, pad)) is None:
        return None
    try:
        if wider.output_shape(shape) != value.shape:
            return None
    except ShapeError:  # Without the longer end of the padding, the kernel does not fit.
        return None
    return apply(wider, padded.source if move is None else apply(move, padded.source))


def _widened(
    window: Convolution | AveragePool | MaxPool, pad: Pad
) -> Convolution | AveragePool | MaxPool | None:
    """`window` with the padding at the start added to its own, if it pads with that value."""
    padding = tuple(map(operator.add, window.padding, pad.before[1:]))
    if pad.value != (-math.inf if isinstance(window, MaxPool) else 0):
        return None
    if isinstance(window, Convolution):
        return dataclasses.replace(window, padding=padding)
    if window.ceil_mode or any(2 * p > k for p, k in zip(padding, window.kernel_size, strict=True)):
        return None
    if isinstance(window, MaxPool):
        return dataclasses.replace(window, padding=padding)
    if any(window.padding) and not window.count_include_pad:
        return None
    return dataclasses.replace(window, padding=padding, count_include_pad=True)

"""Reshapes, transposes and paddings that can go.

A model converted from channels-last has a transpose on each side of every convolution. Moving each
one on past the steps that do not mind the order of axes brings it to the one that undoes it.
"""

import dataclasses
import math
import operator

import numpy as np

from nplayers import runtime
from nplayers.autograd.backend import Shape
from nplayers.runtime import (
    AveragePool,
    Convolution,
    Dense,
    MaxPool,
    Pad,
    Primitive,
    Reshape,
    ShapeError,
    Transpose,
)

from ..rewriting import Value, apply


def drop_no_op(value: Value) -> Value | None:
    """A step that gives its input back."""
    match value.primitive:
        case Reshape() | runtime.Pad() | runtime.Slice():
            idle = value.shape == value.source.shape
        case Transpose(axes=axes):
            idle = list(axes) == sorted(axes)
        case runtime.ScaleShift(scale=scale, bias=bias):
            idle = (scale == 1).all() and (bias is None or not bias.any())
        case runtime.Add() | runtime.Multiply() | runtime.Concat():
            idle = len(value.inputs) == 1
        case _:
            idle = False
    return value.source if idle else None


def join_reshapes(value: Value) -> Value | None:
    """A reshape of a reshape, or of a transpose that only moves axes of size 1."""
    if not isinstance(value.primitive, Reshape):
        return None
    first = value.source.primitive
    if isinstance(first, Reshape) or (
        isinstance(first, Transpose) and _keeps_order(value.source.source.shape, first.axes)
    ):
        return apply(value.primitive, value.source.source)
    return None


def join_transposes(value: Value) -> Value | None:
    """Two transposes as one, or as none."""
    if not isinstance(last := value.primitive, Transpose):
        return None
    if not isinstance(first := value.source.primitive, Transpose):
        return None
    axes, start = tuple(first.axes[axis] for axis in last.axes), value.source.source
    return start if list(axes) == sorted(axes) else apply(Transpose(axes), start)


def delay_transpose(value: Value) -> Value | None:
    """A step on transposed inputs, as a step on the inputs themselves and then the transpose."""
    orders = [each.primitive.axes for each in value.inputs if isinstance(each.primitive, Transpose)]
    if not orders or value.primitive is None or value.shared:
        return None
    axes, inverse = orders[0], inverted(orders[0])
    undone = [
        isinstance(each.primitive, Transpose) and each.primitive.axes == axes
        for each in value.inputs
    ]
    others = (each for each, done in zip(value.inputs, undone, strict=True) if not done)
    if (step := before_transpose(value.primitive, axes)) is None or not all(
        _keeps_order(each.shape, inverse) for each in others
    ):
        return None
    inputs = [
        each.source if done else apply(Reshape(_picked(each.shape, inverse)), each)
        for each, done in zip(value.inputs, undone, strict=True)
    ]
    return apply(Transpose(axes), apply(step, *inputs))


def transpose_into_dense(value: Value) -> Value | None:
    """A transpose before a flattening and a dense layer, as another order of its columns."""
    if not isinstance(dense := value.changeable, Dense) or len(value.shape) > 1:
        return None
    if not isinstance(flatten := value.source.absorbable, Reshape):
        return None
    moved = value.source.source
    if not isinstance(moved.primitive, Transpose):
        return None
    weight = moved.primitive.transpose(dense.weight.reshape(-1, *moved.shape), moved.source.shape)
    return apply(
        Dense(weight.reshape(dense.weight.shape), dense.bias), apply(flatten, moved.source)
    )


def before_transpose(step: Primitive, axes: Shape) -> Primitive | None:
    """What does the work of `step` ahead of a transpose to `axes` and not behind it, if any."""
    inverse = inverted(axes)
    match step:
        case runtime.Elementwise() | runtime.Clip() | runtime.Binarize():
            return step
        case runtime.Quantize() | runtime.Dequantize() | runtime.Lookup():
            return step
        case runtime.Add() | runtime.Multiply() | runtime.Where():
            return step
        case runtime.Rectifier(slope=numbers) | runtime.ScaleShift(scale=numbers):
            return step if numbers is None or numbers.size == 1 or axes[0] == 0 else None
        case runtime.Affine():
            return step.map_arrays(lambda array: np.transpose(array, inverse))
        case runtime.Concat() | runtime.Softmax() | runtime.Take():
            return dataclasses.replace(step, axis=axes[step.axis])
        case runtime.Reduce():
            return runtime.Reduce(step.operation, _picked(axes, step.axes))
        case runtime.Pad(before=before, after=after):
            return runtime.Pad(_picked(before, inverse), _picked(after, inverse), step.value)
        case runtime.Slice():
            return runtime.Slice(*(_picked(n, inverse) for n in (step.start, step.stop, step.step)))
    return None


def inverted(axes: Shape) -> Shape:
    """The order of axes that undoes `axes`."""
    return tuple(map(axes.index, range(len(axes))))


def _picked(values: Shape, places: Shape) -> Shape:
    return tuple(values[place] for place in places)


def _keeps_order(shape: Shape, axes: Shape) -> bool:
    """Whether a transpose leaves a sample's numbers in their order."""
    long = [axis for axis in axes if shape[axis] > 1]
    return long == sorted(long)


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
    if not pad.is_spatial or (wider := _widened(window, pad)) is None:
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

"""BatchNorm, PReLU and the other kernels with one number for each channel, in C."""

import ctypes
import functools
import math
from typing import Any

from nplayers.autograd.backend import Array, Shape, compute, reshaped, write
from nplayers.native.geometry import Size, struct
from nplayers.native.pointers import Pointer

from .. import batch_norm, channels
from ..batch_norm import Norm, SumEach
from ..buffers import constant, empty
from ..channels import Activation, Limits
from ..layout import Rows, contiguous
from .calling import (
    DOUBLE,
    FLOAT,
    allow_in_place,
    is_array,
    pointer,
    replaces,
    require,
    run,
    upper_limit,
)

# The channels' numbers are spread over one period of the layout. With a longer one than this,
# moving the channels last costs less.
_LONGEST_PERIOD = 4096
_PLAIN, _LIMIT, _LEAK = range(3)

_Affine = struct(
    "affine",
    **dict.fromkeys(("scale", "shift", "slope"), ctypes.c_void_p),
    kind=ctypes.c_int,
    low=ctypes.c_float,
    high=ctypes.c_float,
)


class _Layout:
    """Arrays of one shape in the memory order of the first, with `count` channels or one."""

    def __init__(self, x: Array, count: int) -> None:
        require(count == 1 or x.shape[1:2] == (count,))
        self.count = count
        self.order, self.shape, self.undo, self.struct = _order(x.shape, Rows(x).order, count)
        self._arrays: list[Array] = []
        self.x = self.of(x)

    def of(self, array: Array) -> Pointer:
        """The address of an array of this shape, in this order."""
        require(array.ndim == len(self.order))
        self._arrays.append(contiguous(array.transpose(self.order)))
        return pointer(self._arrays[-1], self.shape)

    def numbers(self, values: Array) -> Pointer:
        """The address of one float32 for each channel, from that many numbers or one."""
        require(is_array(values) and values.size in (1, self.count))
        if values.shape != (self.count,) or values.dtype != FLOAT:
            write(row := empty((self.count,), values, FLOAT), reshaped(values, -1))
            values = row
        return pointer(contiguous(values), (self.count,))

    def affine(self, scale: Array, shift: Array, activation: Activation) -> Any:
        """The `affine` struct of activation(scale·x + shift)."""
        numbers = [self.numbers(scale), self.numbers(shift)]
        if activation is None:
            described = _Affine(*numbers, None, _PLAIN)
        elif isinstance(activation, Limits):
            low, high = activation
            described = _Affine(*numbers, None, _LIMIT, low, upper_limit(high))
        else:
            numbers.append(self.numbers(activation))
            described = _Affine(*numbers, _LEAK)
        described.arrays = numbers  # Kept alive.
        return ctypes.byref(described)

    def write(self, kernel: str, *arguments: Any) -> Array:
        """The array of this shape that a kernel writes."""
        out = empty(self.shape, self.x.array)
        run(kernel, self.struct, self.x, *arguments, pointer(out, self.shape))
        allow_in_place(out, self._arrays[::-1])
        return out.transpose(self.undo)

    def total(self, kernel: str, *arguments: Any) -> Array:
        """The up to three float64 sums for each channel that a kernel writes."""
        totals = empty((3, self.count), self.x.array, DOUBLE)
        run(kernel, self.struct, self.x, *arguments, pointer(totals, totals.shape, DOUBLE))
        return totals


@functools.lru_cache(maxsize=512)
def _order(shape: Shape, order: Shape, count: int) -> tuple[Shape, Shape, Shape, Any]:
    inner = math.prod(shape[axis] for axis in order[order.index(1) + 1 :]) if count > 1 else 1
    if inner > 1 and inner * count > _LONGEST_PERIOD:
        order, inner = (*(axis for axis in order if axis != 1), 1), 1
    undo = tuple(map(order.index, range(len(order))))
    return order, tuple(shape[i] for i in order), undo, (Size * 3)(math.prod(shape), count, inner)


@replaces(channels.sums)
def _sums(x: Array) -> Array:
    return _Layout(x, x.shape[1]).total("moments", Size(False))[0]


@replaces(batch_norm.moments)
def _moments(x: Array) -> tuple[Array, Array]:
    totals = _Layout(x, x.shape[1]).total("moments", Size(True))
    return totals[0], totals[1]


@replaces(channels.scale_shift)
def _scale_shift(x: Array, scale: Array, shift: Array, activation: Activation = None) -> Array:
    layout = _Layout(x, max(scale.size, shift.size, getattr(activation, "size", 1)))
    return layout.write("scale_shift", layout.affine(scale, shift, activation), None)


@replaces(channels.scale_shift_add)
def _scale_shift_add(
    x: Array, scale: Array, shift: Array, addend: Array, limits: Limits | None
) -> Array:
    layout = _Layout(x, max(scale.size, shift.size))
    return layout.write("scale_shift", layout.affine(scale, shift, limits), layout.of(addend))


@replaces(channels.prelu)
def _prelu(x: Array, slope: Array) -> Array:
    return _scale_shift(x, constant(1, 1, x), constant(0, 1, x), slope)


@replaces(channels.prelu_gradients)
def _prelu_gradients(x: Array, g: Array, slope: Array) -> list[Array]:
    layout, zero = _Layout(x, slope.size), constant(0, 1, x)
    given = layout.of(g), layout.affine(constant(1, 1, x), zero, slope)
    to_slope = layout.total("gradient_sums", *given, layout.numbers(zero))[2]
    return [layout.write("input_gradient", *given, None, None), to_slope]


@replaces(batch_norm.gradients)
def _batch_norm_gradients(
    x: Array, g: Array, by: Norm, activation: Activation, size: int, sum_each: SumEach | None
) -> list[Array]:
    layout = _Layout(x, x.shape[1])
    given = layout.of(g), layout.affine(by.scale, by.shift, activation)
    to_bias, along, to_slope = layout.total("gradient_sums", *given, layout.numbers(by.mean))
    terms = batch_norm.statistics_terms(by, to_bias, along, size, sum_each)
    gradients = [layout.write("input_gradient", *given, *map(layout.numbers, terms))]
    gradients += compute(_parameter_gradients, along, by.inverse_std, to_bias)
    return gradients if isinstance(activation, Limits | None) else [*gradients, to_slope]


def _parameter_gradients(along: Array, inverse_std: Array, total: Array) -> list[Array]:
    return [(along * inverse_std).astype(FLOAT), total.astype(FLOAT)]

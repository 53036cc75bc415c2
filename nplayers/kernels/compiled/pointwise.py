"""The element-wise kernels in C: arithmetic, activations, copies and the optimizers' updates."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd import backend, updates
from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.elementwise import Function
from nplayers.native import geometry
from nplayers.native.building import FUNCTION_KERNELS
from nplayers.native.geometry import Size

from .. import layout, pointwise
from ..buffers import empty
from ..layout import channels_first, channels_last, contiguous
from .calling import (
    in_one_order,
    pointer,
    replaces,
    require,
    run,
    steps,
    strided_pointer,
    upper_limit,
)


@replaces(backend.add)
@replaces(pointwise.add)
def _add(a: Array, b: Array) -> Array:
    return _map("add", [a, b])


@replaces(backend.multiply)
def _multiply(a: Array, b: Array) -> Array:
    require(type(b) is np.ndarray and a.ndim == b.ndim)
    if a.shape == b.shape:
        return _map("times", [a, b])
    return _gate(a, b) if a.size > b.size else _gate(b, a)


@replaces(updates.add_scaled)
def _add_scaled(base: Array, other: Array, scale: float) -> Array:
    return _map("add_scaled", [base, other], scale)


@replaces(pointwise.relu)
def _relu(x: Array) -> Array:
    return _map("clip", [x], 0, math.inf)


@replaces(pointwise.relu_gradient)
def _relu_gradient(y: Array, g: Array) -> Array:
    return _map("pass_between", [y, g], 0, upper_limit(math.inf))


@replaces(pointwise.hardtanh)
def _hardtanh(x: Array, low: float, high: float) -> Array:
    return _map("clip", [x], low, high)


@replaces(pointwise.pass_between)
def _pass_between(x: Array, g: Array, low: float, high: float) -> Array:
    return _map("pass_between", [x, g], low, high)


@replaces(pointwise.evaluate)
def _evaluate(x: Array, function: Function, parameter: float) -> Array:
    require(function in FUNCTION_KERNELS)
    return _map(FUNCTION_KERNELS[function], [x], parameter)


@replaces(pointwise.gradient)
def _gradient(x: Array, y: Array, g: Array, function: Function, parameter: float) -> Array:
    require(function in FUNCTION_KERNELS)
    return _map(f"{FUNCTION_KERNELS[function]}_gradient", [x, y, g], parameter)


def _map(kernel: str, arrays: list[Array], a: float = 0, b: float = 0) -> Array:
    """Run a POINTWISE kernel on up to three arrays and two numbers."""
    rows, given = in_one_order(*arrays)
    out, numbers = empty(rows.shape, arrays[0]), (ctypes.c_double(a), ctypes.c_double(b))
    run(kernel, Size(out.size), *[*given, None, None][:3], *numbers, pointer(out, rows.shape))
    return out.transpose(rows.undo)


def _gate(x: Array, gates: Array) -> Array:
    """Images times one number for each of their channels."""
    require(x.ndim > 2 and gates.shape == (*x.shape[:2], *[1] * (x.ndim - 2)))
    (count, width), x = x.shape[:2], channels_last(x)
    arrays = pointer(x, x.shape), pointer(contiguous(gates), gates.shape)
    out = empty(x.shape, x)
    run("gate", Size(count), Size(x[0].size // width), Size(width), *arrays, pointer(out, x.shape))
    return channels_first(out)


@replaces(layout.copy)
def _copy(x: Array) -> Array:
    source, out = strided_pointer(x, x.shape), empty(x.shape, x)
    require(described := _described(x.shape, steps(x), steps(out)))
    run("copy", described, source, pointer(out, x.shape))
    return out


@functools.lru_cache(maxsize=512)
def _described(shape: Shape, source: Shape, target: Shape) -> Any:
    """The `copy_plan`, or None if it would have too many axes."""
    axes = geometry.copy_axes(shape, source, target)
    return ctypes.byref(geometry.copy_plan(axes)) if len(axes) <= geometry.MOST_AXES else None


@replaces(updates.sgd)
def _sgd(weight: Array, grad: Array, velocity: Array, *numbers: float) -> Array:
    return _update("sgd", weight, grad, [velocity], numbers)


@replaces(updates.adam)
def _adam(weight: Array, grad: Array, mean: Array, square: Array, *numbers: float) -> Array:
    return _update("adam", weight, grad, [mean, square], numbers)


@replaces(updates.rmsprop)
def _rmsprop(weight: Array, grad: Array, square: Array, *numbers: float) -> Array:
    return _update("rmsprop", weight, grad, [square], numbers)


def _update(
    kernel: str, weight: Array, grad: Array, state: list[Array], numbers: Sequence[float]
) -> Array:
    require(state[0].flags.writeable and state[-1].flags.writeable)
    shape, out = weight.shape, empty(weight.shape, weight)
    arrays = [pointer(array, shape) for array in (weight, grad, *state)]
    given = *[*arrays, None][:4], (ctypes.c_float * len(numbers))(*numbers)
    run(kernel, Size(weight.size), *given, pointer(out, shape))
    return out

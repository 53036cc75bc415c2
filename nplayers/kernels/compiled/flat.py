"""The C kernels that take an array as a run of numbers: element-wise, by sample, and copies."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

from nplayers.autograd import tape, updates
from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.elementwise import Function
from nplayers.native import copying
from nplayers.native.geometry import Size
from nplayers.native.pointers import Pointer
from nplayers.native.sources import FUNCTION_KERNELS

from .. import layout, pointwise, samples
from ..buffers import empty
from ..dense import matmul
from ..layout import Rows, contiguous
from .calling import DOUBLE, dense, replaces, require, run, steps, strided
from .channels import upper_limit

# Matrices whose sides are all longer than this are left to BLAS, which blocks for every cache.
_SHORT_SIDE = 256


@replaces(tape.add)
@replaces(pointwise.add)
def _add(a: Array, b: Array) -> Array:
    return _pointwise("add", a, b)


@replaces(tape.multiply)
def _multiply(a: Array, b: Array) -> Array:
    require(type(b) is np.ndarray and a.ndim == b.ndim)
    if a.shape == b.shape:
        return _pointwise("times", a, b)
    x, gates = (a, b) if a.size > b.size else (b, a)
    require(x.ndim > 2 and gates.shape == (*x.shape[:2], *[1] * (x.ndim - 2)))
    (count, width), x = x.shape[:2], layout.channels_last(x)
    arrays = dense(x, x.shape), dense(contiguous(gates), gates.shape)
    out = empty(x.shape, x)
    run("gate", Size(count), Size(x[0].size // width), Size(width), *arrays, dense(out, x.shape))
    return layout.channels_first(out)


@replaces(matmul)
def _matmul(a: Array, b: Array) -> Array:
    (height, depth), width = a.shape, b.shape[-1]
    require(height > 1 and min(height, depth, width) <= _SHORT_SIDE)
    arrays, out = (strided(a, a.shape), strided(b, (depth, width))), empty((height, width), a)
    sizes = (Size * 7)(height, depth, width, *steps(a), *steps(b))
    run("matmul", sizes, *arrays, dense(out, out.shape))
    return out


@replaces(updates.add_scaled)
def _add_scaled(base: Array, other: Array, scale: float) -> Array:
    return _pointwise("add_scaled", base, other, scale)


@replaces(pointwise.relu)
def _relu(x: Array) -> Array:
    return _pointwise("clip", x, x, 0, math.inf)


@replaces(pointwise.relu_gradient)
def _relu_gradient(y: Array, g: Array) -> Array:
    return _pointwise("pass_between", y, g, 0, upper_limit(math.inf))


@replaces(pointwise.hardtanh)
def _hardtanh(x: Array, low: float, high: float) -> Array:
    return _pointwise("clip", x, x, low, high)


@replaces(pointwise.pass_between)
def _pass_between(x: Array, g: Array, low: float, high: float) -> Array:
    return _pointwise("pass_between", x, g, low, high)


@replaces(pointwise.evaluate)
def _evaluate(x: Array, function: Function, parameter: float) -> Array:
    return _apply(function, parameter, x)


@replaces(pointwise.gradient)
def _gradient(x: Array, y: Array, g: Array, function: Function, parameter: float) -> Array:
    return _apply(function, parameter, x, y, g)


def _apply(function: Function, parameter: float, x: Array, *others: Array) -> Array:
    require(function in FUNCTION_KERNELS and x.ndim and all(a.shape == x.shape for a in others))
    rows = Rows(x)
    given = [dense(contiguous(each.transpose(rows.order)), rows.shape) for each in (x, *others)]
    out = empty(rows.shape, x)
    last = ctypes.c_double(parameter), dense(out, rows.shape)
    run(FUNCTION_KERNELS[function], Size(x.size), *[*given, None, None][:3], *last)
    return out.transpose(rows.undo)


def _pointwise(kernel: str, a: Array, b: Array, low: float = 0, high: float = 0) -> Array:
    rows, first, second = _in_one_order(a, b)
    out = empty(rows.shape, a)
    numbers = ctypes.c_double(low), ctypes.c_double(high)
    run(kernel, Size(a.size), first, second, *numbers, dense(out, rows.shape))
    return out.transpose(rows.undo)


def _in_one_order(a: Array, b: Array) -> tuple[Rows, Pointer, Pointer]:
    require(a.ndim and type(b) is np.ndarray and a.shape == b.shape)
    rows = Rows(b if 0 in a.strides else a)  # A broadcast array has no order of its own.
    first = dense(contiguous(a.transpose(rows.order)), rows.shape)
    return rows, first, first if b is a else dense(contiguous(b.transpose(rows.order)), rows.shape)


@replaces(samples.dots)
def _dots(a: Array, b: Array) -> Array:
    (rows, first, second), out = _in_one_order(a, b), np.empty(len(a))
    run("sample_dots", Size(len(a)), Size(rows.width), first, second, dense(out, out.shape, DOUBLE))
    return out


@replaces(samples.norms)
def _norms(x: Array) -> Array:
    return np.sqrt(_dots(x, x))


@replaces(samples.scale)
def _scale(x: Array, factors: Array) -> Array:
    rows, first, _ = _in_one_order(x, x)
    out, by = empty(rows.shape, x), dense(np.ascontiguousarray(factors, DOUBLE), (len(x),), DOUBLE)
    run("sample_scale", Size(len(x)), Size(rows.width), first, by, dense(out, rows.shape))
    return out.transpose(rows.undo)


@replaces(layout.copy)
def _copy(x: Array) -> Array:
    source, out = strided(x, x.shape), empty(x.shape, x)
    run("copy", _copy_plan(x.shape, steps(x), steps(out)), source, dense(out, x.shape))
    return out


@functools.lru_cache(maxsize=512)
def _copy_plan(shape: Shape, source: Shape, target: Shape) -> Any:
    axes = copying.copy_axes(shape, source, target)
    require(len(axes) <= copying.MOST_AXES)
    return ctypes.byref(copying.copy_plan(axes))


def _update(kernel: str, states: int, weight: Array, grad: Array, *rest: Any) -> Array:
    """An optimiser's update, which takes `states` arrays to change and then its numbers."""
    shape, out, numbers = weight.shape, empty(weight.shape, weight), rest[states:]
    require(all(state.flags.writeable for state in rest[:states]))
    arrays = [dense(array, shape) for array in (weight, grad, *rest[:states])]
    given = *[*arrays, None][:4], (ctypes.c_float * len(numbers))(*numbers)
    run(kernel, Size(weight.size), *given, dense(out, shape))
    return out


replaces(updates.sgd)(functools.partial(_update, "sgd", 1))
replaces(updates.adam)(functools.partial(_update, "adam", 2))
replaces(updates.rmsprop)(functools.partial(_update, "rmsprop", 1))

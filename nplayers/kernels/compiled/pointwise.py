"""The activations in C. The common ones have kernels of their own, and the rest are formulas."""

import math

import numpy as np

from nplayers.autograd import backend
from nplayers.autograd.backend import Array
from nplayers.autograd.elementwise import Function, formulas
from nplayers.native.building import FUNCTION_KERNELS
from nplayers.native.geometry import Size

from .. import pointwise, softmax
from ..buffers import empty
from .calling import (
    allow_in_place,
    in_one_order,
    numbers,
    pointer,
    replaces,
    run,
    upper_limit,
)

replaces(pointwise.add)(backend.add)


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


@replaces(pointwise.sign)
def _sign(x: Array) -> Array:
    return backend.compute(_signs, x)


def _signs(x: Array) -> Array:
    return (x >= 0).astype(x.dtype) * 2 - 1


@replaces(pointwise.evaluate)
def _evaluate(x: Array, function: Function, parameter: float) -> Array:
    if function not in FUNCTION_KERNELS:
        return backend.compute(formulas(function, parameter)[0], x)
    return _map(FUNCTION_KERNELS[function], [x], parameter)


@replaces(pointwise.gradient)
def _gradient(x: Array, y: Array, g: Array, function: Function, parameter: float) -> Array:
    if function not in FUNCTION_KERNELS:
        return backend.compute(formulas(function, parameter)[1], x, y, g)
    return _map(f"{FUNCTION_KERNELS[function]}_gradient", [x, y, g], parameter)


@replaces(softmax.softmax)
def _softmax(x: Array, axis: int, log: bool) -> Array:
    tops = backend.extreme(x, (axis,), "max")
    powers = backend.compute(_powers, x, tops)
    sums = backend.total(powers, (axis,))
    if log:
        return backend.compute(_log_odds, x, tops, backend.compute(np.log, sums))
    return backend.compute(np.divide, powers, sums)


def _powers(x: Array, tops: Array) -> Array:
    return np.exp(x - tops)


def _log_odds(x: Array, tops: Array, log_sums: Array) -> Array:
    return x - tops - log_sums


def _map(kernel: str, arrays: list[Array], a: float = 0, b: float = 0) -> Array:
    """Run a POINTWISE kernel on up to three arrays and two numbers."""
    rows, given = in_one_order(*arrays)
    out, inputs = empty(rows.shape, arrays[0]), [*given, None, None][:3]
    run(kernel, Size(out.size), *inputs, numbers([a, b]), pointer(out, rows.shape))
    allow_in_place(out, [each.array for each in given])
    return out.transpose(rows.undo)

"""The optimizers' updates in C."""

import ctypes
from collections.abc import Sequence

from nplayers.autograd import updates
from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size

from ..buffers import empty
from .calling import pointer, replaces, require, run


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

"""The optimizers' steps and gradient clipping in C."""

import functools

from nplayers.autograd import updates
from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size
from nplayers.native.pointers import Pointer

from ..buffers import empty, next_weight
from ..layout import contiguous
from .calling import DOUBLE, is_array, numbers, pointer, replaces, require, run


def _step(kernel: str, weight: Array, grad: Array, given: Array, *state: Array | None) -> Array:
    shape, out = weight.shape, next_weight(weight)
    arrays = _read(weight, weight), _read(grad, weight), _numbers(given)
    buffers = [None if each is None else _written(each, weight) for each in (*state, None, None)]
    run(kernel, Size(weight.size), *arrays, *buffers[:3], pointer(out, shape))
    return out


replaces(updates.sgd_step)(functools.partial(_step, "sgd"))
replaces(updates.adam_step)(functools.partial(_step, "adam"))
replaces(updates.rmsprop_step)(functools.partial(_step, "rmsprop"))


@replaces(updates.muon_direction)
def _muon_direction(grad: Array, given: Array, velocity: Array, eps: float) -> Array:
    out, constants = empty(grad.shape, grad), (_numbers(given), numbers([eps], DOUBLE))
    written = _written(velocity, grad), _written(out, grad)
    run("muon_direction", Size(grad.size), _read(grad, grad), *constants, *written)
    return out


@replaces(updates.muon_step)
def _muon_step(weight: Array, step: Array, given: Array, *fixed: float) -> Array:
    out, constants = next_weight(weight), (_numbers(given), numbers(fixed, DOUBLE))
    arrays = _read(weight, weight), _read(step, weight)
    run("muon_step", Size(weight.size), *arrays, *constants, _written(out, weight))
    return out


@replaces(updates.clipped)
def _clipped(*grads: Array, max_norm: float, power: float) -> tuple[Array, list[Array]]:
    require(power == 2)
    given, totals = [_read(grad, grad) for grad in grads], empty((2,), grads[0], DOUBLE)
    sums, results = pointer(totals, (2,), DOUBLE), []
    for number, (grad, address) in enumerate(zip(grads, given, strict=True)):
        run("add_squares", Size(grad.size), address, Size(number == 0), sums)
    for grad, address in zip(grads, given, strict=True):
        results.append(out := empty(grad.shape, grad))
        limit = numbers([max_norm], DOUBLE)
        run("clip_to_norm", Size(grad.size), address, sums, limit, _written(out, grad))
    return totals[1, ...], results


def _read(array: Array, like: Array) -> Pointer:
    require(is_array(array))
    return pointer(contiguous(array), like.shape)


def _written(array: Array, like: Array) -> Pointer:
    require(array.flags.writeable)
    return pointer(array, like.shape)


def _numbers(given: Array) -> Pointer:
    return pointer(given, (updates.NUMBERS,), DOUBLE)

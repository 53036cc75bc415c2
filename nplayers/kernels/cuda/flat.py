"""Norms and inner products of samples, dropout, and the optimisers' updates."""

import functools
from typing import Any

import numpy as np

from nplayers.autograd import updates
from nplayers.autograd.backend import Array, array_module

from .. import dropout, samples
from ..buffers import empty
from ..layout import Rows
from .launching import BLOCK, launch, replaces, structure

# Threads that share a sample. With more, the one that adds up their parts takes longer.
_MOST_LANES = 512
_LEAST_ELEMENTS_A_LANE = 16
# `Parameter` and `Parameters` of flat.cu.
_PARAMETER, _PARAMETER_FIELDS, _MOST_PARAMETERS = "5P2i", 7, 80


@replaces(samples.norms)
def _norms(x: Array) -> Array:
    if x.dtype != np.float32:  # float64 holds the square of any float32, but not of any float64.
        return NotImplemented
    rows = Rows(x).of(x)
    return _row_dots(rows, rows, root=True)


@replaces(samples.dots)
def _dots(a: Array, b: Array) -> Array:
    rows = Rows(a)
    return _row_dots(rows.of(a), rows.of(b), root=False) if a.dtype == b.dtype else NotImplemented


def _row_dots(a: Array, b: Array, root: bool) -> Array:
    xp, (count, width) = array_module(a), a.shape
    lanes = min(-(-width // _LEAST_ELEMENTS_A_LANE), _MOST_LANES)
    parts, out = xp.empty((lanes, count), np.float64), xp.empty(count, np.float64)
    launch("dot_parts", parts.size, a, count, width, lanes, a, b, parts)
    launch("sum_parts", count, a, count, lanes, root, parts, out)
    return out


@replaces(dropout.factors)
def _dropout_factors(x: Array, p: float, first: int, keys: list[int]) -> Array:
    out, words = empty(x.shape, x), map(np.uint32, (first, *keys, p * 2**32))
    launch("dropout_factors", x.size, x, x.size, *words, 1.0 - p, out)
    return out


def _update(kernel: str, states: int, weight: Array, grad: Array, *rest: Any) -> Array:
    """An optimiser's update, which takes `states` arrays to change and then its numbers."""
    arrays, numbers = [weight, grad, *rest[:states]], rest[states:]
    alike = all((each.shape, each.dtype) == (weight.shape, weight.dtype) for each in arrays)
    if not alike or not all(each.flags.c_contiguous for each in arrays):
        return NotImplemented
    out = empty(weight.shape, weight)
    parameter = weight, grad, rest[0], rest[states - 1], out
    updates.submit(_update_all, (kernel, weight.dtype, numbers), parameter)
    return out


def _update_all(settings: Any, parameters: list[tuple[Array, ...]]) -> None:
    kernel, dtype, numbers = settings
    for first in range(0, len(parameters), _MOST_PARAMETERS):
        some, blocks = parameters[first : first + _MOST_PARAMETERS], 0
        fields: list[int] = []
        for arrays in some:
            fields += [*(each.data.ptr for each in arrays), arrays[0].size, blocks]
            blocks += -(-arrays[0].size // BLOCK)
        fields += [0] * _PARAMETER_FIELDS * (_MOST_PARAMETERS - len(some))
        table = structure(_PARAMETER * _MOST_PARAMETERS, *fields)
        launch(kernel, blocks * BLOCK, some[0][0], table, len(some), *map(dtype.type, numbers))


replaces(updates.sgd)(functools.partial(_update, "sgd", 1))
replaces(updates.adam)(functools.partial(_update, "adam", 2))
replaces(updates.rmsprop)(functools.partial(_update, "rmsprop", 1))

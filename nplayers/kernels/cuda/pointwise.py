"""Dropout's mask in one launch, and the optimizers' updates with many parameters in a launch."""

import functools
from typing import Any

import numpy as np

from nplayers.autograd import updates
from nplayers.autograd.backend import Array

from .. import random
from ..buffers import empty
from .launching import BLOCK, launch, replaces, structure

# `Parameter` and `Parameters` of updates.cu.
_PARAMETER, _PARAMETER_FIELDS, _MOST_PARAMETERS = "5P2i", 7, 80


@replaces(random.dropout_factors)
def _dropout_factors(x: Array, p: float, first: int, keys: Array) -> Array:
    out, words = empty(x.shape, x), map(np.uint32, (first, *keys, p * 2**32))
    launch("dropout_factors", x.size, x, x.size, *words, 1.0 - p, out)
    return out


def _update(kernel: str, states: int, weight: Array, grad: Array, *rest: Any) -> Array:
    """An optimizer's update, which takes `states` arrays to change and then its numbers."""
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

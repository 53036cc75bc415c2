"""The optimizers' updates and gradient clipping, with many parameters in a launch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd import updates
from nplayers.autograd.backend import Array, array_module, replaceable

from ..buffers import empty, next_weight
from ..layout import contiguous
from .checking import replaces
from .launching import BLOCK, MOST_ELEMENTS, Entry, by_value, launch, tables

# The lengths of `Parameters` and `Gradients` in updates.cu.
_MOST_PARAMETERS, _MOST_GRADIENTS = 32, 160
# The elements that a thread clips. With fewer, there are more partial sums to add.
_SHARE = 16


def _update(kernel: str, weight: Array, grad: Array, numbers: Array, *state: Array | None) -> Array:
    if not alike(weight, grad, *state):
        return NotImplemented
    out = next_weight(weight)
    entry = Entry([weight, grad, *(*state, None, None)[:3], out], weight.size)
    updates.submit(_update_all, (kernel, weight.dtype), (entry, numbers))
    return out


def _update_all(settings: Any, parameters: list[tuple[Entry, Array]]) -> None:
    (kernel, dtype), (entries, numbers) = settings, zip(*parameters, strict=True)
    for table, some, threads in tables(entries, _MOST_PARAMETERS):
        given = by_value(_kernel_numbers(numbers[some], dtype))
        launch(kernel, threads, entries[0].arrays[0], table, given, len(entries[some]))


replaces(updates.sgd_step)(functools.partial(_update, "sgd"))
replaces(updates.adam_step)(functools.partial(_update, "adam"))
replaces(updates.rmsprop_step)(functools.partial(_update, "rmsprop"))


@replaces(updates.clipped)
def _clipped(*grads: Array, max_norm: float, power: float) -> Any:
    like, xp = grads[0], array_module(grads[0])
    sizes = [each.size for each in grads]
    fits = min(sizes) > 0 and sum(sizes) < MOST_ELEMENTS
    if power != 2 or not fits or any(each.dtype != like.dtype for each in grads):
        return NotImplemented
    results = [empty(each.shape, each) for each in grads]
    entries = [Entry((contiguous(a), b), a.size) for a, b in zip(grads, results, strict=True)]
    launches = [
        (threads, like, table, len(entries[some]), _SHARE)
        for table, some, threads in tables(entries, _MOST_GRADIENTS, BLOCK * _SHARE)
    ]
    parts, start = xp.empty(sum(each[0] for each in launches), np.float64), 0
    for each in launches:
        launch("square_parts", *each, parts[start : (start := start + each[0])])
    norm = xp.sqrt(parts.sum())
    for each in launches:
        launch("clip_gradients", *each, norm, float(max_norm))
    return norm, results


@replaceable  # So that a replay calls it on the host, with each step's numbers.
def _kernel_numbers(numbers: Sequence[Array], dtype: Any) -> Array:
    """The `AllNumbers` of updates.cu."""
    found = np.zeros((_MOST_PARAMETERS, updates.NUMBERS + 2))
    found[: len(numbers), : updates.NUMBERS] = numbers
    found[:, updates.NUMBERS :] = 1 - found[:, 1:3]
    return found.astype(dtype)


def alike(like: Array, *others: Array | None) -> bool:
    """Whether all are in C order, with one shape and type."""
    return all(
        each.flags.c_contiguous and (each.shape, each.dtype) == (like.shape, like.dtype)
        for each in (like, *others)
        if each is not None
    )

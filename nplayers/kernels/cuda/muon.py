"""Muon, with many weights in a launch, and those of one shape in each batched product."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd import updates
from nplayers.autograd.backend import Array, Shape, replaceable, write_each
from nplayers.autograd.updates import MuonForm

from ..buffers import empty, next_weight
from .checking import replaces
from .launching import BLOCK, Entry, by_value, launch, tables
from .updates import alike

# The length of `Matrices` in muon.cu.
_MOST_MATRICES = 32
# The most squares that a thread sums. With fewer, there are more partial sums to add.
_SHARE = 64


class _Matrix(NamedTuple):
    """A weight whose `direction`, with its axes in `order`, reads as a matrix of `sides`."""

    entry: Entry
    numbers: Array
    form: MuonForm
    direction: Array
    order: Shape
    sides: Shape


@replaces(updates.muon)
def _muon(weight: Array, grad: Array, numbers: Array, velocity: Array, form: MuonForm) -> Array:
    if not alike(weight, grad, velocity):
        return NotImplemented
    out, direction = next_weight(weight), empty(weight.shape, weight)
    entry = Entry([weight, grad, velocity, direction, out], weight.size)
    # Rows along the shorter side let a tall matrix share a stack with wide ones.
    (short, first), (long, second) = sorted(
        (math.prod(weight.shape[axis] for axis in axes), axes) for axes in form.axes
    )
    matrix = _Matrix(entry, numbers, form, direction, first + second, (short, long))
    updates.submit(_update_all, weight.dtype, matrix)
    return out


def _update_all(dtype: Any, matrices: list[_Matrix]) -> None:
    like, launches = matrices[0].direction, []
    for table, some, threads in tables([each.entry for each in matrices], _MOST_MATRICES):
        entries, numbers, forms, *_ = zip(*matrices[some], strict=True)
        fixed = np.array([(form.factor, form.norm, form.eps) for form in forms])
        given, count = by_value(_kernel_numbers(numbers, fixed, dtype)), len(entries)
        width = BLOCK * -(-max(each.size for each in entries) // (BLOCK * _SHARE))
        parts = empty((count, 2, width), like)
        launch("muon_squares", count * width, like, table, given, width, parts)
        launches.append((threads, like, table, given, count, parts.sum(axis=2)))
    for each in launches:
        launch("muon_direction", *each)
    _orthogonalize(matrices)
    for each in launches:
        launch("muon_step", *each)


def _orthogonalize(matrices: Sequence[_Matrix]) -> None:
    """Replace each direction, with one launch to stack them all and one to put them back."""
    groups: dict[Any, list[_Matrix]] = {}
    for each in matrices:
        groups.setdefault((each.sides, each.form.coefficients, each.form.steps), []).append(each)
    members = [each for group in groups.values() for each in group]

    def slots(stacks: Sequence[Array]) -> Iterator[Array]:
        for stack, group in zip(stacks, groups.values(), strict=True):
            for row, each in zip(stack.reshape(len(group), -1), group, strict=True):
                yield row.reshape([each.direction.shape[axis] for axis in each.order])

    stacks = [  # A lone matrix stays 2-D, and so needs no copy for its transpose.
        empty((len(group), *sides) if len(group) > 1 else sides, group[0].direction)
        for (sides, *_), group in groups.items()
    ]
    write_each(*slots(stacks), sources=[each.direction.transpose(each.order) for each in members])
    stacks = [updates.orthogonalized(x, *key[1:]) for x, key in zip(stacks, groups, strict=True)]
    results = [
        slot.transpose(np.argsort(each.order).tolist())
        for slot, each in zip(slots(stacks), members, strict=True)
    ]
    write_each(*(each.direction for each in members), sources=results)


@replaceable  # So that a replay calls it on the host, with each step's numbers.
def _kernel_numbers(numbers: Sequence[Array], fixed: Array, dtype: Any) -> Array:
    """The `AllNumbers` of muon.cu."""
    rate, momentum, _, nesterov, _, kept = np.transpose(numbers)
    factor, norm, eps = fixed.T
    found = np.zeros((_MOST_MATRICES, 7), dtype)
    found[: len(fixed)].T[...] = rate * factor, momentum, 1 - momentum, nesterov, kept, norm, eps
    return found

"""The transpose of a strided convolution, as several convolutions of stride 1.

The inputs that are equal modulo the stride are a phase. They meet the same taps.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .window import Axes, Axis


class Phase(NamedTuple):
    """Some inputs, the taps that reach them in reverse, and those taps' window over the outputs."""

    places: tuple[slice, ...]
    taps: tuple[slice, ...]
    axes: Axes


@functools.lru_cache(maxsize=256)
def phases(axes: Axes) -> tuple[Phase, ...]:
    """Each phase that a tap reaches."""
    combinations = itertools.product(*map(_along, axes))
    return tuple(Phase(*zip(*each, strict=True)) for each in combinations)


def count_phases(axis: Axis) -> int:
    """The most phases that the taps of one axis can reach."""
    return min(axis.stride // math.gcd(axis.stride, axis.dilation), axis.taps)


def _along(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    step = axis.stride // math.gcd(axis.stride, axis.dilation)
    for first in range(min(step, axis.taps)):
        taps = range(first, axis.taps, step)
        shift, phase = divmod(axis.start + taps[-1] * axis.dilation, axis.stride)
        count = len(range(phase, axis.size, axis.stride))
        if count:
            back = Axis(
                axis.count, count, len(taps), 1, step * axis.dilation // axis.stride, -shift
            )
            yield slice(phase, None, axis.stride), slice(taps[-1], None, -step), back

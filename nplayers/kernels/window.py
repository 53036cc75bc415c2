"""The geometry of a window that slides over any number of axes, and of its transpose."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nplayers.autograd.backend import Shape


class Axis(NamedTuple):
    """One axis of a sliding window: output i reads inputs `start + i·stride + tap·dilation`.

    Inputs outside `range(size)` are padding.
    """

    size: int
    count: int  # type: ignore[assignment]
    taps: int
    stride: int
    dilation: int
    start: int

    @classmethod
    def of_points(cls, size: int) -> "Axis":
        """The axis of a window of one tap, which reads each input by itself."""
        return cls(size, size, 1, 1, 1, 0)

    @property
    def reach(self) -> int:
        """How far the last tap lies from the first."""
        return (self.taps - 1) * self.dilation

    @property
    def is_global(self) -> bool:
        """Whether there is one window, with a tap for each input."""
        return (self.size, self.count, self.start) == (self.taps, 1, 0)

    @property
    def extent(self) -> int:
        """How many inputs, padding included, lie from the first read to the last."""
        return (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_tiled(self) -> bool:
        """Whether each input lies in exactly one window."""
        is_plain = (self.stride, self.dilation, self.start) == (self.taps, 1, 0)
        return is_plain and self.extent == self.size

    @property
    def overlap(self) -> tuple[slice, slice]:
        """The real inputs within the `extent`, and where in it they lie."""
        low = max(self.start, 0)
        high = max(min(self.start + self.extent, self.size), low)
        return slice(low, high), slice(low - self.start, high - self.start)

    def reads(self, tap: int) -> tuple[slice, slice]:
        """The outputs for which `tap` reads a real input, and those inputs."""
        origin = self.start + tap * self.dilation
        first = max(0, -(origin // self.stride))
        stop = min(self.count, (self.size - 1 - origin) // self.stride + 1)
        if stop <= first:
            return slice(0, 0), slice(0, 0)
        last = origin + (stop - 1) * self.stride
        return slice(first, stop), slice(origin + first * self.stride, last + 1, self.stride)


Axes = tuple[Axis, ...]

_POINT = Axis.of_points(1)


def with_rank(axes: Axes, rank: int) -> Axes:
    """With axes of size 1 in front: a signal as an image of one row, or an image as a volume."""
    return (_POINT,) * (rank - len(axes)) + tuple(axes)


@dataclass(frozen=True)
class Window:
    """PyTorch's arguments for a convolution or a pooling, with one entry for each spatial axis."""

    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        rank = len(self.kernel_size)
        for name, least in (("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1)):
            value = tuple(getattr(self, name))
            if not 0 < len(value) == rank or any(type(n) is not int or n < least for n in value):
                raise ValueError(
                    f"{name} must be {rank} whole number(s) of at least {least}, not {value}"
                )
            object.__setattr__(self, name, value)

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel_size)

    def axes(self, size: Shape) -> Axes:
        """The window placed over an input of spatial shape `size`."""
        return _place(self._columns(), self.ceil_mode, size)

    def transposed_size(self, size: Shape, output_padding: Shape) -> Shape:
        """The spatial shape of a transposed convolution's output."""
        return tuple(
            (n - 1) * stride - 2 * padding + dilation * (taps - 1) + extra + 1
            for n, extra, taps, stride, padding, dilation in zip(
                size, output_padding, *self._columns(), strict=True
            )
        )

    def check_output_padding(self, output_padding: Shape) -> None:
        """Refuse what PyTorch refuses of a transposed convolution."""
        limits = tuple(map(max, self.stride, self.dilation))
        if len(output_padding) != self.rank or any(map(operator.ge, output_padding, limits)):
            raise ValueError(
                f"output_padding {output_padding} must be below the stride or dilation, {limits}"
            )

    def transposed_axes(self, size: Shape, output_padding: Shape) -> Axes:
        """The convolution whose transpose maps `size` to `transposed_size`."""
        outer = self.transposed_size(size, output_padding)
        if min(*outer, *size) < 1:
            raise ValueError(f"a size larger than its padding {self.padding} removes")
        return tuple(
            Axis(n, count, taps, stride, dilation, -padding)
            for n, count, taps, stride, padding, dilation in zip(
                outer, size, *self._columns(), strict=True
            )
        )

    def _columns(self) -> tuple[Shape, Shape, Shape, Shape]:
        return self.kernel_size, self.stride, self.padding, self.dilation


class Phase(NamedTuple):
    """Some inputs, the taps that reach them in reverse, and those taps' window over the outputs.

    The inputs that are equal modulo the stride meet the same taps. So the transpose of a strided
    convolution is a convolution of stride 1 for each such phase.
    """

    places: tuple[slice, ...]
    taps: tuple[slice, ...]
    axes: Axes


@functools.lru_cache(maxsize=256)
def phases(axes: Axes) -> tuple[Phase, ...]:
    """Each phase that a tap reaches."""
    combinations = itertools.product(*map(_phases_along, axes))
    return tuple(Phase(*zip(*each, strict=True)) for each in combinations)


def count_phases(axis: Axis) -> int:
    """The most phases that the taps of one axis can reach."""
    return min(axis.stride // math.gcd(axis.stride, axis.dilation), axis.taps)


@functools.lru_cache(maxsize=1024)
def _place(columns: tuple[Shape, Shape, Shape, Shape], ceil_mode: bool, size: Shape) -> Axes:
    axes, least = [], []
    for n, taps, stride, padding, dilation in zip(size, *columns, strict=True):
        # With `ceil_mode` a window may overhang by less than a stride, even the only one.
        needed = dilation * (taps - 1) + 1 - 2 * padding - (stride - 1 if ceil_mode else 0)
        count = (n - needed) // stride + 1
        if ceil_mode and (count - 1) * stride >= n + padding:
            count -= 1
        axes.append(Axis(n, count, taps, stride, dilation, -padding))
        least.append(max(needed, 1))
    if any(map(operator.lt, size, least)):
        raise ValueError(f"a size of at least {tuple(least)} for its kernel {columns[0]}")
    return tuple(axes)


def counts(axes: Axes) -> Shape:
    """The spatial shape of the output."""
    return tuple([axis.count for axis in axes])


def sizes(axes: Axes) -> Shape:
    """The spatial shape of the input."""
    return tuple([axis.size for axis in axes])


def tap_slices(axes: Axes) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """For each tap of the whole window, in C order: which outputs read which inputs."""
    for reads in itertools.product(*([a.reads(tap) for tap in range(a.taps)] for a in axes)):
        outputs, inputs = zip(*reads, strict=True)
        yield outputs, inputs


def _phases_along(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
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

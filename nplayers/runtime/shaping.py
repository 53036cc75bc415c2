"""Primitives that move, cut, pad and pick a sample's numbers. Axis 0 follows the batch."""

import dataclasses
import math
from fractions import Fraction
from typing import Any, Self

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import layout

from .primitive import (
    Field,
    LinearPrimitive,
    Primitive,
    ShapeError,
    as_number,
    as_shape,
    check_rank,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Selection(LinearPrimitive):
    """A primitive each of whose outputs is a copy of one input."""

    def matrix(self, shape: Shape) -> Any:
        return selection_matrix(self.run(numbered(shape)), np.float32(1), shape)

    def norm(self, shape: Shape) -> float:
        return 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Reshape(Selection):
    """Each sample in another `shape`, read in C order."""

    kind = "reshape"
    shape: Shape

    def __post_init__(self) -> None:
        self._set(shape=as_shape(self.shape, "shape"))

    def output_shape(self, shape: Shape) -> Shape:
        if math.prod(shape) != math.prod(self.shape):
            raise ShapeError(self.kind, shape, f"{math.prod(self.shape)} numbers per sample")
        return self.shape

    def run(self, x: Array) -> Array:
        return layout.reshape(x, self.shape)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return layout.reshape(g, shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Transpose(Selection):
    """Each sample's axes in the order `axes`, where 0 is the first axis after the batch."""

    kind = "transpose"
    axes: Shape

    def __post_init__(self) -> None:
        self._set(axes=as_shape(self.axes, "axes", 0))
        if sorted(self.axes) != list(range(len(self.axes))):
            raise ValueError(f"axes {self.axes} are not a permutation")

    def output_shape(self, shape: Shape) -> Shape:
        check_rank(self.kind, shape, len(self.axes))
        return tuple(shape[axis] for axis in self.axes)

    def run(self, x: Array) -> Array:
        return x.transpose(0, *(axis + 1 for axis in self.axes))

    def transpose(self, g: Array, shape: Shape) -> Array:
        return g.transpose(0, *(self.axes.index(axis) + 1 for axis in range(len(shape))))


def numbered(shape: Shape) -> Array:
    """A batch of one sample, whose numbers are their own places in C order."""
    return np.arange(math.prod(shape)).reshape(1, *shape)


def selection_matrix(sources: Array, factors: Array, shape: Shape) -> Any:
    """The sparse matrix for which output i is `factors[i]` times input `sources[i]` of a sample."""
    from scipy import sparse

    sources, factors = (each.flatten() for each in np.broadcast_arrays(sources, factors))
    entries = factors.astype(np.result_type(factors.dtype, np.float32))
    rows = np.arange(len(sources) + 1)
    return sparse.csr_matrix((entries, sources, rows), (len(sources), math.prod(shape)))


@dataclasses.dataclass(frozen=True, eq=False)
class Slice(Selection):
    """The entries from `start` to before `stop`, `step` apart, with one entry for each axis."""

    kind, version = "slice", 2
    start: Shape
    stop: Shape
    step: Shape = ()

    def __post_init__(self) -> None:
        self._set(start=as_shape(self.start, "start", 0), stop=as_shape(self.stop, "stop"))
        self._set(step=as_shape(self.step or (1,) * len(self.start), "step"))
        if not len(self.start) == len(self.stop) == len(self.step):
            raise ValueError("a slice needs a start, a stop and a step for each axis")
        if any(part.start >= part.stop for part in self.region):
            raise ValueError(f"the slice from {self.start} to {self.stop} is empty")

    @property
    def region(self) -> list[slice]:
        """The part of each axis that is kept."""
        return list(map(slice, self.start, self.stop, self.step))

    def output_shape(self, shape: Shape) -> Shape:
        check_rank(self.kind, shape, len(self.stop))
        if any(stop > size for stop, size in zip(self.stop, shape, strict=True)):
            raise ShapeError(self.kind, shape, f"samples of at least {self.stop}")
        return tuple(map(len, map(range, self.start, self.stop, self.step)))

    def run(self, x: Array) -> Array:
        return x[(slice(None), *self.region)]

    def transpose(self, g: Array, shape: Shape) -> Array:
        return layout.embed(g, shape, self.region)

    def field(self, shape: Shape, axis: int) -> Field:
        start = Fraction(self.start[axis])
        return Field(Fraction(self.step[axis]), start, start)


@dataclasses.dataclass(frozen=True, eq=False)
class Pad(Primitive):
    """A border of `value`, as wide as `before` and `after` say, with one entry for each axis."""

    kind, version = "pad", 2
    before: Shape
    after: Shape
    value: float = 0.0

    def __post_init__(self) -> None:
        self._set(
            before=as_shape(self.before, "before", 0),
            after=as_shape(self.after, "after", 0),
            value=as_number(self.value, "value", finite=False),
        )
        if len(self.before) != len(self.after):
            raise ValueError(f"before {self.before} and after {self.after} differ in length")

    @property
    def linear(self) -> bool:
        return math.isfinite(self.value)

    @property
    def is_spatial(self) -> bool:
        """Whether it adds no channels."""
        return not (self.before[0] or self.after[0])

    def output_shape(self, shape: Shape) -> Shape:
        check_rank(self.kind, shape, len(self.before))
        return tuple(map(sum, zip(self.before, shape, self.after, strict=True)))

    def run(self, x: Array) -> Array:
        shape = x.shape[1:]
        return layout.embed(x, self.output_shape(shape), self._crop(shape).region, self.value)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return self._crop(shape).run(g)

    def matrix(self, shape: Shape) -> Any:
        return self._crop(shape).matrix(self.output_shape(shape)).T

    def norm(self, shape: Shape) -> float:
        return 1.0

    def field(self, shape: Shape, axis: int) -> Field:
        start = Fraction(-self.before[axis])
        return Field(Fraction(1), start, start)

    def unbiased(self) -> Self:
        return dataclasses.replace(self, value=0.0)

    def _crop(self, shape: Shape) -> Slice:
        """What undoes this padding."""
        return Slice(self.before, tuple(map(sum, zip(self.before, shape, strict=True))))


@dataclasses.dataclass(frozen=True, eq=False)
class Take(Selection):
    """The entries at `indices` along `axis`. An index may come more than once."""

    kind, version = "take", 2
    axis: int
    indices: Shape

    def __post_init__(self) -> None:
        self._set(
            axis=as_shape([self.axis], "axis", 0)[0], indices=as_shape(self.indices, "indices", 0)
        )
        if not self.indices:
            raise ValueError("a take needs at least one index")

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) <= self.axis or shape[self.axis] <= max(self.indices):
            wanted = f"more than {max(self.indices)} entries along axis {self.axis + 1}"
            raise ShapeError(self.kind, shape, wanted)
        return (*shape[: self.axis], len(self.indices), *shape[self.axis + 1 :])

    def run(self, x: Array) -> Array:
        return layout.take(x, self._beside(x, "indices"), self.axis + 1)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return layout.take_transpose(g, self._beside(g, "indices"), self.axis + 1, shape[self.axis])

    def norm(self, shape: Shape) -> float:
        return math.sqrt(np.bincount(self.indices).max())

    def field(self, shape: Shape, axis: int) -> Field | None:
        if axis != self.axis:
            return Field()
        shifts = np.asarray(self.indices) - np.arange(len(self.indices))
        return Field(Fraction(1), Fraction(int(shifts.min())), Fraction(int(shifts.max())))

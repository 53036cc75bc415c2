"""The primitives that take several inputs, and so stand only in a graph."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module
from nplayers.kernels import layout, pointwise

from .affine import Affine
from .primitive import Join, Primitive, as_shape, broadcast
from .shaping import Pad


@dataclasses.dataclass(frozen=True, eq=False)
class Add(Join):
    """The sum of its inputs, which have one rank. An axis of size 1 is broadcast."""

    kind = "add"

    @property
    def linear(self) -> bool:
        return True

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return broadcast(self.kind, shape, *others)

    def run(self, x: Array, *others: Array) -> Array:
        for other in others:
            x = pointwise.add(x, other) if x.shape == other.shape else x + other
        return x

    def terms(self, shapes: Sequence[Shape]) -> list[Primitive | None]:
        whole = self.output_shape(*shapes)
        return [None if shape == whole else Affine(np.ones(whole, np.float32)) for shape in shapes]

    def transposes(self, g: Array, shapes: Sequence[Shape]) -> list[Array]:
        return [pointwise.sum_to(g, shape) for shape in shapes]


@dataclasses.dataclass(frozen=True, eq=False)
class Multiply(Join):
    """The product of its inputs, which have one rank. An axis of size 1 is broadcast."""

    kind = "multiply"

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return broadcast(self.kind, shape, *others)

    def run(self, x: Array, *others: Array) -> Array:
        return functools.reduce(operator.mul, others, x)

    def multiply_adds(self, shape: Shape, *others: Shape) -> int:
        return len(others) * math.prod(self.output_shape(shape, *others))


@dataclasses.dataclass(frozen=True, eq=False)
class MatMul(Join):
    """The matrix product of two inputs of one rank, over their last two axes. Others broadcast."""

    kind, version = "matmul", 3
    arity: ClassVar[int | None] = 2

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        (other,) = others
        if len(shape) < 2 or len(shape) != len(other) or shape[-1] != other[-2]:
            raise ValueError(f"matmul cannot combine samples of shapes {shape}, {other}")
        return (*broadcast(self.kind, shape[:-2], other[:-2]), shape[-2], other[-1])

    def run(self, x: Array, *others: Array) -> Array:
        return x @ others[0]

    def multiply_adds(self, shape: Shape, *others: Shape) -> int:
        return math.prod(self.output_shape(shape, *others)) * shape[-1]


@dataclasses.dataclass(frozen=True, eq=False)
class Where(Join):
    """The second input where the first is not 0, and the third elsewhere. They broadcast."""

    kind = "where"
    arity: ClassVar[int | None] = 3

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return broadcast(self.kind, shape, *others)

    def run(self, x: Array, *others: Array) -> Array:
        return array_module(x).where(x != 0, *others)


@dataclasses.dataclass(frozen=True, eq=False)
class Concat(Join):
    """Its inputs one after another along `axis`, where 0 is the first axis after the batch."""

    kind = "concat"
    axis: int = 0

    def __post_init__(self) -> None:
        self._set(axis=as_shape([self.axis], "axis", 0)[0])

    @property
    def linear(self) -> bool:
        return True

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        shapes, axis = (shape, *others), self.axis
        rests = {(each[:axis], each[axis + 1 :]) for each in shapes}
        if len(rests) > 1 or min(map(len, shapes)) <= axis:
            raise ValueError(f"samples of shapes {shapes} cannot be joined along their axis {axis}")
        return (*shape[:axis], sum(each[axis] for each in shapes), *shape[axis + 1 :])

    def run(self, x: Array, *others: Array) -> Array:
        return layout.concatenate([x, *others], self.axis + 1)

    def terms(self, shapes: Sequence[Shape]) -> list[Primitive | None]:
        def margin(size: int) -> Shape:
            return tuple(size if axis == self.axis else 0 for axis in range(len(shapes[0])))

        parts = self._parts(shapes)
        return [Pad(margin(part.start), margin(parts[-1].stop - part.stop)) for part in parts]

    def transposes(self, g: Array, shapes: Sequence[Shape]) -> list[Array]:
        return [g[(*[slice(None)] * (self.axis + 1), part)] for part in self._parts(shapes)]

    def _parts(self, shapes: Sequence[Shape]) -> list[slice]:
        ends = itertools.accumulate((shape[self.axis] for shape in shapes), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

"""Primitives that only move numbers."""

import dataclasses
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import layout

from .checks import ShapeError, as_shape, check_rank
from .primitive import LinearPrimitive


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
            raise ShapeError(self.kind, shape, f"{math.prod(self.shape)} numbers a sample")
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

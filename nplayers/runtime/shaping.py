"""Primitives that only move numbers."""

import dataclasses
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import layout

from .checks import ShapeError, as_shape
from .primitive import LinearPrimitive


@dataclasses.dataclass(frozen=True, eq=False)
class _Move(LinearPrimitive):
    """A permutation of a sample's numbers."""

    def matrix(self, shape: Shape) -> Any:
        from scipy import sparse

        size = math.prod(shape)
        sources = self.run(np.arange(size).reshape(1, *shape)).reshape(-1)
        return sparse.csr_matrix((np.ones(size, np.float32), sources, np.arange(size + 1)))

    def norm(self, shape: Shape) -> float:
        return 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Reshape(_Move):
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
class Transpose(_Move):
    """Each sample's axes in the order `axes`, where 0 is the first axis after the batch."""

    kind = "transpose"
    axes: Shape

    def __post_init__(self) -> None:
        self._set(axes=as_shape(self.axes, "axes", 0))
        if sorted(self.axes) != list(range(len(self.axes))):
            raise ValueError(f"axes {self.axes} are not a permutation")

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != len(self.axes):
            raise ShapeError(self.kind, shape, f"{len(self.axes)} axes after the batch")
        return tuple(shape[axis] for axis in self.axes)

    def run(self, x: Array) -> Array:
        return x.transpose(0, *(axis + 1 for axis in self.axes))

    def transpose(self, g: Array, shape: Shape) -> Array:
        return g.transpose(0, *(self.axes.index(axis) + 1 for axis in range(len(shape))))

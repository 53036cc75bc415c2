"""Layers that only move numbers."""

import math

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Shape
from nplayers.kernels import layout
from nplayers.runtime import Primitive, Reshape, ShapeError

from .module import Module


class Identity(Module):
    """x itself."""

    linear = True

    def forward(self, x: Tensor) -> Tensor:
        return x

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return []


class Flatten(Module):
    """The axes from `start_dim` to `end_dim` as one, in C order. The batch axis stays."""

    linear = True

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        if start_dim == 0:
            raise ValueError("Flatten cannot include the batch axis: start_dim must not be 0")
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        before = x.shape[1:]
        y = layout.reshape(x.data, self._shape(before))
        return record(y, [x], lambda g: [layout.reshape(g, before)])

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [Reshape(self._shape(input_shape))]

    def _shape(self, shape: Shape) -> Shape:
        first, last = (d - 1 if d >= 0 else len(shape) + d for d in (self.start_dim, self.end_dim))
        if not 0 <= first <= last < len(shape):
            raise ShapeError("Flatten", shape, f"axes {self.start_dim} to {self.end_dim} after N")
        return (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])

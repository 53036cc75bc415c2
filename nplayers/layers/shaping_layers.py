"""Layers that only move numbers."""

import math
from collections.abc import Sequence

from nplayers.autograd import Tensor
from nplayers.autograd.aliasing import link_view
from nplayers.autograd.backend import Shape
from nplayers.runtime import Reshape, ShapeError

from .arguments import apply_linear
from .arguments_layers import per_axis
from .module import Module


class Identity(Module):
    """x itself."""

    linear = True

    def forward(self, x: Tensor) -> Tensor:
        return x


class Flatten(Module):
    """The axes from `start_dim` to `end_dim` as one, in C order. The batch axis stays."""

    linear = True

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        if start_dim == 0:
            raise ValueError("Flatten cannot include the batch axis: start_dim must not be 0")
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape[1:]
        first, last = (d - 1 if d >= 0 else len(shape) + d for d in (self.start_dim, self.end_dim))
        if not 0 <= first <= last < len(shape):
            raise ShapeError("Flatten", shape, f"axes {self.start_dim} to {self.end_dim} after N")
        flat = (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
        return _reshaped(x, flat)


class Unflatten(Module):
    """The axis `dim` as several, of the sizes `unflattened_size`. One of them may be -1."""

    linear = True

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        sizes = tuple(per_axis(unflattened_size, len(unflattened_size), "unflattened_size", -1))
        if dim == 0 or not sizes or 0 in sizes or sizes.count(-1) > 1:
            raise ValueError(f"Unflatten cannot turn axis {dim} into {sizes}")
        self.dim, self.unflattened_size = dim, sizes

    def forward(self, x: Tensor) -> Tensor:
        shape, axis = x.shape[1:], self.dim - 1 if self.dim > 0 else x.ndim - 1 + self.dim
        size = shape[axis] if 0 <= axis < len(shape) else 0
        rest = size // abs(math.prod(self.unflattened_size))
        sizes = [rest if n == -1 else n for n in self.unflattened_size]
        if not 0 < size == math.prod(sizes):
            wanted = f"an axis {self.dim} that splits into {self.unflattened_size}"
            raise ShapeError("Unflatten", shape, wanted)
        return _reshaped(x, (*shape[:axis], *sizes, *shape[axis + 1 :]))


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """As `x.reshape`, through the kernel that is quick on channels-last strides."""
    y = apply_linear(Reshape(shape), x)
    return link_view(y, x, "_reshape", y.shape)  # type: ignore[no-any-return]

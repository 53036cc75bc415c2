"""A dense matrix, scales and shifts, and a constant."""

import dataclasses
import math
from typing import Any, Self, TypeVar

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, to_host
from nplayers.kernels import channels, dense, pointwise

from .primitive import (
    Field,
    LinearPrimitive,
    as_shape,
    broadcast,
    check_array,
    check_channels,
    check_features,
    host_float64,
)
from .shaping import numbered, selection_matrix

_HasWeight = TypeVar("_HasWeight", bound=Any)


@dataclasses.dataclass(frozen=True, eq=False)
class Dense(LinearPrimitive):
    """`x @ weight.T + bias` over the last axis; the weight is (out, in)."""

    kind = "dense"
    weight: Array
    bias: Array | None = None

    def __post_init__(self) -> None:
        check_array(self.weight, "weight", (None, None))
        check_array(self.bias, "bias", self.weight.shape[:1], optional=True)

    def output_shape(self, shape: Shape) -> Shape:
        check_features(self.kind, shape, self.weight.shape[1])
        return (*shape[:-1], len(self.weight))

    def run(self, x: Array) -> Array:
        return dense.linear(x, self.weight.T, self.bias)

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(shape) * len(self.weight)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return dense.linear(g, self.weight)

    def matrix(self, shape: Shape) -> Any:
        from scipy import sparse

        block = sparse.csr_matrix(to_host(self.weight))
        return sparse.block_diag([block] * math.prod(shape[:-1]), "csr")

    def norm(self, shape: Shape) -> float:
        return float(np.linalg.norm(host_float64(self.weight), 2))

    def scaled(self, scale: Array, bias: Array, shape: Shape) -> Self | None:
        return scale_rows(self, scale, bias) if len(shape) == 1 or scale.size == 1 else None


@dataclasses.dataclass(frozen=True, eq=False)
class ScaleShift(LinearPrimitive):
    """`scale·x + bias`, both with one number for each channel, or both with one for all."""

    kind = "scale_shift"
    scale: Array
    bias: Array | None = None

    def __post_init__(self) -> None:
        check_array(self.scale, "scale", [None])
        check_array(self.bias, "bias", self.scale.shape, optional=True)

    def output_shape(self, shape: Shape) -> Shape:
        return check_channels(self.kind, shape, len(self.scale))

    def run(self, x: Array) -> Array:
        bias = array_module(x).zeros(1) if self.bias is None else self.bias
        return channels.scale_shift(x, self.scale, bias)

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(shape)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return self.unbiased().run(g)

    def matrix(self, shape: Shape) -> Any:
        from scipy import sparse

        diagonal = to_host(self.scale).repeat(math.prod(shape) // len(self.scale))
        return sparse.diags(diagonal, format="csr")

    def norm(self, shape: Shape) -> float:
        return float(np.abs(to_host(self.scale)).max())

    def field(self, shape: Shape, axis: int) -> Field:
        return Field()

    def scaled(self, scale: Array, bias: Array, shape: Shape) -> "ScaleShift":
        own = np.zeros_like(self.scale) if self.bias is None else self.bias
        return ScaleShift(scale * self.scale, scale * own + bias)


@dataclasses.dataclass(frozen=True, eq=False)
class Affine(LinearPrimitive):
    """`scale·x + bias`, for two arrays of one shape that has a sample's rank. They broadcast."""

    kind, version = "affine", 2
    scale: Array
    bias: Array | None = None

    def __post_init__(self) -> None:
        check_array(self.scale, "scale", [None] * max(getattr(self.scale, "ndim", 0), 1))
        check_array(self.bias, "bias", self.scale.shape, optional=True)

    def output_shape(self, shape: Shape) -> Shape:
        return broadcast(self.kind, shape, self.scale.shape)

    def run(self, x: Array) -> Array:
        y = x * self.scale.astype(x.dtype, copy=False)
        if self.bias is not None:
            y += self.bias
        return y

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape))

    def transpose(self, g: Array, shape: Shape) -> Array:
        return pointwise.sum_to(self.unbiased().run(g), shape)

    def matrix(self, shape: Shape) -> Any:
        return selection_matrix(numbered(shape), to_host(self.scale), shape)

    def norm(self, shape: Shape) -> float:
        copies = math.prod(self.output_shape(shape)) / math.prod(shape)
        return float(np.abs(to_host(self.scale)).max()) * math.sqrt(copies)

    def field(self, shape: Shape, axis: int) -> Field | None:
        return Field() if shape[axis] >= self.scale.shape[axis] else None


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(LinearPrimitive):
    """For each sample, whatever it holds, the flat `bias` in `shape`; zeros without one."""

    kind, version = "constant", 2
    shape: Shape
    bias: Array | None = None

    def __post_init__(self) -> None:
        self._set(shape=as_shape(self.shape, "shape"))
        check_array(self.bias, "bias", [math.prod(self.shape)], optional=True)

    def output_shape(self, shape: Shape) -> Shape:
        return self.shape

    def run(self, x: Array) -> Array:
        y = array_module(x).zeros((len(x), *self.shape), x.dtype)
        if self.bias is not None:
            y += self.bias.reshape(self.shape)
        return y

    def transpose(self, g: Array, shape: Shape) -> Array:
        return array_module(g).zeros((len(g), *shape), g.dtype)

    def matrix(self, shape: Shape) -> Any:
        from scipy import sparse

        return sparse.csr_matrix((math.prod(self.shape), math.prod(shape)), dtype=np.float32)

    def norm(self, shape: Shape) -> float:
        return 0.0


def scale_rows(primitive: _HasWeight, scale: Array, bias: Array) -> _HasWeight:
    """`Primitive.scaled`, for a weight whose first axis is the output channel."""
    each = np.broadcast_to(scale, len(primitive.weight))
    weight = primitive.weight * each.reshape(-1, *(1,) * (primitive.weight.ndim - 1))
    return dataclasses.replace(primitive, weight=weight, bias=scale_bias(primitive, each, bias))


def scale_bias(primitive: Any, scale: Array, bias: Array) -> Array:
    """A primitive's bias, after a scale and a further bias."""
    return scale * (0 if primitive.bias is None else primitive.bias) + bias

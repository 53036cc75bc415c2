"""Normalisation of each sample by its own statistics, the same in training and in evaluation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Shape
from nplayers.runtime import ShapeError
from nplayers.runtime.checks import as_number, as_shape

from .arguments import floats, weight_for
from .arguments_layers import count
from .building import reserve
from .module import Module


def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """weight·(x − mean) / √(variance + eps) + bias, over the last axes: `normalized_shape`."""
    x, shape = floats(x, "layer_norm"), _normalized_shape(normalized_shape)
    if x.shape[1:][-len(shape) :] != shape:
        raise ShapeError("layer_norm", x.shape[1:], f"(N, ..., {', '.join(map(str, shape))})")
    return _scale_shift(_standardise(x, range(-len(shape), 0), eps), weight, bias, shape)


def group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """As `layer_norm`, over each group of channels, with a weight and a bias for each channel."""
    x, groups = floats(x, "group_norm"), count(num_groups, "num_groups")
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError("group_norm", x.shape[1:], f"(N, C, ...), where {groups} divides C")
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    y = _standardise(grouped, [2], eps).reshape(x.shape)
    return _scale_shift(y, weight, bias, (x.shape[1], *(1,) * (x.ndim - 2)))


def _standardise(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, keepdims=True)
    return centred * ((centred * centred).mean(axes, keepdims=True) + eps) ** -0.5


def _scale_shift(x: Tensor, weight: Any, bias: Any, shape: Shape) -> Tensor:
    if weight is not None:
        x = x * weight_for(x, weight).reshape(shape)
    return x if bias is None else x + weight_for(x, bias).reshape(shape)


def _normalized_shape(value: Any) -> Shape:
    if not (shape := as_shape([value] if np.ndim(value) == 0 else value, "normalized_shape")):
        raise ValueError("normalized_shape must have at least one size")
    return shape


class _SampleNorm(Module):
    def _initialise(self, shape: Shape, eps: float, weight: bool, bias: bool) -> None:
        if as_number(eps, "eps") < 0:
            raise ValueError(f"eps must not be negative, as {eps} is")
        self.eps = float(eps)
        self.weight = Parameter(np.ones(reserve(shape), np.float32)) if weight else None
        self.bias = Parameter(np.zeros(reserve(shape), np.float32)) if weight and bias else None


class LayerNorm(_SampleNorm):
    """weight·(x − mean) / √(variance + eps) + bias, over the last axes: `normalized_shape`.

    The weight and the bias have that shape, and start at 1 and 0.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = _normalized_shape(normalized_shape)
        self.elementwise_affine = bool(elementwise_affine)
        self._initialise(self.normalized_shape, eps, elementwise_affine, bias)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(_SampleNorm):
    """As `LayerNorm`, over each of `num_groups` groups of the channels of (N, C, ...).

    The weight and the bias have one number for each channel.
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.num_groups = count(num_groups, "num_groups")
        self.num_channels, self.affine = count(num_channels, "num_channels"), bool(affine)
        if num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        self._initialise((self.num_channels,), eps, affine, affine)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != (self.num_channels,):
            raise ShapeError("GroupNorm", x.shape[1:], f"(N, {self.num_channels}, ...)")
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

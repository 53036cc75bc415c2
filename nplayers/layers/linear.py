"""The dense layer, and what all layers with a weight and a bias share."""

import math
from typing import Any

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import (
    Array,
    Shape,
    extreme,
    fused,
    reshaped,
    total,
    ufuncs,
)
from nplayers.autograd.parameter import generator
from nplayers.kernels import dense
from nplayers.runtime import Dense
from nplayers.runtime.primitive import check_features
from nplayers.tracing import Symbol, traced_as

from .arguments import count, floats, weight_for
from .config import reserve
from .module import Module
from .state import snapshot


class Weighted(Module):
    """A linear layer with a `weight`, and a `bias` or None."""

    linear = True
    _input_axis = 1

    weight: Parameter
    bias: Parameter | None

    def effective_weight(self) -> Tensor:
        """The weight that the layer applies; a subclass may binarize or mask it."""
        return self.weight

    def gain(self) -> Tensor:
        """|weight| summed over all but the input channel, at its maximum: Young's inequality."""
        weight = self.effective_weight()
        w, others = weight.data, tuple(set(range(weight.ndim)) - {self._input_axis})
        sums = total(_magnitudes(w), others)
        largest = extreme(sums, (self._input_axis,), "max").reshape(())

        def backward(g: Array) -> list[Array]:
            winners = _winners(sums, largest)
            return [_gain_gradient(w, winners, total(winners, (self._input_axis,)), g)]

        return record(largest, [weight], backward)

    def _initialize(self, shape: Shape, outputs: int, bias: bool) -> None:
        """PyTorch's default: uniform within ±1/√fan_in."""
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = uniform(bound, shape)
        self.bias = uniform(bound, (outputs,)) if bias else None


def uniform(bound: float, shape: Shape) -> Parameter:
    """A parameter that starts uniform within ±`bound`."""
    return Parameter(generator().uniform(-bound, bound, reserve(shape)).astype(np.float32))


@fused
def _magnitudes(weight: Array) -> Array:
    return ufuncs(weight).abs(weight).astype(np.float64)


@fused
def _winners(sums: Array, largest: Array) -> Array:
    return (sums == largest).astype(sums.dtype)


@fused
def _gain_gradient(weight: Array, winners: Array, ties: Array, g: Array) -> Array:
    return ufuncs(weight).sign(weight) * (winners * (g / ties)).astype(weight.dtype)


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.T + bias over the last axis, for a weight of (out, in)."""
    x = floats(x, "linear")
    weight, bias = weight_for(x, weight), weight_for(x, bias)
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        given = weight.shape, None if bias is None else bias.shape
        raise ValueError(f"linear needs a weight of (out, in) and a bias of (out,), not {given}")
    return _linear(x, weight, bias)


def _trace_linear(x: Symbol, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_features("linear", x.shape[1:], weight.shape[1])
    x.sample_axis(-1, "applies a dense layer along")
    return x.map(Dense(snapshot(weight), snapshot(bias)))


@traced_as(_trace_linear)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_features("linear", x.shape[1:], weight.shape[1])
    inputs, w, to_inputs, to_weight = x.data, weight.data, x.requires_grad, weight.requires_grad
    to_bias = bias is not None and bias.requires_grad

    def backward(g: Array) -> list[Array | None]:
        rows = reshaped(g, (-1, len(w)))
        return [
            dense.linear(g, w) if to_inputs else None,
            dense.matmul(rows.T, reshaped(inputs, (-1, w.shape[1]))) if to_weight else None,
            total(rows, (0,))[0] if to_bias else None,
        ]

    y = dense.linear(inputs, w.T, None if bias is None else bias.data)
    return record(y, [x, weight, bias], backward)


class Linear(Weighted):
    """y = x Wᵀ + b, from (N, ..., in_features) to (N, ..., out_features).

    The weight is (out_features, in_features). It and the bias start uniform in ±1/√in_features.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = count(in_features, "in_features")
        self.out_features = count(out_features, "out_features")
        self._initialize((self.out_features, self.in_features), self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.effective_weight(), self.bias)

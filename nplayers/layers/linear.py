"""The dense layer."""

from typing import Any

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array
from nplayers.kernels import dense
from nplayers.runtime import Dense
from nplayers.runtime.checks import check_features
from nplayers.tracing import Symbol

from .arguments import floats, weight_for
from .arguments_layers import count
from .state import snapshot
from .weighted import Weighted


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.T + bias over the last axis, for a weight of (out, in)."""
    x = floats(x, "linear")
    weight, bias = weight_for(x, weight), weight_for(x, bias)
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        given = weight.shape, None if bias is None else bias.shape
        raise ValueError(f"linear needs a weight of (out, in) and a bias of (out,), not {given}")
    return _linear(x, weight, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    check_features("linear", x.shape[1:], weight.shape[1])
    if isinstance(x, Symbol):
        x.sample_axis(-1, "applies a dense layer along")
        return x.map(Dense(snapshot(weight), snapshot(bias)))
    inputs, w, to_inputs, to_weight = x.data, weight.data, x.requires_grad, weight.requires_grad
    to_bias = bias is not None and bias.requires_grad

    def backward(g: Array) -> list[Array | None]:
        rows = g.reshape(-1, len(w))
        return [
            dense.linear(g, w) if to_inputs else None,
            dense.matmul(rows.T, inputs.reshape(-1, w.shape[1])) if to_weight else None,
            rows.sum(axis=0) if to_bias else None,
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
        self._initialise((self.out_features, self.in_features), self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.effective_weight(), self.bias)

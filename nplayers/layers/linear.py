"""The dense layer."""

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import dense
from nplayers.runtime import Dense, Primitive, ShapeError

from .arguments import count
from .weighted import Weighted


class Linear(Weighted):
    """y = x Wᵀ + b, from (N, ..., in_features) to (N, ..., out_features).

    The weight is (out_features, in_features). It and the bias start uniform in ±1/√in_features.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = count(in_features, "in_features")
        self.out_features = count(out_features, "out_features")
        self._initialise((self.out_features, self.in_features), self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:][-1:] != (self.in_features,):
            raise ShapeError("Linear", x.shape[1:], f"(N, ..., {self.in_features})")
        weight, bias = self.effective_weight(), self.bias
        inputs, w, wanted = x.data, weight.data, x.requires_grad

        def backward(g: Array) -> list[Array | None]:
            rows = g.reshape(-1, len(w))
            return [
                dense.linear(g, w) if wanted else None,
                dense.matmul(rows.T, inputs.reshape(-1, w.shape[1])),
                None if bias is None else rows.sum(axis=0),
            ]

        y = dense.linear(inputs, w.T, None if bias is None else bias.data)
        return record(y, [x, weight, bias], backward)

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [Dense(*self._snapshot())]

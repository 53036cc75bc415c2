"""What the layers with a weight and a bias share."""

import math

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import Array, Shape, array_module, fused, ufuncs
from nplayers.autograd.random import generator

from .building import reserve
from .module import Module


class Weighted(Module):
    """A linear layer with a `weight`, and a `bias` or None."""

    linear = True
    _input_axis = 1

    weight: Parameter
    bias: Parameter | None

    def effective_weight(self) -> Tensor:
        """The weight that the layer applies; a subclass may binarise or mask it."""
        return self.weight

    def gain(self) -> Tensor:
        """|weight| summed over all but the input channel, at its maximum: Young's inequality."""
        weight = self.effective_weight()
        w, xp = weight.data, array_module(weight.data)
        others = tuple(axis for axis in range(w.ndim) if axis != self._input_axis)
        sums = xp.abs(w).sum(axis=others, keepdims=True, dtype=np.float64)
        largest = sums.max()

        def backward(g: Array) -> list[Array]:
            winners = sums == largest
            return [_gain_gradient(w, winners, winners.sum(dtype=np.float64), g)]

        return record(largest, [weight], backward)

    def _initialise(self, shape: Shape, outputs: int, bias: bool) -> None:
        """PyTorch's default: uniform within ±1/√fan_in."""
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = _uniform(bound, shape)
        self.bias = _uniform(bound, (outputs,)) if bias else None


def _uniform(bound: float, shape: Shape) -> Parameter:
    return Parameter(generator().uniform(-bound, bound, reserve(shape)).astype(np.float32))


@fused
def _gain_gradient(weight: Array, winners: Array, ties: Array, g: Array) -> Array:
    return ufuncs(weight).sign(weight) * (winners * (g / ties)).astype(weight.dtype)

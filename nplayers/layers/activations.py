"""The ordinary activations. Each ends a ReSPro block, and a stage of a fold."""

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import channels, pointwise
from nplayers.runtime import Binarize, Clip, Primitive, Rectifier
from nplayers.runtime.affine import check_channels

from .arguments import count
from .building import reserve
from .module import Module, snapshot


class ReLU(Module):
    """max(x, 0)."""

    def forward(self, x: Tensor) -> Tensor:
        y = pointwise.relu(x.data)
        return record(y, [x], lambda g: [pointwise.relu_gradient(y, g)])

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [Rectifier()]


class PReLU(Module):
    """x where it is positive, and weight·x elsewhere, with one weight or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters, self.init = count(num_parameters, "num_parameters"), float(init)
        self.weight = Parameter(np.full(reserve((num_parameters,)), init, np.float32))

    def forward(self, x: Tensor) -> Tensor:
        check_channels("PReLU", x.shape[1:], self.num_parameters)
        inputs, slope = x.data, self.weight.data

        def backward(g: Array) -> list[Array]:
            return channels.prelu_gradients(inputs, g, slope)

        return record(channels.prelu(inputs, slope), [x, self.weight], backward)

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [Rectifier(snapshot(self.weight))]


class Hardtanh(Module):
    """x clipped to [min_val, max_val]."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        self._clip = Clip(min_val, max_val)
        self.min_val, self.max_val = self._clip.low, self._clip.high

    def forward(self, x: Tensor) -> Tensor:
        y, low, high = self._clip.run(x.data), self.min_val, self.max_val
        return record(y, [x], lambda g: [pointwise.pass_between(y, g, low, high)])

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [self._clip]


class Sign(Module):
    """1 where x ≥ 0, and -1 elsewhere. The gradient passes straight through, unchanged.

    After a `Hardtanh` this is the binary activation of Hubara et al. (2016).
    """

    def forward(self, x: Tensor) -> Tensor:
        return record(pointwise.sign(x.data), [x], lambda g: [g])

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [Binarize()]

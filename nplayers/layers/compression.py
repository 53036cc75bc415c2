"""Layers with binarized or masked weights: the ConformalLayers paper's two compressed baselines."""

import operator

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Shape, compute, multiply, total
from nplayers.kernels import pointwise

from .convolution import Conv2d
from .linear import Linear, Weighted
from .state import Buffer


class _Binary(Weighted):
    def effective_weight(self) -> Tensor:
        """sign(weight) · mean|weight|. The gradient passes straight through to the weight."""
        w = self.weight.data
        magnitude = total(compute(abs, w), tuple(range(w.ndim)))
        binary = multiply(pointwise.sign(w), compute(operator.truediv, magnitude, w.size))
        return record(binary, [self.weight], lambda g: [g])


class BinaryConv2d(_Binary, Conv2d):
    """A `Conv2d` that applies sign(weight) · mean|weight|, and learns the real weight behind it."""


class BinaryLinear(_Binary, Linear):
    """A `Linear` that applies sign(weight) · mean|weight|, and learns the real weight behind it."""


class Masked(Weighted):
    """A layer that applies weight · mask. The `mask`, a buffer of 0s and 1s, starts as 1s."""

    def effective_weight(self) -> Tensor:
        return self.weight * self.mask

    def _initialize(self, shape: Shape, outputs: int, bias: bool) -> None:
        super()._initialize(shape, outputs, bias)
        self.mask = Buffer(np.ones(shape, np.float32))


class MaskedConv2d(Masked, Conv2d):
    """A `Conv2d` that is `Masked`."""


class MaskedLinear(Masked, Linear):
    """A `Linear` that is `Masked`."""

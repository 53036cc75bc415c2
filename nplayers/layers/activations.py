"""The ordinary activations. Each ends a ReSPro block."""

import math
from typing import Any, ClassVar

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import Array
from nplayers.autograd.elementwise import function_named
from nplayers.autograd.views import as_axis, assign, either
from nplayers.kernels import channels, pointwise
from nplayers.kernels import softmax as softmax_kernels
from nplayers.kernels.channels import Limits
from nplayers.runtime import Binarize, Clip, Elementwise, Rectifier
from nplayers.runtime import Softmax as SoftmaxStage
from nplayers.runtime.primitive import as_number, check_channels
from nplayers.tracing import Symbol, traced_as

from .arguments import count, floats, module_for_constants, weight_for
from .config import reserve
from .module import Module
from .pending import clipped_at_once
from .state import snapshot


def stored(y: Tensor, x: Any, inplace: bool) -> Tensor:
    """y, which with `inplace` replaces the tensor x that it was computed from."""
    return assign(x, y) if inplace and isinstance(x, Tensor) else y


def elementwise(x: Any, function: str, parameter: float = 0.0) -> Tensor:
    """Any row of `nplayers.autograd.elementwise.FUNCTIONS`, by name."""
    return _elementwise(floats(x, function), function, float(parameter))


@traced_as(lambda x, function, parameter: x.map(Elementwise(function, parameter)))
def _elementwise(x: Tensor, function: str, parameter: float) -> Tensor:
    inputs, row = x.data, function_named(function)
    y = pointwise.evaluate(inputs, row, parameter)
    return record(y, [x], lambda g: [pointwise.gradient(inputs, y, g, row, parameter)])


def relu(x: Any, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return stored(_relu(floats(x, "relu")), x, inplace)


@traced_as(lambda x: x.map(Rectifier()))
def _relu(x: Tensor) -> Tensor:
    if (y := clipped_at_once(x, Limits(0.0, math.inf))) is None:
        y = pointwise.relu(x.data)
    return record(y, [x], lambda g: [pointwise.relu_gradient(y, g)])


def prelu(x: Any, weight: Any) -> Tensor:
    """x where it is positive, and weight·x elsewhere, with one weight or one for each channel."""
    x = floats(x, "prelu")
    return _prelu(x, weight_for(x, weight))


def _trace_prelu(x: Symbol, weight: Tensor) -> Tensor:
    stage = Rectifier(snapshot(weight).reshape(-1))
    return x.map(stage) if weight.size == 1 else x.then(stage)


@traced_as(_trace_prelu)
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    if not x.ndim:
        return prelu(x.reshape(1), weight).reshape(())
    check_channels("prelu", x.shape[1:], weight.size)
    inputs, slope, shape = x.data, weight.data.reshape(-1), weight.shape

    def backward(g: Array) -> list[Array]:
        to_inputs, to_slope = channels.prelu_gradients(inputs, g, slope)
        return [to_inputs, to_slope.reshape(shape)]

    return record(channels.prelu(inputs, slope), [x, weight], backward)


def leaky_relu(x: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, and negative_slope·x elsewhere."""
    inputs = floats(x, "leaky_relu")
    return stored(prelu(inputs, _slope(inputs, negative_slope)), x, inplace)


def hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x clipped to [min_val, max_val]. The gradient passes strictly between them."""
    return stored(_clip(floats(x, "hardtanh"), Clip(min_val, max_val)), x, inplace)


@traced_as(lambda x, clip: x.map(clip))
def _clip(x: Tensor, clip: Clip) -> Tensor:
    if (y := clipped_at_once(x, Limits(clip.low, clip.high))) is None:
        y = clip.run(x.data)
    return record(y, [x], lambda g: [pointwise.pass_between(y, g, clip.low, clip.high)])


def relu6(x: Any, inplace: bool = False) -> Tensor:
    """x clipped to [0, 6]."""
    return hardtanh(x, 0.0, 6.0, inplace)


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(−x))."""
    return elementwise(x, "sigmoid")


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return elementwise(x, "tanh")


def silu(x: Any, inplace: bool = False) -> Tensor:
    """x · sigmoid(x)."""
    return stored(elementwise(x, "silu"), x, inplace)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x · Φ(x), or with `approximate="tanh"` its quicker estimate."""
    return elementwise(x, _gelu_row(approximate))


def hardsigmoid(x: Any, inplace: bool = False) -> Tensor:
    """x / 6 + 1/2, clipped to [0, 1]."""
    return stored(elementwise(x, "hardsigmoid"), x, inplace)


def hardswish(x: Any, inplace: bool = False) -> Tensor:
    """x · hardsigmoid(x)."""
    return stored(elementwise(x, "hardswish"), x, inplace)


def elu(x: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and alpha·(exp(x) − 1) elsewhere."""
    return stored(elementwise(x, "elu", alpha), x, inplace)


def softplus(x: Any, beta: float = 1.0) -> Tensor:
    """log(1 + exp(beta·x)) / beta."""
    if beta == 1:
        return elementwise(x, "softplus")
    return elementwise(floats(x, "softplus") * beta, "softplus") / beta


def mish(x: Any, inplace: bool = False) -> Tensor:
    """x · tanh(softplus(x))."""
    return stored(elementwise(x, "mish"), x, inplace)


def softmax(x: Any, dim: int | None = None, *, axis: int | None = None) -> Tensor:
    """exp(x) / Σ exp(x) along an axis, by default the channels."""
    x = floats(x, "softmax")
    return _softmax(x, _softmax_axis(x, either(axis, dim)), False)


def log_softmax(x: Any, dim: int | None = None, *, axis: int | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that is 0."""
    x = floats(x, "log_softmax")
    return _softmax(x, _softmax_axis(x, either(axis, dim)), True)


def _softmax_axis(x: Tensor, given: int | None) -> int:
    if given is None and x.ndim == 3:  # PyTorch would take the batch axis, which nobody means.
        raise ValueError(f"a softmax of shape {x.shape} needs its axis: pass dim=")
    return as_axis(min(1, x.ndim - 1) if given is None else given, x.ndim)


def _trace_softmax(x: Symbol, axis: int, log: bool) -> Tensor:
    return x.map(SoftmaxStage(x.sample_axis(axis, "takes a softmax over"), log))


@traced_as(_trace_softmax)
def _softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    y = softmax_kernels.softmax(x.data, axis, log)
    return record(y, [x], lambda g: [softmax_kernels.softmax_gradient(y, g, axis, log)])


@traced_as(lambda x: x.map(Binarize()))
def _sign(x: Tensor) -> Tensor:
    return record(pointwise.sign(x.data), [x], lambda g: [g])


def _slope(x: Tensor, value: float) -> Tensor:
    return Tensor(module_for_constants(x).full(1, value, x.dtype))


def _gelu_row(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return "gelu" if approximate == "none" else "gelu_tanh"


class Activation(Module):
    """Any row of `nplayers.autograd.elementwise.FUNCTIONS` as a layer: `Activation("mish")`."""

    def __init__(self, function: str, parameter: float = 0.0) -> None:
        function_named(function)
        self.function, self.parameter = function, as_number(parameter, "parameter")

    def forward(self, x: Tensor) -> Tensor:
        return elementwise(x, self.function, self.parameter)


class InPlaceLayer(Module):
    """A layer that, with `inplace`, gives its input the value of its output."""

    inplace = False

    def config(self) -> dict[str, Any]:
        """Without `inplace`, which changes no output of the library's containers."""
        return {name: value for name, value in super().config().items() if name != "inplace"}


class _Named(InPlaceLayer):
    """A row that has a layer of its own in PyTorch."""

    function: ClassVar[str]

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return stored(elementwise(x, self.function), x, self.inplace)


class Sigmoid(_Named):
    """1 / (1 + exp(−x))."""

    function = "sigmoid"

    def __init__(self, *, inplace: bool = False) -> None:
        self.inplace = inplace


class Tanh(_Named):
    """The hyperbolic tangent."""

    function = "tanh"

    def __init__(self, *, inplace: bool = False) -> None:
        self.inplace = inplace


class SiLU(_Named):
    """x · sigmoid(x)."""

    function = "silu"


class Hardsigmoid(_Named):
    """x / 6 + 1/2, clipped to [0, 1]."""

    function = "hardsigmoid"


class Hardswish(_Named):
    """x · hardsigmoid(x)."""

    function = "hardswish"


class GELU(InPlaceLayer):
    """x · Φ(x), or with `approximate="tanh"` its quicker estimate."""

    def __init__(self, approximate: str = "none", *, inplace: bool = False) -> None:
        _gelu_row(approximate)
        self.approximate, self.inplace = approximate, inplace

    def forward(self, x: Tensor) -> Tensor:
        return stored(gelu(x, self.approximate), x, self.inplace)


class Fusable(InPlaceLayer):
    """An activation that a BatchNorm before it can apply in its own pass."""

    def as_kernel_argument(self, x: Tensor) -> Tensor | Limits:
        """The limits that it clips to, or its slopes below 0, for inputs like x."""
        raise NotImplementedError


class ReLU(Fusable):
    """max(x, 0)."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return relu(x, self.inplace)

    def as_kernel_argument(self, x: Tensor) -> Limits:
        return Limits(0.0, math.inf)


class ReLU6(Fusable):
    """x clipped to [0, 6]."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return relu6(x, self.inplace)

    def as_kernel_argument(self, x: Tensor) -> Limits:
        return Limits(0.0, 6.0)


class LeakyReLU(Fusable):
    """x where it is positive, and negative_slope·x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = as_number(negative_slope, "negative_slope")
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return leaky_relu(x, self.negative_slope, self.inplace)

    def as_kernel_argument(self, x: Tensor) -> Tensor:
        return _slope(x, self.negative_slope)


class PReLU(Fusable):
    """x where it is positive, and weight·x elsewhere, with one weight or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters, self.init = count(num_parameters, "num_parameters"), float(init)
        self.weight = Parameter(np.full(reserve((num_parameters,)), init, np.float32))

    def forward(self, x: Tensor) -> Tensor:
        return prelu(x, self.weight)

    def as_kernel_argument(self, x: Tensor) -> Tensor:
        check_channels("PReLU", x.shape[1:], self.num_parameters)
        return self.weight


class Hardtanh(Fusable):
    """x clipped to [min_val, max_val]."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        limits = Clip(min_val, max_val)
        self.min_val, self.max_val, self.inplace = limits.low, limits.high, inplace

    def forward(self, x: Tensor) -> Tensor:
        return hardtanh(x, self.min_val, self.max_val, self.inplace)

    def as_kernel_argument(self, x: Tensor) -> Limits:
        return Limits(self.min_val, self.max_val)


class Sign(Module):
    """1 where x ≥ 0, and -1 elsewhere. The gradient passes straight through, unchanged.

    After a `Hardtanh` this is the binary activation of Hubara et al. (2016).
    """

    def forward(self, x: Tensor) -> Tensor:
        return _sign(x)


class _Softmax(Module):
    def __init__(self, dim: int | None = None, *, axis: int | None = None) -> None:
        self.dim: int | None = either(axis, dim)


class Softmax(_Softmax):
    """exp(x) / Σ exp(x) along the axis `dim`, by default the channels."""

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.dim)


class LogSoftmax(_Softmax):
    """The logarithm of `Softmax`."""

    def forward(self, x: Tensor) -> Tensor:
        return log_softmax(x, self.dim)

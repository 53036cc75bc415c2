"""Arithmetic and activations.

A converter's positional parameters are a node's inputs, and its keywords the attributes that it
honors, with ONNX's defaults. An input that is no `Computed` or `Operand` must be a constant.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers import functional as F
from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array
from nplayers.layers import Dropout, PReLU
from nplayers.layers.shaping import where

from ..builder import Builder, Computed, Operand

Converter = Callable[..., Computed | list[Computed]]
_FLOAT, _BOOL, _FLOAT16, _DOUBLE, _BFLOAT16 = 1, 9, 10, 11, 16


def unary(function: Callable[[Tensor], Tensor]) -> Converter:
    """The converter of an operator with one input and no attributes."""

    def convert(b: Builder, x: Computed, /) -> Computed:
        return b.broadcast(function, x)

    return convert


def binary(function: Callable[[Any, Any], Any]) -> Converter:
    """The converter of an operator with two inputs that broadcast."""

    def convert(b: Builder, x: Operand, y: Operand, /) -> Computed:
        return b.broadcast(function, x, y)

    return convert


def variadic(function: Callable[[Any, Any], Any]) -> Converter:
    """The converter of an operator that combines any number of inputs, in any order."""

    def convert(b: Builder, /, *operands: Operand) -> Computed:
        first, *rest = sorted(operands, key=lambda each: not isinstance(each, Computed))
        total: Computed = functools.reduce(lambda x, y: b.broadcast(function, x, y), rest, first)
        return total

    return convert


def comparison(function: Callable[[Any, Any], Any]) -> Converter:
    """The converter of a comparison, whose truth values become 1 and 0."""
    return binary(functools.partial(_truth, function))


def mean(b: Builder, /, *operands: Operand) -> Computed:
    """The mean of several inputs."""
    total = variadic(operator.add)(b, *operands)
    return b.broadcast(operator.truediv, total, np.array(len(operands)))


def power(b: Builder, x: Operand, exponent: Operand, /) -> Computed:
    """x to a power that is one number, or a positive number to the power of a value."""
    if not isinstance(exponent, Computed) and (exponent == exponent.flat[0]).all():
        ones = np.ones(exponent.shape, np.int64)
        x = b.broadcast(operator.mul, x, ones) if ones.size > 1 or ones.ndim > x.ndim else x
        return b.broadcast(operator.pow, x, np.array(exponent.flat[0]))
    if not isinstance(x, Computed) and (x > 0).all():
        return b.broadcast(_exponential, exponent, np.log(b.floats(x)))
    raise ValueError("its exponent must be one number, or its base a positive constant")


def choose(b: Builder, condition: Operand, x: Operand, y: Operand, /) -> Computed:
    """x where the condition holds, and y elsewhere."""
    return b.broadcast(_where, condition, x, y)


def clip(b: Builder, x: Computed, /, min: Array = None, max: Array = None) -> Computed:
    """x between two bounds: attributes up to opset 10, and inputs since."""
    low = -math.inf if min is None else float(np.asarray(min).item())
    high = math.inf if max is None else float(np.asarray(max).item())
    if low >= high:
        return b.broadcast(operator.add, b.broadcast(operator.mul, x, np.array(0)), np.array(high))
    return b.broadcast(operator.methodcaller("clip", low, high), x)


def leaky_relu(b: Builder, x: Computed, /, *, alpha: float = 0.01) -> Computed:
    """x, or alpha·x below 0."""
    return b.broadcast(F.leaky_relu, x, np.array(alpha))


def prelu(b: Builder, x: Computed, slope: Array, /) -> Computed:
    """x, or slope·x below 0. A slope for each channel becomes a `PReLU`."""
    sizes = (1,) * (x.ndim - slope.ndim) + slope.shape
    if x.ndim > 1 and x.shape[0] == 1 and len(sizes) == x.ndim and sizes[1] == slope.size:
        return b.apply(b.layer(PReLU(slope.size), weight=slope.ravel()), b.samples(x))
    return b.broadcast(_prelu, x, slope)


def hard_sigmoid(b: Builder, x: Computed, /, *, alpha: float = 0.2, beta: float = 0.5) -> Computed:
    """alpha·x + beta, between 0 and 1."""
    if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5:
        return b.broadcast(F.hardsigmoid, x)
    return b.broadcast(_hard_sigmoid, x, np.array(alpha), np.array(beta))


def elu(b: Builder, x: Computed, /, *, alpha: float = 1.0) -> Computed:
    """x, or alpha·(eˣ − 1) below 0."""
    return b.broadcast(F.elu, x, np.array(alpha))


def selu(
    b: Builder, x: Computed, /, *, alpha: float = 1.6732632, gamma: float = 1.050701
) -> Computed:
    """gamma times an ELU."""
    return b.broadcast(operator.mul, elu(b, x, alpha=alpha), np.array(gamma))


def swish(b: Builder, x: Computed, /, *, alpha: float = 1.0) -> Computed:
    """x·sigmoid(alpha·x)."""
    return b.broadcast(F.silu, x) if alpha == 1 else b.broadcast(_swish, x, np.array(alpha))


def gelu(b: Builder, x: Computed, /, *, approximate: str = "none") -> Computed:
    """x·Φ(x), or its approximation by tanh."""
    return b.broadcast(functools.partial(F.gelu, approximate=approximate), x)


def reciprocal(b: Builder, x: Computed, /) -> Computed:
    """1 / x."""
    return b.broadcast(operator.pow, x, np.array(-1))


def identity(b: Builder, x: Computed, /) -> Computed:
    """x itself."""
    return x


def cast(
    b: Builder, x: Computed, /, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Computed:
    """x itself, since all floats are computed in one type. The options concern only float8."""
    if to == _BOOL:
        return b.broadcast(functools.partial(_truth, operator.ne), x, np.array(0))
    if to not in (_FLOAT, _FLOAT16, _DOUBLE, _BFLOAT16):
        raise ValueError(
            "only a constant can be cast to a type other than a float of 16 to 64 bits"
        )
    return x


def cast_like(
    b: Builder, x: Computed, like: Array, /, *, saturate: int = 1, round_mode: str = "up"
) -> Computed:
    """As `cast`, to the type of another input."""
    return cast(b, x, to=_FLOAT if like.dtype in (np.float16, np.float32, np.float64) else 0)


def dropout(
    b: Builder, x: Computed, /, ratio: Array = None, training_mode: Array = None, *, seed: int = 0
) -> Computed:
    """A `Dropout`, which acts only when the model is trained, and then on that run's seed."""
    if training_mode:
        raise ValueError("its training_mode is set: export the model in evaluation mode")
    return b.broadcast(b.layer(Dropout(0.5 if ratio is None else np.asarray(ratio).item())), x)


def negation(x: Tensor) -> Tensor:
    """The opposite of truth values."""
    return 1 - x


def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return x / (1 + abs(x))


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return _truth(operator.gt, x, 0) - _truth(operator.lt, x, 0)


def _truth(compare: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Tensor:
    dtype = (x if isinstance(x, Tensor) else y).dtype
    return compare(x, y).to(dtype=dtype)


def _where(condition: Any, x: Any, y: Any) -> Tensor:
    dtype = next(each.dtype for each in (condition, x, y) if isinstance(each, Tensor))
    return where(condition > 0, x, y).to(dtype=dtype)


def _prelu(x: Tensor, slope: Tensor | float) -> Tensor:
    return F.relu(x) - F.relu(-x) * slope


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clip(0, 1)


def _swish(x: Tensor, alpha: float) -> Tensor:
    return x * (alpha * x).sigmoid()


def _exponential(x: Tensor, rate: Any) -> Tensor:
    exponent: Tensor = rate * x
    return exponent.exp()

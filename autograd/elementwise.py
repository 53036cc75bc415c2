"""The element-wise functions. One row says all there is to say of each, for every use."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .backend import Array, array_module

# erfc(z) is below 1e-295 from here on.
_FAR = 26.0
# The degree at which the polynomial is as exact as a float of this many bytes.
_DEGREES = {2: 6, 4: 10, 8: 22}


def erf(x: Array) -> Array:
    """The error function."""
    xp = array_module(x)
    return xp.sign(x) * (1 - _erfc(xp.abs(x)))


def normal_cdf(x: Array) -> Array:
    """Φ(x), with all its digits far into the left tail."""
    xp = array_module(x)
    tail = _erfc(xp.abs(x) * math.sqrt(0.5)) / 2
    return tail + (x > 0) * (1 - 2 * tail)


def normal_density(x: Array) -> Array:
    """Φ′(x)."""
    return array_module(x).exp(x * x / -2) / math.sqrt(2 * math.pi)


def _erfc(z: Array) -> Array:
    """For z ≥ 0, where erfc(z) · exp(z²) is nearly a polynomial in u = (2 − z) / (2 + z)."""
    xp = array_module(z)
    z = xp.minimum(z, _FAR + 2)
    u, (first, second, *rest) = (2 - z) / (2 + z), _coefficients(_DEGREES[min(z.itemsize, 8)])
    total = first * u + second
    for coefficient in rest:
        total *= u
        total += coefficient
    return total * xp.exp(-z * z)


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Those of that polynomial, highest first, by interpolation at Chebyshev's points."""

    def scaled_erfc(points: Array) -> Array:
        return np.array([math.erfc(z) * math.exp(z * z) for z in 2 * (1 - points) / (1 + points)])

    series = np.polynomial.Chebyshev.interpolate(scaled_erfc, degree, [(2 - _FAR) / (2 + _FAR), 1])
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


class Function(NamedTuple):
    """y = f(x), perhaps with one number `a` as a parameter. `xp` is NumPy or CuPy.

    Attributes:
        value: y, from (xp, x, a).
        slope: dy/dx, from (xp, x, y, a).
        onnx: y in ONNX's operators. Keywords are attributes, and numbers and `a` are constants.
        c: y in C, for floats `x` and `a`, with <math.h>.
        c_slope: dy/dx in C, which may also use `y`. With it, training has a kernel of its own.
    """

    value: Callable[[Any, Array, float], Array]
    slope: Callable[[Any, Array, Array, float], Array]
    onnx: str
    c: str
    c_slope: str | None = None


def _sigmoid(xp: Any, x: Array) -> Array:
    with np.errstate(over="ignore"):  # 1 / inf is the right answer.
        return 1 / (1 + xp.exp(-x))


def _softplus(xp: Any, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def _ramp(xp: Any, x: Array) -> Array:
    return xp.clip(x / 6 + 0.5, 0, 1)


def _ramp_slope(xp: Any, x: Array) -> Array:
    return (xp.abs(x) < 3).astype(x.dtype) / 6


def _silu_slope(xp: Any, x: Array, y: Array, a: float) -> Array:
    return y + _sigmoid(xp, x) * (1 - y)


def _mish_slope(xp: Any, x: Array, y: Array, a: float) -> Array:
    gate = xp.tanh(_softplus(xp, x))
    return gate + x * (1 - gate * gate) * _sigmoid(xp, x)


# Φ(x) is close to sigmoid(x · (_LINEAR + _CUBIC · x²)), which is PyTorch's "tanh" approximation.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _approximate_cdf(xp: Any, x: Array) -> Array:
    return _sigmoid(xp, x * (_LINEAR + _CUBIC * x * x))


def _gelu_tanh_slope(xp: Any, x: Array, y: Array, a: float) -> Array:
    gate = _approximate_cdf(xp, x)
    return gate + y * (1 - gate) * (_LINEAR + 3 * _CUBIC * x * x)


def _flat(xp: Any, x: Array, y: Array, a: float) -> Array:
    return xp.zeros_like(x)


FUNCTIONS = {
    "sigmoid": Function(
        lambda xp, x, a: _sigmoid(xp, x),
        lambda xp, x, y, a: y * (1 - y),
        "Sigmoid(x)",
        "1.0f / (1.0f + expf(-x))",
        "y * (1.0f - y)",
    ),
    "tanh": Function(
        lambda xp, x, a: xp.tanh(x),
        lambda xp, x, y, a: 1 - y * y,
        "Tanh(x)",
        "tanhf(x)",
        "1.0f - y * y",
    ),
    "silu": Function(
        lambda xp, x, a: x * _sigmoid(xp, x),
        _silu_slope,
        "Mul(x, Sigmoid(x))",
        "x / (1.0f + expf(-x))",
        "y + (1.0f - y) / (1.0f + expf(-x))",
    ),
    "gelu": Function(
        lambda xp, x, a: x * normal_cdf(x),
        lambda xp, x, y, a: normal_cdf(x) + x * normal_density(x),
        f"Mul(Mul(x, Add(Erf(Div(x, {math.sqrt(2)})), 1)), 0.5)",
        "0.5f * x * erfcf(-0.70710678f * x)",
        "0.5f * erfcf(-0.70710678f * x) + 0.39894228f * x * expf(-0.5f * x * x)",
    ),
    "gelu_tanh": Function(
        lambda xp, x, a: x * _approximate_cdf(xp, x),
        _gelu_tanh_slope,
        f"Mul(x, Sigmoid(Mul(x, Add(Mul(Mul(x, x), {_CUBIC}), {_LINEAR}))))",
        f"x / (1.0f + expf(-x * ({_LINEAR:.9}f + {_CUBIC:.9}f * x * x)))",
    ),
    "hardsigmoid": Function(
        lambda xp, x, a: _ramp(xp, x),
        lambda xp, x, y, a: _ramp_slope(xp, x),
        f"HardSigmoid(x, alpha={1 / 6}, beta=0.5)",
        "x <= -3.0f ? 0.0f : x >= 3.0f ? 1.0f : x / 6.0f + 0.5f",
        "fabsf(x) < 3.0f ? 1.0f / 6.0f : 0.0f",
    ),
    "hardswish": Function(
        lambda xp, x, a: x * _ramp(xp, x),
        lambda xp, x, y, a: _ramp(xp, x) + x * _ramp_slope(xp, x),
        "HardSwish(x)",
        "x <= -3.0f ? 0.0f : x >= 3.0f ? x : x * (x / 6.0f + 0.5f)",
        "x <= -3.0f ? 0.0f : x >= 3.0f ? 1.0f : x / 3.0f + 0.5f",
    ),
    "elu": Function(
        lambda xp, x, a: xp.maximum(x, 0) + a * xp.expm1(xp.minimum(x, 0)),
        lambda xp, x, y, a: xp.where(x > 0, 1, y + a),
        "Add(Relu(x), Mul(Elu(Min(x, 0)), a))",
        "x > 0.0f ? x : a * expm1f(x)",
    ),
    "softplus": Function(
        lambda xp, x, a: _softplus(xp, x),
        lambda xp, x, y, a: _sigmoid(xp, x),
        "Softplus(x)",
        "x > 20.0f ? x : log1pf(expf(x))",
    ),
    "mish": Function(
        lambda xp, x, a: x * xp.tanh(_softplus(xp, x)),
        _mish_slope,
        "Mul(x, Tanh(Softplus(x)))",
        "x > 20.0f ? x : x * tanhf(log1pf(expf(x)))",
    ),
    "abs": Function(
        lambda xp, x, a: xp.abs(x), lambda xp, x, y, a: xp.sign(x), "Abs(x)", "fabsf(x)"
    ),
    "exp": Function(lambda xp, x, a: xp.exp(x), lambda xp, x, y, a: y, "Exp(x)", "expf(x)"),
    "log": Function(lambda xp, x, a: xp.log(x), lambda xp, x, y, a: 1 / x, "Log(x)", "logf(x)"),
    "sin": Function(lambda xp, x, a: xp.sin(x), lambda xp, x, y, a: xp.cos(x), "Sin(x)", "sinf(x)"),
    "cos": Function(
        lambda xp, x, a: xp.cos(x), lambda xp, x, y, a: -xp.sin(x), "Cos(x)", "cosf(x)"
    ),
    "erf": Function(
        lambda xp, x, a: erf(x),
        lambda xp, x, y, a: 2 / math.sqrt(math.pi) * xp.exp(-x * x),
        "Erf(x)",
        "erff(x)",
    ),
    "power": Function(
        lambda xp, x, a: x**a,
        lambda xp, x, y, a: a * x ** (a - 1 if a else 0),
        "Pow(x, a)",
        "a == 2.0f ? x * x : a == -1.0f ? 1.0f / x : powf(x, a)",
    ),
    # A program holds floats only, so there a comparison is 1 or 0.
    "positive": Function(
        lambda xp, x, a: (x > 0).astype(x.dtype),
        _flat,
        "Where(Greater(x, 0), 1, 0)",
        "x > 0.0f ? 1.0f : 0.0f",
    ),
    "nonnegative": Function(
        lambda xp, x, a: (x >= 0).astype(x.dtype),
        _flat,
        "Where(GreaterOrEqual(x, 0), 1, 0)",
        "x >= 0.0f ? 1.0f : 0.0f",
    ),
    "zero": Function(
        lambda xp, x, a: (x == 0).astype(x.dtype),
        _flat,
        "Where(Equal(x, 0), 1, 0)",
        "x == 0.0f ? 1.0f : 0.0f",
    ),
}


def function_named(name: str) -> Function:
    """The row of `FUNCTIONS` with this name."""
    if not isinstance(name, str) or name not in FUNCTIONS:
        raise ValueError(f"{name!r} is not an element-wise function: choose from {[*FUNCTIONS]}")
    return FUNCTIONS[name]


@functools.lru_cache(maxsize=256, typed=True)
def formulas(row: Function, a: float) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """For `compute`: y from x, and the gradient for x from x, y and the gradient for y."""

    def value(x: Array) -> Array:
        return row.value(array_module(x), x, a)

    def gradient(x: Array, y: Array, g: Array) -> Array:
        return g * row.slope(array_module(x), x, y, a)

    return value, gradient

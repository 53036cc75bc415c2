"""The normal distribution and the error function, which NumPy lacks and SciPy is too heavy for."""

import functools
import math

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

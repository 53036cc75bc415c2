"""The arithmetic behind `Tensor`'s methods, on arrays: formulas for `compute`, and indexing."""

from typing import Any

from .backend import Array, Shape, array_module, copied, filled, replaceable, write
from .views import Index, picks


def divisor_gradient(g: Array, quotient: Array, divisor: Array) -> Array:
    """The gradient of a quotient for its divisor."""
    return -g * quotient / divisor


def base_gradient(g: Array, base: Array, exponent: Array) -> Array:
    """That of a power for its base. The comparison keeps 0 to the power -1 out of a slope of 0."""
    return g * exponent * base ** (exponent - 1 + (exponent == 0))


def exponent_gradient(g: Array, base: Array, power: Array) -> Array:
    """That of a power for its exponent. The comparison keeps log 0 out of a slope of 0."""
    return g * power * array_module(base).log(base + (base == 0))


def clip(x: Array, low: float, high: float) -> Array:
    """x, kept between two numbers."""
    return array_module(x).clip(x, low, high)


def clip_gradient(g: Array, x: Array, low: float, high: float) -> Array:
    """The gradient of `clip`, which passes at both limits."""
    return g * ((x >= low) & (x <= high))


def where_equal(g: Array, a: Array, b: Array) -> Array:
    """g where a equals b, and 0 elsewhere."""
    return array_module(g).where(a == b, g, 0)


def places(x: Array, axis: int) -> Array:
    """The indices along an axis, in a shape that broadcasts to that of x."""
    return array_module(x).arange(x.shape[axis]).reshape(-1, *(1,) * (x.ndim - 1 - axis))


@replaceable
def first_extreme(x: Array, axis: int | None, which: str, keepdims: bool) -> Array:
    """The index of the first "max" or "min"."""
    return getattr(x, f"arg{which}")(axis=axis, keepdims=keepdims)


def select(x: Array, parts: Index) -> Array:
    """x[parts], which is a view unless a part is a list or a mask."""
    return _gather(x, parts) if any(map(picks, parts)) else _view(x, parts)


def spread(g: Array, shape: Shape, parts: Index) -> Array:
    """The transpose of `select` from an array of this shape."""
    out = filled(g, shape, 0)
    if any(map(picks, parts)):
        _add_at(out, parts, g)  # An index array may name an element twice.
    else:
        write(_view(out, parts), g)
    return out


def replaced(x: Array, parts: Index, value: Any) -> Array:
    """A copy of x with `value` at an index."""
    out = copied(x)
    if any(map(picks, parts)):
        _scatter(out, parts, value)
    else:
        write(_view(out, parts), value)
    return out


def _view(x: Array, parts: Index) -> Array:
    """With an ellipsis, a single element is a view too."""
    return x[parts if ... in parts else (*parts, ...)]


@replaceable
def _gather(x: Array, parts: Index) -> Array:
    return x[parts]


@replaceable
def _scatter(out: Array, parts: Index, value: Any) -> None:
    out[parts] = value


@replaceable
def _add_at(out: Array, parts: Index, g: Array) -> None:
    array_module(out).add.at(out, parts, g)

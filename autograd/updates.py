"""The optimizers' arithmetic on arrays.

`sgd`, `adam` and `rmsprop` are each one kernel, which changes the state and returns the weight.
Callers work out 1 − β: CuPy before 14.3 fuses arithmetic between Python numbers in float16.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from .backend import Array, fused, replaceable, ufuncs

_Launch = Callable[[Any, list[Any]], None]
_waiting: ContextVar[dict[tuple[_Launch, Hashable], list[Any]] | None] = ContextVar(
    "waiting", default=None
)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Let a GPU run the block's `sgd`, `adam` and `rmsprop` at its end, many in one launch.

    Until then, nothing may read their results or their state.
    """
    waiting: dict[tuple[_Launch, Hashable], list[Any]] = {}
    token = _waiting.set(waiting)
    try:
        yield
    finally:
        _waiting.reset(token)
        for (launch, settings), parameters in waiting.items():
            launch(settings, parameters)


def submit(launch: _Launch, settings: Hashable, parameter: Any) -> None:
    """Call `launch(settings, [parameter])`: within `together`, once for all of equal settings."""
    if (waiting := _waiting.get()) is None:
        launch(settings, [parameter])
    else:
        waiting.setdefault((launch, settings), []).append(parameter)


@replaceable
@fused
def sgd(
    weight: Array,
    grad: Array,
    velocity: Array,
    momentum: float,
    fraction: float,
    from_grad: float,
    from_velocity: float,
) -> Array:
    """A step along a mix of the gradient and its running sum."""
    velocity *= momentum
    velocity += grad * fraction
    return weight - (grad * from_grad + velocity * from_velocity)


@replaceable
@fused
def adam(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    beta1: float,
    share1: float,
    beta2: float,
    share2: float,
    rate: float,
    eps: float,
) -> Array:
    """A step along the gradient's running mean, over the root of its running square."""
    mean *= beta1
    mean += grad * share1
    square *= beta2
    square += grad * grad * share2
    return weight - mean / (ufuncs(weight).sqrt(square) + eps) * rate


@replaceable
@fused
def rmsprop(
    weight: Array,
    grad: Array,
    square: Array,
    alpha: float,
    fraction: float,
    rate: float,
    eps: float,
) -> Array:
    """A step along the gradient, over the root of its running square."""
    square *= alpha
    square += grad * grad * fraction
    return weight - grad / (ufuncs(weight).sqrt(square) + eps) * rate


@replaceable
@fused
def add_scaled(base: Array, other: Array, scale: float) -> Array:
    """base + scale·other, as a new array."""
    return base + other * scale


@fused
def blend(average: Array, value: Array, decay: float, fraction: float) -> None:
    """average = decay·average + fraction·value, in place."""
    average *= decay
    average += value * fraction


@fused
def blend_square(average: Array, value: Array, decay: float, fraction: float) -> None:
    """average = decay·average + fraction·value², in place."""
    average *= decay
    average += value * value * fraction


@fused
def over_root(value: Array, square: Array, eps: float) -> Array:
    """value / (√square + eps)."""
    return value / (ufuncs(value).sqrt(square) + eps)

"""The optimizers' arithmetic on arrays.

Each `*_step` changes an optimizer's state and returns the new weight, and is one kernel in C and in
CUDA. Its `numbers` are a float64 array on the host, so that a replay can change them at each step.
Callers work out 1 − β: CuPy before 14.3 fuses arithmetic between Python numbers in float16.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from .backend import (
    Array,
    Shape,
    array_module,
    copied,
    device_cache,
    fused,
    matmul,
    replaceable,
    reshaped,
    try_replacement,
    ufuncs,
)

NUMBERS = 6
"""How many `numbers` a step takes."""

_Launch = Callable[[Any, list[Any]], None]
_waiting: ContextVar[dict[tuple[_Launch, Hashable], list[Any]] | None] = ContextVar(
    "waiting", default=None
)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Let a GPU run the block's steps at its end, many in one launch.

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
def sgd_step(weight: Array, grad: Array, numbers: Array, velocity: Array | None) -> Array:
    """The gradient gains decay·weight, and the weight is scaled by `kept`."""
    rate, momentum, fraction, nesterov, decay, kept = numbers.tolist()
    weight, grad = _decayed(weight, grad, decay, kept)
    if velocity is None:
        return add_scaled(weight, grad, -rate)
    mix = (rate, rate * momentum) if nesterov else (0.0, rate)
    return sgd(weight, grad, velocity, momentum, fraction, *mix)


@replaceable
def adam_step(
    weight: Array, grad: Array, numbers: Array, mean: Array, square: Array, largest: Array | None
) -> Array:
    """With `largest`, this is AMSGrad."""
    rate, beta1, beta2, eps, decay, kept = numbers.tolist()
    weight, grad = _decayed(weight, grad, decay, kept)
    if largest is None:
        return adam(weight, grad, mean, square, beta1, 1 - beta1, beta2, 1 - beta2, rate, eps)
    blend(mean, grad, beta1, 1 - beta1)
    blend_square(square, grad, beta2, 1 - beta2)
    largest[...] = array_module(weight).maximum(largest, square)
    return add_scaled(weight, over_root(mean, largest, eps), -rate)


@replaceable
def rmsprop_step(
    weight: Array,
    grad: Array,
    numbers: Array,
    square: Array,
    mean: Array | None,
    velocity: Array | None,
) -> Array:
    """With `mean` it is centered, and with `velocity` it has momentum."""
    rate, alpha, momentum, eps, decay, kept = numbers.tolist()
    weight, grad = _decayed(weight, grad, decay, kept)
    if mean is None and velocity is None:
        return rmsprop(weight, grad, square, alpha, 1 - alpha, rate, eps)
    blend_square(square, grad, alpha, 1 - alpha)
    if mean is not None:
        blend(mean, grad, alpha, 1 - alpha)
        square = square - mean * mean
    direction = over_root(grad, square, eps)
    if velocity is not None:
        blend(velocity, direction, momentum, 1.0)
        direction = velocity
    return add_scaled(weight, direction, -rate)


class MuonForm(NamedTuple):
    """What is the same in each of Muon's steps for a weight.

    `axes` are those of its matrix's rows, and those of the columns. The rest goes to
    `orthogonalized` and `muon_step`.
    """

    axes: tuple[Shape, Shape]
    coefficients: tuple[float, ...]
    steps: int
    factor: float
    norm: float
    eps: float


def muon(weight: Array, grad: Array, numbers: Array, velocity: Array, form: MuonForm) -> Array:
    """Muon's step. A GPU replaces all of it, and C its parts."""
    if (new := try_replacement(muon, weight, grad, numbers, velocity, form)) is not NotImplemented:
        return new
    rows, columns = form.axes
    moved = muon_direction(grad, numbers, velocity, form.eps).transpose(rows + columns)
    matrix = reshaped(moved, (math.prod(moved.shape[: len(rows)]), -1))
    step = orthogonalized(matrix, form.coefficients, form.steps)
    step = reshaped(step, moved.shape).transpose(np.argsort(rows + columns).tolist())
    return muon_step(weight, step, numbers, form.factor, form.norm, form.eps)


@replaceable
def muon_direction(grad: Array, numbers: Array, velocity: Array, eps: float) -> Array:
    """Update the momentum, and give the direction, of norm 1. `numbers` are `sgd_step`'s."""
    _, momentum, _, nesterov, _, _ = numbers.tolist()
    added = grad * (1 - momentum)
    velocity *= momentum
    velocity += added
    direction = add_scaled(added, velocity, momentum) if nesterov else velocity
    return direction / _frobenius_norm(direction, eps)


def orthogonalized(x: Array, coefficients: Sequence[float], steps: int) -> Array:
    """Map each singular value s of a matrix, or of a stack, to a·s + b·s³ + c·s⁵, `steps` times."""
    a, b, c = map(float, coefficients)
    tall = x.shape[-2] > x.shape[-1]
    diagonal = _diagonal(a, min(x.shape[-2:]), x.dtype, array_module(x))
    for _ in range(steps):
        # CuPy would copy a transposed stack by itself, into memory that a replay cannot plan.
        turned = x.T if x.ndim == 2 else copied(x.transpose(0, 2, 1))
        gram = matmul(turned, x) if tall else matmul(x, turned)  # The smaller of the two.
        polynomial = _polynomial(diagonal, gram, matmul(gram, gram), b, c)
        x = matmul(x, polynomial) if tall else matmul(polynomial, x)
    return x


@replaceable
def muon_step(
    weight: Array, step: Array, numbers: Array, factor: float, norm: float, eps: float
) -> Array:
    """Go along `step` at `factor` times the rate. If `norm` is not 0, scale to it first."""
    rate, *_, kept = numbers.tolist()
    return add_scaled(
        weight * (norm / _frobenius_norm(weight, eps) if norm else kept), step, -rate * factor
    )


@replaceable
def clipped(*grads: Array, max_norm: float, power: float) -> tuple[Array, list[Array]]:
    """The norm of the gradients as one vector, and each scaled so that it is at most `max_norm`."""
    xp = array_module(grads[0])
    # In float64, since the squares of an exploding gradient overflow float32.
    sizes = (xp.abs(grad, dtype=np.float64) for grad in grads)
    if power == math.inf:
        norm = xp.stack([size.max() for size in sizes]).max()
    else:
        norm = xp.stack([(size**power).sum() for size in sizes]).sum() ** (1 / power)
    factor = xp.minimum(max_norm / (norm + 1e-6), 1.0)  # No `if`: a GPU is not waited for.
    return norm, [xp.asarray(grad * factor.astype(grad.dtype)) for grad in grads]


def _decayed(weight: Array, grad: Array, decay: float, kept: float) -> tuple[Array, Array]:
    return weight if kept == 1 else weight * kept, add_scaled(
        grad, weight, decay
    ) if decay else grad


def _frobenius_norm(array: Array, least: float) -> Array:
    """At least `least`, and left on the device: reading it would make the host wait for a GPU."""
    xp, flat = array_module(array), array.reshape(-1)
    return xp.maximum(xp.sqrt(flat @ flat), least)


@device_cache(32)
def _diagonal(value: float, size: int, dtype: Any, xp: Any) -> Array:
    return value * xp.eye(size, dtype=dtype)


@fused
def _polynomial(diagonal: Array, gram: Array, square: Array, b: float, c: float) -> Array:
    return diagonal + gram * b + square * c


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

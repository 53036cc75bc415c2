"""The optimisers' usual updates, each one kernel: it changes the state, and returns the weight.

Callers work out 1 − β: CuPy before 14.3 fuses arithmetic between Python numbers in float16.
"""

from .backend import Array, fused, ufuncs
from .dispatch import replaceable


@replaceable
@fused
def sgd(
    weight: Array,
    grad: Array,
    velocity: Array,
    momentum: float,
    share: float,
    from_grad: float,
    from_velocity: float,
) -> Array:
    """A step along a mix of the gradient and its running sum."""
    velocity *= momentum
    velocity += grad * share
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
    weight: Array, grad: Array, square: Array, alpha: float, share: float, rate: float, eps: float
) -> Array:
    """A step along the gradient, over the root of its running square."""
    square *= alpha
    square += grad * grad * share
    return weight - grad / (ufuncs(weight).sqrt(square) + eps) * rate


@replaceable
@fused
def add_scaled(base: Array, other: Array, scale: float) -> Array:
    """base + scale·other, as a new array."""
    return base + other * scale

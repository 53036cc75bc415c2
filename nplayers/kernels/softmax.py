"""The softmax and its logarithm."""

from nplayers.autograd.backend import Array, array_module


def softmax(x: Array, axis: int, log: bool) -> Array:
    """exp(x) / Σ exp(x) along `axis`, or the logarithm of that."""
    xp = array_module(x)
    shifted = x - x.max(axis=axis, keepdims=True)
    powers = xp.exp(shifted)
    total = powers.sum(axis=axis, keepdims=True)
    return shifted - xp.log(total) if log else powers / total


def softmax_gradient(y: Array, g: Array, axis: int, log: bool) -> Array:
    """The gradient of `y = softmax(x, axis, log)`."""
    if log:
        return g - array_module(y).exp(y) * g.sum(axis=axis, keepdims=True)
    return y * (g - (g * y).sum(axis=axis, keepdims=True))

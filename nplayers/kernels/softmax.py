"""The softmax, its logarithm, and cross-entropy."""

from nplayers.autograd.backend import Array, array_module, replaceable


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


@replaceable
def label_losses(logits: Array, labels: Array) -> tuple[Array, Array]:
    """−log softmax at each row's label, which must be in range, and log softmax everywhere."""
    log_odds = softmax(logits, 1, log=True)
    return -log_odds[array_module(logits).arange(len(labels)), labels], log_odds


@replaceable
def label_gradient(log_odds: Array, labels: Array, on_all: Array, on_label: Array) -> Array:
    """softmax times each row's `on_all`, less its `on_label` at its label."""
    xp = array_module(log_odds)
    gradient = xp.exp(log_odds) * on_all[:, None]
    gradient[xp.arange(len(labels)), labels] -= on_label
    return gradient

"""The softmax, its logarithm, and cross-entropy."""

from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import (
    Array,
    array_module,
    device_of,
    fused,
    multiply,
    replaceable,
    to_device,
    total,
    ufuncs,
)


@replaceable
def softmax(x: Array, axis: int, log: bool) -> Array:
    """exp(x) / Σ exp(x) along `axis`, or the logarithm of that."""
    xp = array_module(x)
    shifted = x - x.max(axis=axis, keepdims=True)
    powers = xp.exp(shifted)
    sums = powers.sum(axis=axis, keepdims=True)
    return shifted - xp.log(sums) if log else powers / sums


def softmax_gradient(y: Array, g: Array, axis: int, log: bool) -> Array:
    """The gradient of `y = softmax(x, axis, log)`."""
    if log:
        return _log_gradient(g, y, total(g, (axis,)))
    return _gradient(y, g, total(multiply(g, y), (axis,)))


class LossOptions(NamedTuple):
    """The options of a cross-entropy. `weight` is float64 on the host, or None."""

    weight: Array | None
    ignore_index: int
    smoothing: float
    reduction: str


def check_labels(labels: Array, classes: int, ignore_index: int) -> None:
    """Refuse whole numbers on the host that are neither a class nor ignored."""
    if (wrong := ((labels < 0) | (labels >= classes)) & (labels != ignore_index)).any():
        raise ValueError(
            f"label {labels[wrong][0]} is not among the classes 0 to {classes - 1}, and is not "
            f"the loss's ignore_index, {ignore_index}"
        )


@replaceable
def cross_entropy(
    logits: Array, labels: Array, by: LossOptions, learns: bool
) -> tuple[Array, Array | None]:
    """The loss of rows of logits, for int64 labels on the host; and if it `learns`, its gradient.

    With the reduction "none", each row has its own loss, and that loss's gradient.
    """
    xp, (count, classes) = array_module(logits), logits.shape
    check_labels(labels, classes, by.ignore_index)

    def placed(values: Array) -> Array:
        return to_device(values.astype(logits.dtype), device_of(logits))

    # A row's target is `own` on its label, and `spread` on every class if the row is `counted`.
    counted, own, mass = None, 1 - by.smoothing, float(count)
    if (ignored := labels == by.ignore_index).any() or by.weight is not None:
        labels = np.where(ignored, 0, labels)
        masses = ~ignored * (1 if by.weight is None else by.weight[labels])
        counted, own, mass = placed(~ignored), placed(own * masses), float(masses.sum())
        logits = xp.where(counted[:, None] > 0, logits, 0)  # An ignored row may hold anything.
    chosen = to_device(labels, device_of(logits))
    losses, log_odds = _label_losses(logits, chosen)
    losses, whole = own * losses, own
    if by.smoothing:
        fractions = (np.ones(classes) if by.weight is None else by.weight) * by.smoothing / classes
        spread = placed(fractions) if counted is None else placed(fractions) * counted[:, None]
        losses = losses - (log_odds * spread).sum(axis=1)
        whole = own + float(fractions.sum()) * (1 if counted is None else counted)

    mass = mass if by.reduction == "mean" else 1
    loss = losses if by.reduction == "none" else losses.sum() / mass
    if not learns:
        return loss, None
    factors = xp.full(count, 1 / mass if mass else 0, logits.dtype)
    gradient = _label_gradient(log_odds, chosen, factors * whole, factors * own)
    return loss, gradient - factors[:, None] * spread if by.smoothing else gradient


def _label_losses(logits: Array, labels: Array) -> tuple[Array, Array]:
    """−log softmax at each row's label, which must be in range, and log softmax everywhere."""
    log_odds = softmax(logits, 1, log=True)
    return -log_odds[array_module(logits).arange(len(labels)), labels], log_odds


def _label_gradient(log_odds: Array, labels: Array, on_all: Array, on_label: Array) -> Array:
    """softmax times each row's `on_all`, less its `on_label` at its label."""
    xp = array_module(log_odds)
    gradient = xp.exp(log_odds) * on_all[:, None]
    gradient[xp.arange(len(labels)), labels] -= on_label
    return gradient


@fused
def _log_gradient(g: Array, y: Array, sums: Array) -> Array:
    return g - ufuncs(g).exp(y) * sums


@fused
def _gradient(y: Array, g: Array, dots: Array) -> Array:
    return y * (g - dots)

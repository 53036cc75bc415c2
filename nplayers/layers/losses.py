"""The losses, as functions and as the objects that `fit` takes. They match PyTorch's.

Each has a `reduction`: "mean", "sum" or "none". Targets are never broadcast.
"""

from typing import Any, ClassVar

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, array_module, to_device
from nplayers.autograd.tensor import as_tensor
from nplayers.kernels import softmax


def cross_entropy(
    logits: Any,
    labels: Any,
    reduction: str = "mean",
    *,
    weight: Any = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """−log softmax(logits)[label], for logits (N, classes) and whole-number labels (N,).

    `weight` has a factor for each class, and the mean then divides by the labels' total weight.
    `label_smoothing` is the fraction of each label that is spread evenly over all classes.
    Labels are checked on the host, so pass them from there.
    """
    logits = as_tensor(logits)
    labels, weight = _class_labels(logits, labels), _weights(weight, "weight")
    classes = logits.shape[1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"weight has shape {weight.shape}, and there are {classes} classes")
    _check_smoothing(label_smoothing)

    chosen = to_device(labels, logits.device)
    losses, log_odds = softmax.label_losses(logits.data, chosen)
    # A sample's target is `own` on its label, and `spread` on every class.
    own: Any = 1 - float(label_smoothing)
    if weight is not None:
        own = _like(logits, own * weight[labels])
    losses, whole = own * losses, own
    if label_smoothing:
        fractions = (np.ones(classes) if weight is None else weight) * label_smoothing / classes
        spread, whole = _like(logits, fractions), own + float(fractions.sum())
        losses = losses - (log_odds * spread).sum(axis=1)

    def backward(g: Array) -> list[Array]:
        gradient = softmax.label_gradient(log_odds, chosen, g * whole, g * own)
        return [gradient - g[:, None] * spread if label_smoothing else gradient]

    each = record(losses, [logits], backward)
    if weight is not None and reduction == "mean":
        return each.sum() / float(weight[labels].sum())
    return _reduce(each, reduction)


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Tensor:
    """(input − target)², for two of one shape."""
    input, target = _pair("mse_loss", input, target)
    return _reduce((input - target) ** 2, reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Tensor:
    """|input − target|, for two of one shape."""
    input, target = _pair("l1_loss", input, target)
    return _reduce(abs(input - target), reduction)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, reduction: str = "mean", *, weight: Any = None, pos_weight: Any = None
) -> Tensor:
    """−weight · (pos_weight · target · log σ(input) + (1 − target) · log(1 − σ(input)))."""
    input, target = _pair("binary_cross_entropy_with_logits", input, target)
    present = target * _softplus(-input)
    if pos_weight is not None:
        present = present * _factors(pos_weight, "pos_weight", input)
    losses = present + (1 - target) * _softplus(input)
    if weight is not None:
        losses = losses * _factors(weight, "weight", input)
    return _reduce(losses, reduction)


class Loss:
    """A loss with its options. Call it on outputs and targets. `task` is the one that it suits."""

    task: ClassVar[str]

    def __init__(self, *, reduction: str = "mean") -> None:
        _check_reduction(reduction)
        self.reduction = reduction

    def __call__(self, input: Any, target: Any) -> Tensor:
        raise NotImplementedError

    def mass(self, target: Array) -> float:
        """How much a batch counts for, when the means of several are averaged."""
        return len(target)

    def __repr__(self) -> str:
        options = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in vars(self).items()}
        shown = [f"{k}={v!r}" for k, v in options.items() if v not in (None, 0, "mean")]
        return f"{type(self).__name__}({', '.join(shown)})"


class CrossEntropyLoss(Loss):
    """`cross_entropy`, for one class a sample."""

    task = "classification"

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(reduction=reduction)
        _check_smoothing(label_smoothing)
        self.weight, self.label_smoothing = _weights(weight, "weight"), float(label_smoothing)

    def __call__(self, input: Any, target: Any) -> Tensor:
        return cross_entropy(
            input, target, self.reduction, weight=self.weight, label_smoothing=self.label_smoothing
        )

    def mass(self, target: Array) -> float:
        if self.weight is None:
            return len(target)
        return float(self.weight.take(target, mode="clip").sum())  # The call names a bad label.


class MSELoss(Loss):
    """`mse_loss`, for a regression."""

    task = "regression"

    def __call__(self, input: Any, target: Any) -> Tensor:
        return mse_loss(input, target, self.reduction)


class L1Loss(Loss):
    """`l1_loss`, for a regression whose outliers should count for less."""

    task = "regression"

    def __call__(self, input: Any, target: Any) -> Tensor:
        return l1_loss(input, target, self.reduction)


class BCEWithLogitsLoss(Loss):
    """`binary_cross_entropy_with_logits`, for any number of labels a sample."""

    task = "multilabel"

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None):
        super().__init__(reduction=reduction)
        self.weight = _weights(weight, "weight")
        self.pos_weight = _weights(pos_weight, "pos_weight")

    def __call__(self, input: Any, target: Any) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.reduction, weight=self.weight, pos_weight=self.pos_weight
        )


def _softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ), which neither overflows nor loses a small result."""
    data, xp = x.data, array_module(x.data)
    y = xp.maximum(data, 0) + xp.log1p(xp.exp(-xp.abs(data)))
    return record(y, [x], lambda g: [g * xp.exp(data - y)])


def _class_labels(logits: Tensor, given: Any) -> Array:
    labels = Tensor(given).numpy()
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(
            "cross_entropy expects logits (N, classes) and labels (N,), "
            f"not {logits.shape} and {labels.shape}"
        )
    if labels.size and labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be whole numbers, not {labels.dtype}")
    classes = logits.shape[1]
    if (wrong := (labels < 0) | (labels >= classes)).any():
        raise ValueError(f"label {labels[wrong][0]} is not among the classes 0 to {classes - 1}")
    return labels.astype(np.intp, copy=False)


def _pair(name: str, input: Any, target: Any) -> tuple[Tensor, Tensor]:
    input, target = as_tensor(input), as_tensor(target)
    if input.dtype.kind != "f":
        raise TypeError(f"{name} takes an input of floats, not {input.dtype}")
    if target.dtype.kind not in "biuf":
        raise TypeError(f"{name} takes a target of numbers, not {target.dtype}")
    if input.shape != target.shape:
        raise ValueError(f"{name} expects equal shapes, not {input.shape} and {target.shape}")
    return input, target.to(input.device, input.dtype)


def _weights(given: Any, name: str) -> Array | None:
    if given is None:
        return None
    if isinstance(given, Tensor) and given.requires_grad:
        raise TypeError(f"{name} gets no gradient: detach() it, or multiply the unreduced loss")
    weights = Tensor(given).numpy().astype(np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError(f"{name} must hold finite numbers, 0 or more, and not only zeros")
    return weights


def _factors(given: Any, name: str, input: Tensor) -> Tensor:
    factors = Tensor(_like(input, _weights(given, name)))
    sizes = zip(factors.shape[::-1], input.shape[::-1], strict=False)
    if factors.ndim > input.ndim or any(own not in (1, other) for own, other in sizes):
        raise ValueError(f"{name} of shape {factors.shape} does not fit an input of {input.shape}")
    return factors


def _like(tensor: Tensor, array: Array) -> Array:
    return to_device(array.astype(tensor.dtype), tensor.device)


def _check_smoothing(fraction: float) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {fraction}")


def _check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    _check_reduction(reduction)
    if reduction == "none":
        return losses
    # One op in place of a sum and a division, since a small network's step notices each.
    data, count = losses.data, losses.size if reduction == "mean" else 1
    zeros = array_module(data).zeros_like(data)
    return record(data.sum() / count, [losses], lambda g: [zeros + g / count])

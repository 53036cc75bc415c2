"""The losses, as functions and as the objects that `fit` takes. They match PyTorch's.

Each has a `reduction`: "mean", "sum" or "none". Targets are never broadcast.
"""

import math
import operator
from typing import Any, ClassVar

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import (
    Array,
    array_module,
    as_type,
    compute,
    fused,
    multiply,
    reshaped,
    to_device,
    total,
    ufuncs,
)
from nplayers.autograd.elementwise import FUNCTIONS, formulas
from nplayers.autograd.tape import recording
from nplayers.autograd.tensor import as_tensor
from nplayers.kernels import softmax

from .activations import log_softmax

IGNORED = -100
"""The label that counts for nothing, unless `ignore_index` names another."""


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """−log softmax(input)[label], for logits (N, classes, ...) and whole-number labels (N, ...).

    Further axes give each pixel or step a label of its own. A label of `ignore_index` counts for
    nothing. `weight` has a factor for each class, and the mean then divides by the labels' total
    weight. `label_smoothing` is the fraction of each label that is spread evenly over all classes.
    Labels are checked on the host, so pass them from there. A `target` of floats, in the shape of
    the logits, holds each class's probability.
    """
    logits, target, weight = as_tensor(input), as_tensor(target), _weights(weight, "weight")
    if logits.ndim < 2:
        raise ValueError(f"cross_entropy expects logits (N, classes, ...), not {logits.shape}")
    classes = logits.shape[1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"weight has shape {weight.shape}, and there are {classes} classes")
    _check_smoothing(label_smoothing)
    if target.shape == logits.shape and target.dtype.kind == "f":
        return _reduce(_soft_losses(logits, target, weight, label_smoothing), reduction)

    _check_reduction(reduction)
    labels = _class_labels(logits, target)
    if logits.ndim > 2:
        logits = logits.permute(0, *range(2, logits.ndim), 1).reshape(-1, classes)
    by = softmax.LossOptions(weight, ignore_index, float(label_smoothing), reduction)
    learns = logits.requires_grad and recording.get()
    value, slopes = softmax.cross_entropy(logits.data, labels, by, learns)
    loss = record(value, [logits], lambda g: [multiply(slopes, g[..., None])])
    return loss.reshape(target.shape) if reduction == "none" else loss


def _soft_losses(logits: Tensor, target: Tensor, weight: Array | None, smoothing: float) -> Tensor:
    """The loss against a probability for each class."""
    target = target.to(logits.device, logits.dtype) * (1 - smoothing) + smoothing / logits.shape[1]
    if weight is not None:
        target = target * _like(logits, weight.reshape(-1, *[1] * (logits.ndim - 2)))
    return -(log_softmax(logits, 1) * target).sum(1)


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Tensor:
    """(input − target)², for two of one shape."""
    input, target = _pair("mse_loss", input, target)
    return _reduce((input - target) ** 2, reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Tensor:
    """|input − target|, for two of one shape."""
    input, target = _pair("l1_loss", input, target)
    return _reduce(abs(input - target), reduction)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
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
        usual = {"reduction": "mean", "label_smoothing": 0, "ignore_index": IGNORED}
        shown = [f"{k}={v!r}" for k, v in options.items() if v != usual.get(k)]
        return f"{type(self).__name__}({', '.join(shown)})"


class CrossEntropyLoss(Loss):
    """`cross_entropy`, for one class per sample, pixel or step."""

    task = "classification"

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = IGNORED,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        _check_smoothing(label_smoothing)
        self.weight, self.label_smoothing = _weights(weight, "weight"), float(label_smoothing)
        self.ignore_index = operator.index(ignore_index)

    def __call__(self, input: Any, target: Any) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )

    def mass(self, target: Array) -> float:
        counted, places = target != self.ignore_index, math.prod(target.shape[1:])
        if self.weight is None:
            return int(np.count_nonzero(counted)) / places
        # The call names a bad label.
        return float(self.weight.take(target[counted], mode="clip").sum()) / places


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
    """`binary_cross_entropy_with_logits`, for any number of labels per sample."""

    task = "multilabel"

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None):
        super().__init__(reduction=reduction)
        self.weight = _weights(weight, "weight")
        self.pos_weight = _weights(pos_weight, "pos_weight")

    def __call__(self, input: Any, target: Any) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


def _softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ), which neither overflows nor loses a small result."""
    data = x.data
    y = compute(formulas(FUNCTIONS["softplus"], 0)[0], data)
    return record(y, [x], lambda g: [_softplus_gradient(g, data, y)])


@fused
def _softplus_gradient(g: Array, x: Array, y: Array) -> Array:
    return g * ufuncs(g).exp(x - y)


def _class_labels(logits: Tensor, target: Tensor) -> Array:
    """The labels in one row, as int64 on the host."""
    (count, _, *places), labels = logits.shape, reshaped(target.numpy(), -1)
    if target.shape != (count, *places):
        raise ValueError(
            f"cross_entropy expects labels of shape {(count, *places)} for logits of "
            f"{logits.shape}, whose axis 1 has the classes, not {target.shape}"
        )
    if labels.size and labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be whole numbers, not {labels.dtype}")
    return as_type(labels, np.int64)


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
    if isinstance(given, str):
        raise TypeError(f"{name} takes numbers: for a reduction, write reduction={given!r}")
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
    data, shape, count = losses.data, losses.shape, losses.size if reduction == "mean" else 1
    value = compute(operator.truediv, total(data, tuple(range(data.ndim))), count).reshape(())
    xp = array_module(data)
    return record(
        value, [losses], lambda g: [xp.broadcast_to(compute(operator.truediv, g, count), shape)]
    )

"""The losses."""

from typing import Any

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, array_module, to_device
from nplayers.autograd.tensor import as_tensor


def cross_entropy(logits: Any, labels: Any, reduction: str = "mean") -> Tensor:
    """−log softmax(logits)[label], for logits (N, classes) and whole-number labels (N,).

    `reduction` is "mean", "sum" or "none". Labels are checked on the host, so pass them from there.
    """
    logits = as_tensor(logits)
    labels = Tensor(labels).numpy()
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

    xp = array_module(logits.data)
    chosen = xp.arange(len(labels)), to_device(labels.astype(np.intp), logits.device)
    shifted = logits.data - logits.data.max(axis=1, keepdims=True)
    odds = xp.exp(shifted)
    totals = odds.sum(axis=1)

    def backward(g: Array) -> list[Array]:
        gradient = odds * (g / totals)[:, None]
        gradient[chosen] -= g
        return [gradient]

    return _reduce(record(xp.log(totals) - shifted[chosen], [logits], backward), reduction)


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Tensor:
    """(input − target)², for two of one shape. `reduction` is "mean", "sum" or "none"."""
    input, target = as_tensor(input), as_tensor(target)
    if input.dtype.kind != "f":
        raise TypeError(f"mse_loss takes an input of floats, not {input.dtype}")
    if input.shape != target.shape:
        raise ValueError(f"mse_loss expects equal shapes, not {input.shape} and {target.shape}")
    return _reduce((input - target.to(input.device, input.dtype)) ** 2, reduction)


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()

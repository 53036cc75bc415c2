"""Gradient clipping."""

import math
from collections.abc import Iterable

import numpy as np

from .backend import array_module
from .tensor import Tensor


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients down so that their norm, as one vector, is at most `max_norm`.

    Returns the norm that they had. As in PyTorch, the factor is max_norm / (norm + 1e-6).
    """
    power = float(norm_type)
    if not (max_norm >= 0 and power > 0):
        raise ValueError(f"max_norm must be 0 or more, norm_type above 0; got {max_norm}, {power}")
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    pairs = [(each, each.grad) for each in listed if each.grad is not None and each.size]
    if not pairs:
        return Tensor(np.float32(0))
    xp = array_module(pairs[0][1])
    # In float64, since the squares of an exploding gradient overflow float32.
    sizes = (xp.abs(grad, dtype=np.float64) for _, grad in pairs)
    if power == math.inf:
        norm = xp.stack([size.max() for size in sizes]).max()
    else:
        norm = xp.stack([(size**power).sum() for size in sizes]).sum() ** (1 / power)
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
    factor = xp.minimum(max_norm / (norm + 1e-6), 1.0)  # No `if`: a GPU is not waited for.
    for parameter, grad in pairs:
        parameter.grad = xp.asarray(grad * factor.astype(grad.dtype))
    return Tensor(norm.astype(pairs[0][1].dtype))

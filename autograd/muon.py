"""Muon: momentum, orthogonalised by Newton-Schulz iteration (Keller Jordan and others, 2024)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import updates
from .backend import Array, array_module
from .optim import Optimizer, Parameters

__all__ = ["Muon"]

# The factor of the learning rate for a matrix of so many rows and columns.
_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class Muon(Optimizer):
    """Step along the momentum, with all its singular values brought near to 1.

    A weight counts as a matrix with a row for each index of `row_axes`: so a bank of filters has a
    row for each filter. Each step first scales the weight by 1 − lr·weight_decay, or with
    `hold_norm`, to the norm √rows. That suits a layer before a BatchNorm, whose scale is free:
    `lr` is then the share of the weight that a step changes.

    Vectors, and groups with `orthogonalize=False`, follow `SGD` with the same momentum and decay.
    The other arguments are those of PyTorch's Muon, which takes only matrices.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        hold_norm: bool = False,
        row_axes: Sequence[int] = (0,),
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "hold_norm": hold_norm,
            "row_axes": row_axes,
            "orthogonalize": True,
        }
        super().__init__(params, defaults)
        for group in self.param_groups:
            _check_group(group)

    def buffers(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def update(
        self, weight: Array, grad: Array, state: dict[str, Any], group: Mapping[str, Any]
    ) -> Array:
        rate, momentum, velocity = float(group["lr"]), group["momentum"], state["momentum_buffer"]
        kept = 1 - rate * group["weight_decay"]
        if weight.ndim < 2 or not group["orthogonalize"]:
            mix = (rate, rate * momentum) if group["nesterov"] else (0.0, rate)
            return updates.sgd(weight * kept, grad, velocity, momentum, 1.0, *mix)

        share = grad * (1 - momentum)
        velocity *= momentum
        velocity += share
        direction = updates.add_scaled(share, velocity, momentum) if group["nesterov"] else velocity

        leading = [axis % weight.ndim for axis in group["row_axes"]]
        order = [*leading, *(axis for axis in range(weight.ndim) if axis not in leading)]
        moved, rows = direction.transpose(order), math.prod(weight.shape[i] for i in leading)
        step = _orthogonalized(moved.reshape(rows, -1), group)
        rate *= _ADJUSTMENTS[group["adjust_lr_fn"] or "original"](*step.shape)
        step = step.reshape(moved.shape).transpose(np.argsort(order).tolist())
        if group["hold_norm"]:
            kept = math.sqrt(rows) / _norm(weight, group["eps"])
        return updates.add_scaled(weight * kept, step, -rate)


def _orthogonalized(matrix: Array, group: Mapping[str, Any]) -> Array:
    """Scale to norm 1, and map each singular value s to a·s + b·s³ + c·s⁵, `ns_steps` times."""
    a, b, c = group["ns_coefficients"]
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix / _norm(matrix, group["eps"])
    diagonal = a * array_module(x).eye(min(x.shape), dtype=x.dtype)
    for _ in range(group["ns_steps"]):
        gram = x.T @ x if tall else x @ x.T  # The smaller of the two.
        polynomial = diagonal + b * gram + c * (gram @ gram)
        x = x @ polynomial if tall else polynomial @ x
    return x


def _norm(array: Array, least: float) -> Array:
    """The Frobenius norm, left on the device: reading it would make the host wait for a GPU."""
    xp, flat = array_module(array), array.reshape(-1)
    return xp.maximum(xp.sqrt(flat @ flat), least)


def _check_group(group: Mapping[str, Any]) -> None:
    if (name := group["adjust_lr_fn"]) not in (None, *_ADJUSTMENTS):
        raise ValueError(f"adjust_lr_fn must be {' or '.join(_ADJUSTMENTS)}; got {name!r}")
    if len(group["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients must be three numbers; got {group['ns_coefficients']}")
    if not (isinstance(steps := group["ns_steps"], int | np.integer) and steps > 0):
        raise ValueError(f"ns_steps must be a whole number, 1 or more; got {steps!r}")
    if group["momentum"] >= 1:
        raise ValueError(f"Muon's momentum must be below 1; got {group['momentum']}")
    axes = group["row_axes"]
    for rank in {parameter.ndim for parameter in group["params"] if parameter.ndim > 1}:
        if len({axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
            raise ValueError(f"row_axes {axes} are not distinct axes of a weight with {rank}")

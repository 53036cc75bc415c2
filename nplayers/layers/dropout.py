"""Dropout, of single numbers or of whole channels."""

import math
from typing import Any, NoReturn

from nplayers.autograd import Tensor
from nplayers.kernels.random import dropout_factors
from nplayers.tracing import traced_as
from nplayers.tracing.recording import refusal

from .activations import InPlaceLayer, stored
from .arguments import floats
from .step import current_step


def dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """What `Dropout` computes. Pass a module's own `self.training`."""
    inputs, p = floats(x, "dropout"), _probability(p)
    return stored(_drop(inputs, p, inputs.ndim), x, inplace) if training and p else inputs


def dropout2d(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """What `Dropout2d` computes. Pass a module's own `self.training`."""
    inputs, p = floats(x, "dropout2d"), _probability(p)
    if inputs.ndim not in (3, 4):
        raise ValueError(f"dropout2d takes (N, C, H, W) or (N, C, L), not {inputs.shape}")
    return stored(_drop(inputs, p, 2), x, inplace) if training and p else inputs


def _refuse_drop(x: Tensor, p: float, axes: int) -> NoReturn:
    raise refusal("drops out at random in evaluation mode too: pass training=self.training")


@traced_as(_refuse_drop)
def _drop(x: Tensor, p: float, axes: int) -> Tensor:
    """One draw for each place on the first `axes` axes."""
    if p == 1:
        return x * 0
    step = current_step()
    first = step.offset * math.prod(x.shape[1:axes]) % 2**32
    drawn = x.data[(..., *[slice(1)] * (x.ndim - axes))]
    return x * Tensor(dropout_factors(drawn, p, first, step.draw()))


class Dropout(InPlaceLayer):
    """In training, zero each number with probability `p` and scale the rest by 1 / (1 − p)."""

    linear = True

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = _probability(p), inplace

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, True, self.inplace) if self.training else x


class Dropout2d(Dropout):
    """`Dropout` of whole channels: each channel of each sample is zeroed or scaled as one."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout2d(x, self.p, True, self.inplace) if self.training else x


def _probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout's p must be from 0 to 1, not {p}")
    return float(p)

"""Dropout."""

import math
from typing import Any, NoReturn

from nplayers.autograd import Tensor
from nplayers.kernels.pointwise import dropout_factors
from nplayers.tracing import traced_as
from nplayers.tracing.recording import refusal

from .activations import InPlaceLayer, stored
from .arguments import floats
from .step import current_step


def dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """What `Dropout` computes. Pass a module's own `self.training`."""
    inputs, p = floats(x, "dropout"), _probability(p)
    return stored(_drop(inputs, p), x, inplace) if training and p else inputs


def _refuse_drop(x: Tensor, p: float) -> NoReturn:
    raise refusal("drops out at random in evaluation mode too: pass training=self.training")


@traced_as(_refuse_drop)
def _drop(x: Tensor, p: float) -> Tensor:
    if p == 1:
        return x * 0
    step = current_step()
    first = step.offset * math.prod(x.shape[1:]) % 2**32
    return x * Tensor(dropout_factors(x.data, p, first, step.draw()))


class Dropout(InPlaceLayer):
    """In training, zero each number with probability `p` and scale the rest by 1 / (1 − p)."""

    linear = True

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = _probability(p), inplace

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, True, self.inplace) if self.training else x


def _probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout's p must be from 0 to 1, not {p}")
    return float(p)

"""Dropout."""

import math
from typing import Any

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array, array_module
from nplayers.tracing.errors import refusal

from .applying import floats
from .module import Module
from .step import current_step


def dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """What `Dropout` computes. Pass a module's own `self.training`."""
    inputs, p = floats(x, "dropout"), _probability(p)
    if not training or p == 0:
        return inputs
    if inputs.symbolic:
        raise refusal("drops out at random in evaluation mode too: pass training=self.training")
    if p == 1:
        return inputs * 0
    step, xp = current_step(), array_module(inputs.data)
    first = step.offset * math.prod(inputs.shape[1:]) % 2**32
    places = xp.arange(inputs.size, dtype=np.uint32) + np.uint32(first)
    kept = _hash(places, step.draw()) >= np.uint32(p * 2**32)
    return inputs * Tensor(kept.reshape(inputs.shape).astype(inputs.dtype) / (1 - p))


class Dropout(Module):
    """In training, zero each number with probability `p` and scale the rest by 1 / (1 − p)."""

    linear = True

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = _probability(p)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x


def _probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout's p must be from 0 to 1, not {p}")
    return float(p)


def _hash(words: Array, keys: list[int]) -> Array:
    """Random bits for each counter, so a number's fate depends on no device and no other number.

    Each round is the finaliser of MurmurHash3.
    """
    for key in keys:
        words ^= np.uint32(key)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            words ^= words >> np.uint32(shift)
            words *= np.uint32(factor)
        words ^= words >> np.uint32(16)
    return words

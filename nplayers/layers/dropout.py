"""Dropout."""

import math

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array, Shape, array_module
from nplayers.runtime import Primitive

from .module import Module
from .step import current_step


class Dropout(Module):
    """In training, zero each number with probability `p` and scale the rest by 1 / (1 − p)."""

    linear = True

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout's p must be from 0 to 1, not {p}")
        self.p = float(p)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if self.p == 1:
            return x * 0
        step, xp = current_step(), array_module(x.data)
        first = step.offset * math.prod(x.shape[1:]) % 2**32
        places = xp.arange(x.size, dtype=np.uint32) + np.uint32(first)
        kept = _hash(places, step.draw()) >= np.uint32(self.p * 2**32)
        return x * Tensor(kept.reshape(x.shape).astype(x.dtype) / (1 - self.p))

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return []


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

"""Dropout's mask, from a counter: a number's fate depends on no device and no other number."""

import numpy as np

from nplayers.autograd.backend import Array, array_module, replaceable


@replaceable
def factors(x: Array, p: float, first: int, keys: list[int]) -> Array:
    """For each number of `x`, counted from `first`: 0 with probability `p`, else 1 / (1 − p).

    Each of the two `keys` makes a round, which is the finalizer of MurmurHash3.
    """
    words = array_module(x).arange(x.size, dtype=np.uint32) + np.uint32(first)
    for key in keys:
        words ^= np.uint32(key)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            words ^= words >> np.uint32(shift)
            words *= np.uint32(factor)
        words ^= words >> np.uint32(16)
    return (words >= np.uint32(p * 2**32)).reshape(x.shape).astype(x.dtype) / (1 - p)

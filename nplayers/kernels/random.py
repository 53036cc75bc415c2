"""Random numbers that are hashes of a counter, so they depend on no device and on no other number.

`keys` are the two uint32 words of `TrainingStep.draw`, on the host.
"""

import math

import numpy as np

from nplayers.autograd.backend import Array, array_module, replaceable

# The mean and the standard deviation of the sum of four random bytes.
_MEAN, _DEVIATION = 510, math.sqrt(4 * (256**2 - 1) / 12)


def hashed(counters: Array, keys: Array) -> Array:
    """A random word for each uint32 counter. Each key makes a round of MurmurHash3's finalizer."""
    words = counters
    for key in keys:
        words = words ^ np.uint32(key)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            words ^= words >> np.uint32(shift)
            words *= np.uint32(factor)
        words ^= words >> np.uint32(16)
    return words


def noise_of(words: Array) -> Array:
    """Nearly normal float32 of mean 0 and variance 1, from the sum of each word's four bytes."""
    pairs = (words & np.uint32(0x00FF00FF)) + (words >> np.uint32(8) & np.uint32(0x00FF00FF))
    sums = (pairs & np.uint32(0xFFFF)) + (pairs >> np.uint32(16))
    return (sums.astype(np.float32) - _MEAN) * (1 / _DEVIATION)


@replaceable
def dropout_factors(x: Array, p: float, first: int, keys: Array) -> Array:
    """For each number of `x`, counted from `first`: 0 with probability `p`, else 1 / (1 − p)."""
    words = hashed(array_module(x).arange(x.size, dtype=np.uint32) + np.uint32(first), keys)
    return (words >= np.uint32(p * 2**32)).reshape(x.shape).astype(x.dtype) / (1 - p)


@replaceable
def noise(x: Array, first: int, keys: Array) -> Array:
    """`noise_of` for each number of `x`, counted from `first`."""
    words = hashed(array_module(x).arange(x.size, dtype=np.uint32) + np.uint32(first), keys)
    return noise_of(words).reshape(x.shape).astype(x.dtype, copy=False)


@replaceable
def deal(x: Array, hands: int, first: int, keys: Array) -> tuple[Array, Array]:
    """Deal the samples of `x`, counted from `first`, to some hands in turn, from a random one on.

    Gives each sample's place in the flattened (hands, rows), and each place's sample. The places
    that stay empty have sample 0.
    """
    xp, rows = array_module(x), math.ceil(len(x) / hands)
    samples, sources = xp.arange(len(x)), xp.zeros(hands * rows, np.int64)
    places = (samples + (int(keys[0]) + first) % hands) % hands * rows + samples // hands
    sources[places] = samples
    return places, sources

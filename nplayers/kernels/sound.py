"""Random changes to a batch of sounds, for training."""

from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, array_module, replaceable

from .random import hashed, noise_of

# Each change is skipped for one sound in this many. Were it always made, classes that differ only
# in pitch or level would look alike, and a model might rely on what resampling leaves behind.
_ONE_SKIPPED_IN = 4
# The noise's level is drawn evenly from this many decibels below its largest.
_NOISE_SPAN = 40


class Changes(NamedTuple):
    """The limits of `SoundAugmentation`, which describes them."""

    shift: float
    speed: float
    volume: float
    tone: float
    noise: float


@replaceable
def augment(x: Array, limits: Changes, first: int, keys: Array) -> Array:
    """Each of the sounds (N, channels, steps), which count from `first`, changed in its own way."""
    xp, (count, channels, steps) = array_module(x), x.shape
    # A sound has a counter for each of its changes, and then one for the noise at each step.
    each = len(limits) + channels * steps
    counters = xp.arange(count * each, dtype=np.uint32) + np.uint32(first * each % 2**32)
    words = hashed(counters, keys).reshape(count, each)
    draws = words[:, : len(limits), None, None].swapaxes(0, 1)
    # A word's lowest bits say whether its change is made, and the others how much of it.
    made, even = draws % np.uint32(_ONE_SKIPPED_IN) > 0, draws / 2.0**32
    _, speed, decibels, tone, _ = made * (2 * even - 1)
    rate, volume = xp.exp(limits.speed * speed), 10 ** (limits.volume / 20 * decibels)
    tone, noise = limits.tone * tone, limits.noise * made[4] * 10 ** (-_NOISE_SPAN / 20 * even[4])

    times = xp.arange(steps)
    length = ((x != 0) * times).max(axis=(1, 2), keepdims=True) + 1
    loudness = xp.sqrt((x * x).sum(axis=(1, 2), keepdims=True) / (channels * length))
    room, margin = steps - length / rate, limits.shift * length
    start = xp.minimum(room, 0) - margin + (xp.abs(room) + 2 * margin) * even[0]
    places = (times - xp.floor(start) * made[0] * (limits.shift > 0)) * rate

    padded = xp.pad(x, ((0, 0), (0, 0), (2, 3)))
    toned = padded[..., 1:] + tone.astype(x.dtype) * padded[..., :-1]
    y = _between(toned, (places + 1).clip(0, steps + 2))
    y += (noise * loudness).astype(x.dtype) * noise_of(words[:, len(limits) :]).reshape(x.shape)
    return y * (volume / xp.sqrt(1 + tone * tone)).astype(x.dtype)


def _between(x: Array, places: Array) -> Array:
    """Straight lines between the steps of x, at `places`, which stop short of its last step."""
    xp, below = array_module(x), places.astype(np.int64)
    low, high = (xp.take_along_axis(x, below + side, axis=2) for side in (0, 1))
    return low + (places - below).astype(x.dtype) * (high - low)

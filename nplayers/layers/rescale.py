"""Division by one number, the batch's root mean square."""

import math

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, array_module, fused, ufuncs
from nplayers.kernels import samples
from nplayers.runtime import ScaleShift
from nplayers.tracing import Symbol

from . import samplewise
from .module import Module
from .state import Buffer
from .step import current_step


class Rescale(Module):
    """x / r, where r is the root mean square of the whole batch, or its running average.

    It undoes the shrinking of a ReSPro block's output, about 8 times a layer. In training r is the
    batch's own, and gradients flow through it. In evaluation it is `running_rms`, which is 1 until
    the first batch overwrites it, and then follows with `momentum`. There is no epsilon, since r
    may be as small as 1e-23; an all-zero batch gives zeros and leaves `running_rms` alone.
    """

    def __init__(self, momentum: float = 0.1) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"Rescale's momentum must be from 0 to 1, not {momentum}")
        self.momentum = float(momentum)
        self.running_rms = Buffer(np.ones(()), keeps_dtype=True)
        self.num_batches_tracked = Buffer(np.zeros((), np.int64))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Symbol):
            return x.then(ScaleShift(np.array([1 / self.running_rms.item()])))
        x = x.to(self.device)
        return self.scale(x, Tensor(array_module(x.data).ones(len(x))))

    def scale(self, z: Tensor, factors: Tensor) -> Tensor:
        """The layer applied to z times a factor for each sample, which float32 need not hold."""
        if not self.training or self.statistics_frozen:
            inverse = samples.reciprocal(self.running_rms.to(z.device).data)
            return samplewise.scale(z, factors * Tensor(inverse))
        factors, rms = _over_batch_rms(factors, samplewise.norms(z), math.prod(z.shape[1:]))
        running, seen = self.running_rms, self.num_batches_tracked
        tracked = _track(rms, running.data, seen.data, self.momentum)
        running.data, seen.data = map(array_module(rms).asarray, tracked)
        return samplewise.scale(z, factors)


def _over_batch_rms(factors: Tensor, norms: Tensor, width: int) -> tuple[Tensor, Array]:
    """factors / r, and r: the root mean square of the global batch, once times its factors.

    `norms` are those of the samples without their factors, and each has `width` numbers.
    """
    step, own = current_step(), norms.data
    size = float(max(step.samples(len(own)) * width, 1))
    lengths = own * factors.data
    pivot = step.sum(lengths.sum(keepdims=True))  # Dividing by it keeps the squares in range.
    squares = step.sum(_squared_shares(lengths, pivot).sum(keepdims=True))
    rms = _root_mean(pivot, squares, size)
    scaled = samples.quotient(factors.data, rms)

    def backward(g: Array) -> tuple[Array, Array]:
        along = step.sum((g * scaled).sum(keepdims=True))
        return _gradients(g, along, own, scaled, rms, size)

    return record(scaled, [factors, norms], backward), rms.reshape(())


@fused
def _squared_shares(lengths: Array, pivot: Array) -> Array:
    shares = samples.quotient(lengths, pivot)
    return shares * shares


@fused
def _root_mean(pivot: Array, squares: Array, size: float) -> Array:
    return pivot * ufuncs(pivot).sqrt(squares / size)


@fused
def _gradients(
    g: Array, along: Array, norms: Array, scaled: Array, rms: Array, size: float
) -> tuple[Array, Array]:
    """Those for the factors and the norms. `along` is the whole batch's sum of g·scaled."""
    through_rms = along / size * (norms * scaled)
    return samples.quotient(g - through_rms * norms, rms), -through_rms * scaled


@fused
def _track(rms: Array, running: Array, seen: Array, momentum: float) -> tuple[Array, Array]:
    """The running average and its count. `where` stands for `if`, so a GPU is not waited for."""
    where, counts = ufuncs(rms).where, rms > 0.0
    average = where(seen.astype(rms.dtype) > 0.0, running + (rms - running) * momentum, rms)
    return where(counts, average, running), seen + counts

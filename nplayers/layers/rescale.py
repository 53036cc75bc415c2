"""Division by one number, the batch's root mean square."""

import math

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape, array_module
from nplayers.kernels import samples
from nplayers.runtime import Primitive, ScaleShift

from . import samplewise
from .module import Buffer, Module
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
        x = x.to(self.device)
        return self.scale(x, Tensor(array_module(x.data).ones(len(x))))

    def scale(self, z: Tensor, factors: Tensor) -> Tensor:
        """The layer applied to z times a factor for each sample, which float32 need not hold."""
        if self.training:
            rms = _batch_rms(samplewise.norms(z) * factors, math.prod(z.shape[1:]))
            self._track(rms.data)
        else:
            rms = self.running_rms.to(z.device)
        return samplewise.scale(z, factors * samplewise.reciprocal(rms))

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [ScaleShift(np.array([1 / self.running_rms.item()]))]

    def _track(self, rms: Array) -> None:
        xp, running, seen = array_module(rms), self.running_rms, self.num_batches_tracked
        average = running.data + self.momentum * (rms - running.data)
        # `where` in place of `if`, so that a GPU is not waited for.
        running.data = xp.where(rms > 0, xp.where(seen.data > 0, average, rms), running.data)
        seen.data = xp.asarray(seen.data + (rms > 0))


def _batch_rms(norms: Tensor, width: int) -> Tensor:
    """The root mean square of the global batch, from the norms of samples of `width` numbers."""
    step, lengths = current_step(), norms.data
    size = max(step.samples(len(lengths)) * width, 1)
    pivot = step.sum(lengths.sum(keepdims=True))  # Dividing by it keeps the squares in range.
    squares = step.sum(((lengths * samples.reciprocal(pivot)) ** 2).sum(keepdims=True))
    rms = (pivot * (squares / size) ** 0.5).reshape(())

    def backward(g: Array) -> list[Array]:
        return [step.sum(g.reshape(1)) / size * (lengths * samples.reciprocal(rms))]

    return record(rms, [norms], backward)

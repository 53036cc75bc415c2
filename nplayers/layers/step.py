"""The training step in progress: where this process's samples lie in the global batch.

Batch statistics and dropout go through it, so results do not depend on how a batch is shared out.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nplayers.autograd import tape
from nplayers.autograd.backend import Array, array_module
from nplayers.autograd.parameter import generator
from nplayers.kernels import engine
from nplayers.kernels.batches import random_words
from nplayers.kernels.threads import serial_blas

tape.BEFORE_BACKWARD.append(engine.load_for_backward)


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """See `training_step`. The default is a batch on its own, outside any training loop."""

    key: tuple[int, Any] | None = None
    offset: int = 0
    total: int | None = None
    all_reduce: Callable[[Array], Array] | None = None
    draws: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def samples(self, own: int) -> int:
        """The size of the global batch, of which this process has `own` samples."""
        return own if self.total is None else self.total

    def sum(self, array: Array) -> Array:
        """The sum of `array` over all processes."""
        return array if self.all_reduce is None else self.all_reduce(array)

    def sum_each(self, arrays: list[Array]) -> list[Array]:
        """The sums of several arrays of one shape, in one exchange."""
        if self.all_reduce is None:
            return arrays
        return list(self.all_reduce(array_module(arrays[0]).stack(arrays).astype(np.float64)))

    def draw(self) -> Array:
        """Two new random uint32 words on the host, the same in every process."""
        if self.key is None:
            return generator().integers(0, 2**32, 2).astype(np.uint32)
        seed, index = self.key
        return random_words(index, seed, next(self.draws))


_ON_ITS_OWN = TrainingStep()
_step = ContextVar("step", default=_ON_ITS_OWN)


def current_step() -> TrainingStep:
    """The step that `training_step` has begun, or the default."""
    return _step.get()


@contextmanager
def training_step(
    seed: int,
    index: int | Array,
    offset: int = 0,
    total: int | None = None,
    all_reduce: Callable[[Array], Array] | None = None,
) -> Iterator[None]:
    """Surround the forward and backward pass of step `index` of a run.

    This process holds the samples from `offset` on of a global batch of `total`, and `all_reduce`
    sums a float64 array over all processes. Dropout draws from the seed, the index and each
    sample's place; BatchNorm and Rescale use the whole batch's statistics.
    """
    token = _step.set(TrainingStep((seed, index), offset, total, all_reduce))
    try:
        with serial_blas:  # Once for the step is quicker than once for each kernel.
            yield
    finally:
        _step.reset(token)

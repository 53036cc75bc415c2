"""One training step: the code that runs on the tape, and that a replay is recorded from."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array, Shape, as_type, device_of, to_device
from nplayers.datasets import Batch, Dataset
from nplayers.datasets.batching import must_reflect
from nplayers.datasets.statistics import listed
from nplayers.kernels import batches as kernels
from nplayers.layers import Module, training_step

from .batches import Sampling
from .objective import Objective
from .optimizers import Update
from .parallel import Group

CUT_OFF = "numpy(), data, detach(), no_grad() or Tensor(...) cuts off all that comes before it"


class Feed(NamedTuple):
    """All that one step gets. A recording serves every feed whose arrays are laid out alike, and
    whose `form` is the same.

    Attributes:
        inputs: The samples, or the picks of a deferred batch.
        number: The step's, counted from 0.
        share: The factor of this rank's loss in the whole batch's, if there are several ranks.
        form: The batch's `offset` and `total`, the sides that its samples shrink to, if they do,
            and whether it counts for anything.
    """

    inputs: Array
    labels: Array
    number: int | Array
    share: Array | None
    form: tuple[int, int, Shape | None, bool]


@dataclass
class Step:
    """From a batch of `train` to new weights. With `deferred`, it gathers the samples itself.

    `in_c` is whether the C engine runs it. `resident` holds the samples, if they are on a GPU.
    """

    model: Module
    train: Dataset
    objective: Objective
    update: Update
    group: Group
    sampling: Sampling
    in_c: bool
    deferred: bool
    resident: Array | None = None

    @functools.cached_property
    def on_gpu(self) -> bool:
        """Whether the model is."""
        return self.model.device == "cuda"

    def storage(self) -> tuple[Array, Array | None]:
        """What a deferred batch is gathered from, as `Dataset.storage` gives it."""
        return self.train.storage() if self.resident is None else (self.resident, None)

    def sample_shape(self, batch: Batch) -> Shape:
        """That of a batch's samples, which `augment` may have changed."""
        return self.train.sample_shape if self.deferred else batch.inputs.shape[1:]

    def feed(self, batch: Batch, index: int, sides: Shape | None) -> Feed:
        """What the step numbered `index` needs of this rank's share of a batch."""
        mass, share = self.objective.mass(batch.labels), None
        if self.group.size > 1:
            whole = float(batch.total)
            if self.objective.weighs_classes:
                whole = float(self.group.sum(np.array(mass)))
            share = np.array(1 if self.objective.is_sum else mass / (whole or 1), self.model.dtype)
        inputs, labels, offset, total = batch
        # The order of memory decides among kernels, and a replay has one order.
        if self.in_c or self.on_gpu:
            inputs, labels = np.ascontiguousarray(inputs), np.ascontiguousarray(labels)
        return Feed(inputs, labels, index, share, (offset, total, sides, bool(mass)))

    def __call__(self, feed: Feed, group: Group | None = None) -> Array:
        """Take the step on the tape; return the whole batch's loss, as a float unless on a GPU."""
        stored = self.storage() if self.deferred else None
        outputs, loss = self.differentiate(feed, stored, group or self.group)
        if feed.number == 0:
            self.objective.check(outputs, feed.labels)
        del outputs
        self.update.step()
        return loss.item() if device_of(loss) == "cpu" else loss

    def differentiate(
        self, feed: Feed, stored: tuple[Array, Array | None] | None, group: Group
    ) -> tuple[Tensor, Array]:
        """Give the parameters their gradients; return the outputs and the whole batch's loss."""
        offset, total, sides, counts = feed.form
        seed = self.sampling.seed
        reflect = self.sampling.options["reflect"] or must_reflect(self.train)
        self.update.optimizer.zero_grad()
        with training_step(seed, feed.number, offset, total, group.sum if group.size > 1 else None):
            x = feed.inputs if stored is None else kernels.take(*stored, feed.inputs, reflect)
            outputs = self.model(self._floats(x if sides is None else kernels.shrunk(x, sides)))
            loss = self.objective(outputs, feed.labels, counts)
            if not loss.requires_grad:
                raise ValueError(self._why_nothing_learns())
            if feed.share is not None:
                loss = loss * Tensor(to_device(feed.share, loss.device))
            loss.backward()
        if group.size == 1:
            return outputs, loss.data
        trained = [each for each in self.model.parameters() if each.grad is not None]
        *grads, value = group.sum_each([*(each.grad for each in trained), loss.data])
        for parameter, grad in zip(trained, grads, strict=True):
            parameter.grad = grad
        return outputs, value.copy()  # A view would keep the whole buffer alive until it is read.

    def _floats(self, x: Array) -> Array:
        """uint8 travels to a GPU as it is, being 4 times smaller."""
        x, dtype = to_device(x, self.model.device), self.model.dtype
        return kernels.from_pixels(x, dtype) if x.dtype == np.uint8 else as_type(x, dtype)

    def _why_nothing_learns(self) -> str:
        names = [name for name, each in self.model.named_parameters() if each.requires_grad]
        if not names:
            return "the model has no parameter to train: it has none, or all are frozen"
        return f"no gradient reaches any parameter ({listed(names)}): {CUT_OFF}"

"""What decides the content of each training batch, apart from the data."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.datasets import Batch, Dataset, batches, count_batches

from .parallel import Group
from .plans import arguments_of, function_name
from .resident import Resident

Augmentation: TypeAlias = Callable[[Array, np.random.Generator], Array]


@dataclass(frozen=True)
class Sampling:
    """The order and the augmentation of batches. `options` go to `datasets.batches`."""

    batch_size: int
    seed: int
    options: dict[str, Any]
    augment: Augmentation | None = None
    full_batches: bool = False

    def steps_per_epoch(self, train: Dataset) -> int:
        """The number of batches in one pass over `train`."""
        return count_batches(len(train), self.batch_size, self._min_size)

    def resident(self, train: Dataset, device: str) -> Resident | None:
        """`train` on the GPU, if it fits there. A user's `augment` takes batches on the host."""
        wanted = device == "cuda" and self.augment is None
        largest = self.batch_size + self._min_size - 1
        return Resident(train) if wanted and Resident.fits(train, largest) else None

    def epoch(
        self, train: Dataset, number: int, group: Group, resident: Resident | None = None
    ) -> Generator[Batch, None, None]:
        """This rank's share of each batch of an epoch, which counts from 0."""
        fixed = {"seed": self.seed, "epoch": number, "min_size": self._min_size, "shuffle": True}
        options: dict[str, Any] = self.options | fixed
        if self.augment is None:
            source = partial(batches, train) if resident is None else resident.batches
            yield from source(self.batch_size, rank=group.rank, ranks=group.size, **options)
            return
        # Every rank augments the whole batch, so that its draws do not depend on their number.
        for step, whole in enumerate(batches(train, self.batch_size, **options)):
            random = np.random.default_rng([self.seed, number, step + 1])
            inputs = np.asarray(self.augment(whole.inputs, random))
            if inputs.shape[:1] != (whole.total,):
                raise ValueError(f"augment got {whole.total} samples, and gave {inputs.shape}")
            if (inputs.dtype == np.uint8) != (train.dtype == np.uint8):
                raise TypeError(
                    f"augment turned {train.dtype} into {inputs.dtype}, and only uint8 is divided "
                    "by 255: return the type that it gets"
                )
            start, stop = (whole.total * n // group.size for n in (group.rank, group.rank + 1))
            yield Batch(inputs[start:stop], whole.labels[start:stop], start, whole.total)

    def plan(self) -> dict[str, Any]:
        """What a resumed run must share with the saved one."""
        augment = None if self.augment is None else function_name(self.augment)
        sizes = {"batch_size": self.batch_size, "full_batches": self.full_batches or None}
        arguments = arguments_of(self.augment, "augmentation")
        return sizes | {"seed": self.seed, "augment": augment} | arguments | self.options

    @property
    def _min_size(self) -> int:
        """A last batch of one sample, which BatchNorm would refuse, joins the one before."""
        return self.batch_size if self.full_batches else min(2, self.batch_size)

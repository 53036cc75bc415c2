"""A training set that stays on the GPU, where its batches are gathered, shifted and mirrored."""

import math
from collections.abc import Generator
from typing import Any

from nplayers.autograd.backend import array_module, free_bytes, to_device
from nplayers.datasets import Batch, Dataset, batches
from nplayers.kernels.cuda import batches as kernels
from nplayers.kernels.cuda.launching import can_launch

# A set may take this share of the GPU's free memory. The rest is for the model's activations.
_SHARE = 0.25
# The set goes up in parts, so that a memory-mapped one is never whole in the host's memory.
_UPLOAD_BYTES = 64 << 20


class Resident:
    """The samples of `data` on the current GPU. The labels stay on the host, which checks them."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._samples = _library(data).empty((len(data), *data.sample_shape), data.dtype)
        self.upload()

    def upload(self) -> None:
        """Copy the samples from the host, as they are now."""
        data = self._data
        step = max(_UPLOAD_BYTES // _sample_bytes(data), 1)
        for first in range(0, len(data), step):
            part = slice(first, first + step)
            self._samples[part] = to_device(data.take(part), "cuda")

    @staticmethod
    def fits(data: Dataset, largest_batch: int) -> bool:
        """Whether there is room for `data`, and a kernel for its batches."""
        has_kernel = can_launch(_library(data)) and kernels.suits(
            (largest_batch, *data.sample_shape)
        )
        return has_kernel and len(data) * _sample_bytes(data) <= _SHARE * free_bytes()

    def batches(self, batch_size: int, **options: Any) -> Generator[Batch, None, None]:
        """The batches that `datasets.batches` makes, with their inputs on the GPU."""
        reflect = bool(options.get("reflect"))
        for batch in batches(self._data, batch_size, deferred=True, **options):
            picks = batch.inputs["row"], batch.inputs["shifts"], batch.inputs["mirrored"]
            yield batch._replace(inputs=kernels.take(self._samples, *picks, reflect))


def _library(data: Dataset) -> Any:
    return array_module(to_device(data.take(slice(0)), "cuda"))


def _sample_bytes(data: Dataset) -> int:
    return math.prod(data.sample_shape) * data.dtype.itemsize

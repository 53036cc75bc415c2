"""Training batches: their order, augmentation and resizing, the GPU's copy, and cached features."""

import json
import math
import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nplayers.autograd import no_grad
from nplayers.autograd.backend import (
    Array,
    Shape,
    array_module,
    free_bytes,
    to_device,
)
from nplayers.datasets import Batch, Dataset, batches, count_batches
from nplayers.kernels.cuda import batches as kernels
from nplayers.layers import Dropout, Module
from nplayers.layers.module import evaluation_mode
from nplayers.models import Backbone
from nplayers.progress import tracked
from nplayers.tracing.recording import is_library

from .evaluation import model_inputs
from .fingerprints import fingerprint
from .parallel import Group

# A set may take this fraction of the GPU's free memory. The rest is for the model's activations.
_MEMORY_FRACTION = 0.25
# The set goes up in parts, so that a memory-mapped one is never whole in the host's memory.
_UPLOAD_BYTES = 64 << 20

WARPS = ("rotate", "zoom", "elastic")
"""The options of `datasets.batches` that resample images."""

Augmentation: TypeAlias = Callable[[Array, np.random.Generator], Array]


# Images that pass through the body at once. A fixed number makes a resumed run's features the same.
_CHUNK = 8
# The features of this many samples take 2 GB at most. A larger set runs the body in each step.
_MAX_SAMPLES = 250_000


def batch_size_for(train: Dataset) -> int:
    """Large batches for speed, but enough steps in an epoch that a few epochs teach a small set."""
    return min(max(len(train) // 10, 16), 128)


def _uploaded(data: Dataset) -> Array:
    """The samples on the current GPU. The labels stay on the host, which checks them."""
    xp = array_module(to_device(data.take(slice(0)), "cuda"))
    samples = xp.empty((len(data), *data.sample_shape), data.dtype)
    step = max(_UPLOAD_BYTES // _sample_bytes(data), 1)
    for first in range(0, len(data), step):
        part = slice(first, first + step)
        samples[part] = to_device(data.take(part), "cuda")
    return samples


def _sample_bytes(data: Dataset) -> int:
    return math.prod(data.sample_shape) * data.dtype.itemsize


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

    def resident(self, train: Dataset, device: str) -> Array | None:
        """`train`'s samples on the GPU, if they fit. Some augmentations need the host."""
        if device != "cuda" or self._needs_host:
            return None
        has_kernel = kernels.suits((self.batch_size + self._min_size - 1, *train.sample_shape))
        fits = len(train) * _sample_bytes(train) <= _MEMORY_FRACTION * free_bytes()
        return _uploaded(train) if has_kernel and fits else None

    @property
    def augments(self) -> bool:
        """Whether a sample may differ from one epoch to the next."""
        return bool(self._needs_host or self.options["crop"] or self.options["flip"])

    def can_defer(self, train: Dataset) -> bool:
        """Whether a step may gather its own batch from the stored samples."""
        return not self._needs_host and type(train).take is Dataset.take

    def epoch(
        self, train: Dataset, number: int, group: Group, deferred: bool = False
    ) -> Generator[Batch, None, None]:
        """This rank's share of each batch of an epoch, which counts from 0."""
        fixed = {"seed": self.seed, "epoch": number, "min_size": self._min_size, "shuffle": True}
        options: dict[str, Any] = self.options | fixed
        if self.augment is None:
            options |= {"rank": group.rank, "ranks": group.size, "deferred": deferred}
            yield from batches(train, self.batch_size, **options)
            return
        # Every rank augments the whole batch, so that its draws do not depend on their number.
        for step, whole in enumerate(batches(train, self.batch_size, **options)):
            random = np.random.default_rng([self.seed, number, step + 1])
            inputs, labels = _augmented(self.augment, whole, random, train)
            start, stop = (whole.total * n // group.size for n in (group.rank, group.rank + 1))
            yield Batch(inputs[start:stop], labels[start:stop], start, whole.total)

    @property
    def _needs_host(self) -> bool:
        """Whether batches are augmented in a way that a step's own gathering has no kernel for."""
        return self.augment is not None or any(map(self.options.get, WARPS))

    @property
    def _min_size(self) -> int:
        """A last batch of one sample, which BatchNorm would refuse, joins the one before."""
        return self.batch_size if self.full_batches else min(2, self.batch_size)


def _augmented(
    augment: Augmentation, batch: Batch, random: np.random.Generator, train: Dataset
) -> tuple[Array, Array]:
    """The inputs and the labels. Masks must move with their images, so `augment` gets both."""
    if train.task != "segmentation":
        inputs, labels = np.asarray(augment(batch.inputs, random)), batch.labels
    else:
        pair = augment((batch.inputs, batch.labels), random)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError("for segmentation, augment gets (images, masks), and returns both")
        inputs, labels = map(np.asarray, pair)
    if inputs.shape[:1] != (batch.total,) or labels.shape[:1] != (batch.total,):
        shape = inputs.shape if labels.shape[:1] == (batch.total,) else labels.shape
        raise ValueError(f"augment got {batch.total} samples, and gave {shape}")
    if (inputs.dtype == np.uint8) != (train.dtype == np.uint8):
        raise TypeError(
            f"augment turned {train.dtype} into {inputs.dtype}, and only uint8 is divided "
            "by 255: return the type that it gets"
        )
    return inputs, labels


@dataclass(frozen=True)
class ProgressiveResizing:
    """A run of `epochs` in equal parts, each with its factor for the sides of the images."""

    scales: Sequence[float]
    epochs: int

    def check(self, model: Module, shape: Shape) -> None:
        """Refuse scales that the model cannot train with, on samples of `shape`."""
        scales = list(self.scales)
        if scales[-1:] != [1] or not all(0 < scale <= 1 for scale in scales):
            raise ValueError(f"scales must be above 0, at most 1, and end with 1; got {scales}")
        if len(shape) < 2:
            raise ValueError(f"scales needs an axis after the channels, and samples are {shape}")
        for scale in set(scales) - {1}:
            small = (shape[0], *(_side(side, scale) for side in shape[1:]))
            try:
                model.output_shape(small)
            except ValueError as error:
                raise ValueError(
                    f"scales needs a model that also takes samples of shape {small}, such as one "
                    f"that ends in a global pool: {error}"
                ) from error

    def sides(self, shape: Shape, epoch: int) -> Shape | None:
        """Those that samples of `shape` shrink to in an epoch, which counts from 0, if they do."""
        scale = self.scales[math.ceil((epoch + 1) * len(self.scales) / self.epochs) - 1]
        return None if scale == 1 else tuple(_side(side, scale) for side in shape[1:])


def _side(side: int, scale: float) -> int:
    return max(1, round(side * scale))


class TrainedPart(NamedTuple):
    """The part of a model that a step must run, and the data as it reaches that part."""

    model: Module
    train: Dataset
    validation: Dataset | None


class FeatureCache:
    """Keeps what a `Backbone`'s body makes of samples that are not augmented."""

    def __init__(self, whole: TrainedPart, group: Group) -> None:
        self._whole, self._group = whole, group
        self._key: object = None
        self._features: list[Array] = []

    def trained(self) -> TrainedPart:
        """The head and the features while the body is frozen, and otherwise the whole model.

        Ask before each epoch, since a callback may have changed the body or the samples.
        """
        model, train, validation = self._whole
        sets = [train] if validation is None else [train, validation]
        fits = sum(map(len, sets)) <= _MAX_SAMPLES
        if not (isinstance(model, Backbone) and fits and _has_frozen_body(model)):
            self._key, self._features = None, []
            return self._whole
        if (key := (_body_key(model), *map(fingerprint, sets))) != self._key:
            self._key, self._features = key, [self._compute(model, data) for data in sets]
        first, *rest = (d.with_samples(each) for d, each in zip(sets, self._features, strict=True))
        return TrainedPart(model.head, first, rest[0] if rest else None)

    def _compute(self, model: Backbone, data: Dataset) -> Array:
        def features(start: int) -> Array:
            inputs = model_inputs(model, data.take(slice(start, start + _CHUNK)))
            return model.features(inputs).numpy()

        with evaluation_mode(model), no_grad():
            first = features(0)
            found = np.zeros((len(data), *first.shape[1:]), first.dtype)
            starts = range(0, len(data), _CHUNK)[self._group.rank :: self._group.size]
            for start in tracked(starts, "computing features", "batches"):
                found[start : start + _CHUNK] = features(start) if start else first
        return self._group.sum(found)


def _has_frozen_body(model: Backbone) -> bool:
    """Whether all that comes before the head is the library's, and the same in every step."""
    body = [child for name, child in model.named_children() if name != model.head_name]
    parts = [part for child in body for part in child.modules()]
    return (
        not any(each.requires_grad for child in body for each in child.parameters())
        and all(map(_is_the_librarys, (model, *parts)))
        and not any(part.training and _varies_in_training(part) for part in parts)
    )


def _is_the_librarys(part: Module) -> bool:
    return is_library(type(part).__module__) and not {"forward", "features"} & vars(part).keys()


def _varies_in_training(part: Module) -> bool:
    return isinstance(part, Dropout) or not getattr(part, "statistics_frozen", True)


def _body_key(model: Backbone) -> object:
    state = model.state_dict()
    arrays = (state[key] for key in state if not key.startswith(f"{model.head_name}."))
    return json.dumps(model.config()), [zlib.crc32(array.tobytes()) for array in arrays]

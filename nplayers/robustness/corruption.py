"""Errors on corrupted images, and their means: equations 13 to 16 of the ConformalLayers paper."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from statistics import fmean
from typing import Self

import numpy as np

from nplayers.artifact import Program
from nplayers.datasets import CIFAR10C, CORRUPTIONS, Data, Dataset, corrupt
from nplayers.datasets.corruptions import SEVERITIES
from nplayers.layers import Module
from nplayers.training.evaluation import evaluate, numbered_for

# Far below one image in any data set, and far above the rounding of a mean.
_NEGLIGIBLE = 1e-12

# How much of a set is corrupted at once. CIFAR-10's test set fits whole.
_BLOCK_BYTES = 64 << 20
_OFFICIAL_SHAPE = (3, 32, 32)


@dataclass(frozen=True)
class CorruptionErrors:
    """One model's top-1 errors, as fractions.

    Attributes:
        clean: The error on the images as they are.
        corrupted: For each corruption, the errors at severities 1 to 5.
        official: Whether the images were CIFAR-10-C's own, and not generated ones.
        images: The number of images behind each error.
    """

    clean: float
    corrupted: dict[str, list[float]]
    official: bool = False
    images: int | None = None

    @property
    def mean(self) -> float:
        """The plain mean of the errors over corruptions and severities."""
        return fmean(map(fmean, self.corrupted.values()))

    def select(self, corruptions: Iterable[str]) -> Self:
        """The errors under just these corruptions, such as the benchmark's `CORRUPTIONS[:15]`."""
        return replace(self, corrupted={name: self.corrupted[name] for name in corruptions})

    def harmless(self) -> list[str]:
        """The corruptions under which the mean error is no higher than the clean error."""
        return [name for name, rise in self._excess(self.clean).items() if rise < _NEGLIGIBLE]

    def mce(self, baseline: Self) -> float | None:
        """The mean over corruptions of `mean error / the baseline's`, so the baseline scores 1.

        It is undefined, None, if the baseline makes no error under some corruption.
        """
        return _mean_ratio(self._excess(0), baseline._excess(0))

    def relative_mce(self, baseline: Self) -> float | None:
        """Like `mce`, after each model's clean error is subtracted from its errors.

        It is undefined, None, if some corruption is `harmless` to the baseline. It flatters a weak
        model, which has little accuracy to lose: guessing scores 0.
        """
        return _mean_ratio(self._excess(self.clean), baseline._excess(baseline.clean))

    def _excess(self, floor: float) -> dict[str, float]:
        return {name: fmean(errors) - floor for name, errors in self.corrupted.items()}


def _mean_ratio(errors: dict[str, float], baseline: dict[str, float]) -> float | None:
    if unshared := errors.keys() ^ baseline.keys():
        raise ValueError(
            f"only one of the model and its baseline was scored on {', '.join(sorted(unshared))}"
        )
    if min(baseline.values()) < _NEGLIGIBLE:
        return None
    return fmean(errors[name] / baseline[name] for name in errors)


def corruption_errors(
    models: Mapping[str, Module | Program],
    data: Data,
    corruptions: Sequence[str] | None = None,
    *,
    official: CIFAR10C | None = None,
    seed: int = 0,
    frost_photographs: Sequence[str | os.PathLike[str]] = (),
    clean_errors: Mapping[str, float] | None = None,
    batch_size: int = 256,
    progress: bool = False,
) -> dict[str, CorruptionErrors]:
    """The errors of each named model or artifact on `data`, clean and corrupted.

    Each corrupted set is made once, a block at a time, and shown to all the models.

    Args:
        data: Clean uint8 images.
        corruptions: By default all 19, or all that `official` holds.
        official: Read the corrupted images from these files instead of generating them. `data`
            is then CIFAR-10's test set, or its first images.
        seed, frost_photographs: As for `datasets.corrupt`.
        clean_errors: Each model's clean error from an earlier call, so as not to measure it again.
        progress: Show a progress bar.
    """
    from tqdm import tqdm

    if not models:
        raise ValueError("there are no models to score")
    if clean_errors and clean_errors.keys() != models.keys():
        raise ValueError("clean_errors must have the same names as the models")
    clean = numbered_for(next(iter(models.values())), data)
    if corruptions is None:
        corruptions = official.corruptions if official else CORRUPTIONS
    if not len(clean) or not corruptions:
        raise ValueError("there are no images or no corruptions to score")
    if clean.dtype != np.uint8 or len(clean.sample_shape) != 3:
        raise ValueError(
            f"corruptions are for uint8 images, and the samples of {clean.name} are "
            f"{clean.dtype} of shape {clean.sample_shape}"
        )
    if official:
        clean = _originals(clean, official)

    def corrupted(corruption: str, severity: int) -> Iterator[Dataset]:
        if official:
            yield official.load(corruption, severity).subset(slice(len(clean)))
            return
        step = max(_BLOCK_BYTES // prod(clean.sample_shape), 1)
        for number, start in enumerate(range(0, len(clean), step)):
            rows = slice(start, start + step)
            images = corrupt(
                clean.take(rows),
                corruption,
                severity,
                (seed, number),
                frost_photographs=frost_photographs,
            )
            yield Dataset(images, clean.labels[rows], clean.classes)

    def errors(blocks: Iterable[Dataset]) -> dict[str, float]:
        wrong = dict.fromkeys(models, 0)
        for block in blocks:
            for name, model in models.items():
                accuracy = evaluate(model, block, batch_size=batch_size).metrics["accuracy"]
                wrong[name] += round((1 - accuracy) * len(block))
        return {name: count / len(clean) for name, count in wrong.items()}

    # A bad name or file should not come to light minutes into the work.
    for corruption in corruptions:
        if official:
            official.load(corruption, 1)
        else:
            corrupt(clean.take(slice(1)), corruption, 1, frost_photographs=frost_photographs)

    results = {
        name: CorruptionErrors(error, {}, official is not None, len(clean))
        for name, error in (clean_errors or errors([clean])).items()
    }
    sets = [(name, severity) for name in dict.fromkeys(corruptions) for severity in SEVERITIES]
    with tqdm(sets, unit="set", disable=None if progress else True) as bar:
        for corruption, severity in bar:
            bar.set_description(f"{corruption} {severity}", refresh=False)
            for name, error in errors(corrupted(corruption, severity)).items():
                results[name].corrupted.setdefault(corruption, []).append(error)
    return results


def _originals(clean: Dataset, official: CIFAR10C) -> Dataset:
    """The clean images of which there are official corruptions."""
    if clean.sample_shape != _OFFICIAL_SHAPE:
        raise ValueError(
            f"the official images have shape {_OFFICIAL_SHAPE}, and the clean ones "
            f"{clean.sample_shape}: generate the corruptions instead"
        )
    count = min(len(clean), len(official.labels))
    if not np.array_equal(clean.labels[:count], official.labels[:count]):
        raise ValueError(
            f"the labels in {official.folder} are not those of {clean.name}: "
            "the official images go with CIFAR-10's test set, in its order and numbering"
        )
    return clean.subset(slice(count))

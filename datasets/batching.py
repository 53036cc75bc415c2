"""Shuffled, augmented batches, prepared while the ones before them are in use."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .augmentation import Warp, cropped, mirror
from .dataset import Data, Dataset, as_dataset

# Batches are prepared this many bytes at a time. Each NumPy call of the background thread takes
# the interpreter's lock from the training loop, so calls are few and large; more costs memory.
_GROUP_BYTES = 2 << 20


class Batch(NamedTuple):
    """Samples `offset` to `offset + len(labels)` of a global batch of `total` samples."""

    inputs: NDArray[Any]
    labels: NDArray[Any]
    offset: int
    total: int


def count_batches(n: int, batch_size: int, min_size: int = 1) -> int:
    """How many batches `batches` makes of `n` samples."""
    if batch_size < 1:
        raise ValueError(f"the batch size must be at least 1, not {batch_size}")
    full, rest = divmod(n, batch_size)
    return full + (rest > 0 and (rest >= min_size or full == 0))


def batches(
    dataset: Data,
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    crop: int = 0,
    flip: bool = False,
    reflect: bool = False,
    alternate: bool = False,
    rotate: float = 0,
    zoom: float = 0,
    elastic: float = 0,
    rank: int = 0,
    ranks: int = 1,
    min_size: int = 1,
    deferred: bool = False,
) -> Generator[Batch, None, None]:
    """One pass over `dataset`, as host arrays of the stored type.

    Order and augmentation depend only on `seed` and `epoch`, not on the number of processes.
    Masks move with their samples. Where a crop uncovers one, it holds `ignore_index`. Without one,
    both are padded as with `reflect`.

    Args:
        crop: Shift each sample by up to this many places along every axis after the channels,
            filling with zeros.
        flip: Mirror half of the samples along the last axis.
        reflect: Fill with the sample's mirror image about its edge, not with zeros.
        alternate: `flip` mirrors each sample in every other epoch, not at random, so that any
            two epochs in a row show both of its forms (Jordan, arXiv 2404.00498).
        rotate: Before those, turn each image by up to this many degrees either way.
        zoom: And scale it by a factor from 1 − zoom to 1 + zoom.
        elastic: And move its pixels by a smooth random field, with this standard deviation in
            pixels along each axis.
        rank, ranks: Yield the `rank`-th of `ranks` contiguous shares of each batch. A share may
            be empty.
        min_size: A last batch that is smaller than this joins the one before.
        deferred: Read no samples. In their place give records of each one's "row", how many
            places ahead to read it ("shifts"), and whether it is then "mirrored". Such a
            record cannot hold a rotation, a zoom or a distortion.
    """
    data = as_dataset(dataset)
    n, shape = len(data), data.sample_shape
    edges = [index * batch_size for index in range(count_batches(n, batch_size, min_size))] + [n]
    if not 0 <= rank < ranks:
        raise ValueError(f"rank {rank} is not one of {ranks} ranks")
    if (crop or flip) and len(shape) < 2:
        raise ValueError(f"crop and flip need an axis after the channels, and samples are {shape}")
    warp = Warp(rotate, zoom, elastic)
    if warp and len(shape) != 3:
        raise ValueError(f"rotate, zoom and elastic need images (C, H, W), and samples are {shape}")
    if warp and deferred:
        raise ValueError("rotate, zoom and elastic cannot be deferred")
    moves_masks = (crop or flip or warp) and _has_masks(data)
    reflect = reflect or must_reflect(data)
    if crop and not 0 < crop < min(shape[1:]):
        raise ValueError(f"crop must be from 0 to {min(shape[1:]) - 1} for {shape}, not {crop}")

    ordering, cropping, flipping, warping = np.random.default_rng([seed, epoch]).spawn(4)
    order = ordering.permutation(n) if shuffle else np.arange(n)
    if flip and alternate:
        # The seed alone decides which samples start mirrored, so a resumed run stays in phase.
        mirrored = (np.random.default_rng(seed).integers(2, size=n) + epoch) % 2 == 1

    pick = np.dtype([("row", np.intp), ("shifts", np.intp, (len(shape[1:]),)), ("mirrored", bool)])

    def augmented(
        arrays: NDArray[Any], picks: NDArray[Any], warps: NDArray[Any], mask_fill: int | None = None
    ) -> NDArray[Any]:
        if warp:
            arrays = warp.apply(arrays, warps, reflect, mask_fill)
        if crop:
            arrays = cropped(arrays, picks["shifts"] + crop, crop, reflect, mask_fill or 0)
        if flip:
            mirror(arrays, picks["mirrored"])
        return arrays

    def prepare(group: Sequence[int]) -> list[Batch]:
        totals = np.diff(group)
        offsets = totals * rank // ranks
        sizes = totals * (rank + 1) // ranks - offsets
        starts = np.cumsum(sizes) - sizes
        mine = np.repeat(np.cumsum(totals) - totals + offsets - starts, sizes)
        mine += np.arange(len(mine))
        rows = order[group[0] + mine]
        picks, labels = np.zeros(len(rows), pick), data.labels[rows]
        picks["row"] = rows
        # Every rank draws for the whole group, and so stays in step with the others.
        if crop:
            draws = cropping.random((totals.sum(), len(shape) - 1))[mine]
            picks["shifts"] = (draws * (2 * crop + 1)).astype(np.intp) - crop
        if flip:
            chosen = mirrored[rows] if alternate else flipping.random(totals.sum())[mine] < 0.5
            picks["mirrored"] = chosen
        warps = warp.draw(warping, totals.sum())[mine] if warp else np.empty(0)
        inputs = picks if deferred else augmented(data.take(rows), picks, warps)
        if moves_masks:
            planes = labels[:, None] if data.task == "segmentation" else labels
            labels = augmented(planes, picks, warps, data.ignore_index or 0).reshape(labels.shape)
        return [
            Batch(inputs[start : start + size], labels[start : start + size], offset, total)
            for start, size, offset, total in np.stack([starts, sizes, offsets, totals], 1).tolist()
        ]

    step = max(1, _GROUP_BYTES // max(1, batch_size * math.prod(shape) * data.dtype.itemsize))
    groups = [edges[i : i + step + 1] for i in range(0, len(edges) - 1, step)]
    if deferred or len(groups) == 1:  # A thread would cost more than it could overlap.
        return (batch for group in groups for batch in prepare(group))
    return _prefetch(prepare, groups)


def must_reflect(data: Dataset) -> bool:
    """Whether the targets are masks with no number for a border, which would pass for class 0."""
    return _masks_fit(data) and data.ignore_index is None


def _masks_fit(data: Dataset) -> bool:
    sides, targets = data.sample_shape[1:], data.labels.shape[1:]
    return (data.task, sides) in (("segmentation", targets), ("multilabel", targets[1:]))


def _has_masks(data: Dataset) -> bool:
    """Whether the targets are masks over the samples. Other spatial targets cannot be moved."""
    shape, targets = data.sample_shape, data.labels.shape[1:]
    if _masks_fit(data):
        return True
    if (
        len(targets) > 1
        or data.task == "segmentation"
        or (targets and targets[0] in (math.prod(shape), math.prod(shape[1:])))
    ):
        raise ValueError(
            f"augmentation would move the inputs but not their targets, whose shape is {targets}: "
            "leave it out (--crop 0 --no-flip, and no --rotate, --zoom or --elastic), or add moved "
            "copies of both to the data"
        )
    return False


def _prefetch(
    prepare: Callable[[Sequence[int]], list[Batch]], groups: Sequence[Sequence[int]]
) -> Generator[Batch, None, None]:
    """The batches of each group in turn, with one group under way in a thread."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "nplayers-batches") as thread:
        ready: list[Batch] = []
        for group in groups:
            coming = thread.submit(prepare, group)
            yield from ready
            ready = coming.result()
        yield from ready

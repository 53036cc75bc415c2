"""Image files decoded once, into a memory-mapped cache."""

import array
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nplayers.progress import progress_bar

from ..archives import cached, file_state
from ..dataset import Dataset
from ..paths import warn_of_skipped
from ..targets import Targets
from .preprocessing import UnreadableImage, read_image

Listing: TypeAlias = Callable[[], Iterator[tuple[str, int]]]
"""Yields each file's path and its target's index. Each pass calls it again, so no list is held."""

# Raise this when `read_image` changes its pixels, and every cache is rebuilt.
_VERSION = 3
# Files handed to the threads at a time.
_CHUNK = 256
# Pillow decodes without the interpreter's lock, which pays only for files of some size.
_THREADED_BYTES = 20_000
_MAX_THREADS = 8


def decoded_dataset(
    listing: Listing,
    subject: str,
    targets: Targets,
    name: str,
    preprocessing: dict[str, Any],
    skip_unreadable: bool,
) -> Dataset:
    """The files of `listing`, decoded again only if one was added, removed, moved or changed.

    `subject` tells this listing from others, whose caches are left alone.
    """
    fingerprint, count = hashlib.sha256(), 0
    for path, label in listing():
        fingerprint.update(os.fsencode(f"{path}\0{label} {file_state(path)}\0"))
        count += 1
    folder = cached(
        "decoded",
        json.dumps([subject, preprocessing, skip_unreadable]),
        f"{_VERSION} {fingerprint.hexdigest()}",
        lambda to: _decode(listing(), count, preprocessing, skip_unreadable, to),
    )
    labels = np.fromfile(folder / "labels", np.int64)
    shape = (len(labels), *preprocessing["shape"])
    if (folder / "images").stat().st_size != np.prod(shape):
        raise ValueError(f"the cache is damaged: delete {folder}")
    images = np.memmap(folder / "images", np.uint8, "r", shape=shape)
    dataset = Dataset(
        images, targets.labels[labels], targets.names, name, preprocessing, task=targets.task
    )
    dataset.skipped = json.loads((folder / "skipped.json").read_bytes())
    warn_of_skipped(dataset.skipped, count, "images")
    return dataset


def read_images(
    paths: list[str],
    preprocessing: Mapping[str, Any],
    skipped: list[str] | None,
) -> dict[int, NDArray[np.uint8]]:
    """The samples by their place in `paths`. Unreadable files join `skipped`, if that is a list."""
    from concurrent.futures import ThreadPoolExecutor

    def read(path: str) -> NDArray[np.uint8] | None:
        try:
            return read_image(path, preprocessing)
        except UnreadableImage as error:
            if skipped is None:
                hint = "skip_unreadable, or --skip-unreadable, leaves such files out"
                raise UnreadableImage(f"{error} ({hint})") from error
            return None

    if file_state(paths[0])[0] < _THREADED_BYTES:
        samples = [read(path) for path in paths]
    else:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
            samples = list(threads.map(read, paths))
    if skipped is not None:
        skipped += [path for path, sample in zip(paths, samples, strict=True) if sample is None]
    return {place: sample for place, sample in enumerate(samples) if sample is not None}


def _decode(
    files: Iterator[tuple[str, int]],
    count: int,
    preprocessing: dict[str, Any],
    skip_unreadable: bool,
    folder: Path,
) -> None:
    labels, skipped = array.array("q"), list[str]()
    bar = progress_bar("decoding", "images", count)
    with bar as advance, (folder / "images").open("wb") as images:
        while chunk := list(itertools.islice(files, _CHUNK)):
            paths = [path for path, _ in chunk]
            samples = read_images(paths, preprocessing, skipped if skip_unreadable else None)
            images.writelines(sample.tobytes() for sample in samples.values())
            labels.extend(chunk[place][1] for place in samples)
            advance(len(chunk))
    if not labels:
        raise ValueError(f"none of the {count} images can be read")
    (folder / "labels").write_bytes(labels)
    (folder / "skipped.json").write_text(json.dumps(skipped))

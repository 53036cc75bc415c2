"""Files without labels, read a batch at a time as a trained model expects them."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dataset import Trained, as_batch
from .images.decoding import read_images, warn_of_skipped
from .images.preprocessing import is_picture, on_scale_of, preprocessing_for
from .paths import IMAGE_SUFFIXES, TABLE_SUFFIXES, existing, find_files, read_npy
from .tables.rows import Dialect
from .tables.schema import table_samples


class Samples(NamedTuple):
    """A batch, and where each sample is from: a file, and a row if that holds several."""

    inputs: NDArray[Any]
    origins: list[tuple[str, int | None]]


def read_samples(
    paths: Sequence[str],
    model: Trained,
    batch_size: int,
    skip_unreadable: bool = False,
    *,
    white: float | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Iterator[Samples]:
    """The samples in image files, .npy files, tables and folders, in order.

    A folder gives its images. If the model takes none, it gives its .npy files, and its tables if
    the model was trained on one.
    """
    files = itertools.chain.from_iterable([_files(path, model) for path in paths])
    count, skipped = 0, list[str]()
    for kind, run in itertools.groupby(files, lambda file: _kind(file, model)):
        if kind == "array":
            stream = _arrays(run, model, batch_size)
        elif kind == "table":
            stream = _tables(run, model, batch_size, Dialect(encoding, decimal, sheet))
        else:
            stream = _pictures(run, model, batch_size, white, skipped if skip_unreadable else None)
        for samples in stream:
            count += len(samples.inputs)
            yield samples
    warn_of_skipped(skipped, count + len(skipped))
    if not count:
        raise ValueError("the inputs hold no sample that can be read")


def _files(given: str, model: Trained) -> Iterable[str]:
    """The file itself, or those in a folder that `model` can take."""
    path = os.path.expanduser(given)  # noqa: PTH111 (a Path would respell the name that is shown)
    if not existing(path, "a file").is_dir():
        return [path]
    tables = TABLE_SUFFIXES if "table" in (model.preprocessing or {}) else ()
    takes_pictures = is_picture(model.input_shape)
    suffixes = IMAGE_SUFFIXES if takes_pictures else (".npy", *tables)
    if not any(find_files(path, suffixes)):
        wanted = "pictures" if takes_pictures else f"{', '.join(suffixes)} files"
        raise ValueError(f"{path} has no {wanted}")
    return find_files(path, suffixes)


def _kind(file: str, model: Trained) -> str:
    suffix = Path(file).suffix.lower()
    if suffix == ".npy":
        return "array"
    if is_picture(model.input_shape) or suffix in IMAGE_SUFFIXES:
        return "picture"
    return "table"


def _tables(
    files: Iterable[str], model: Trained, batch_size: int, dialect: Dialect
) -> Iterator[Samples]:
    for path in files:
        samples, rows = table_samples(Path(path), model, dialect)
        for start in range(0, len(samples), batch_size):
            some = slice(start, start + batch_size)
            yield Samples(samples[some], [(path, row) for row in rows[some]])


def _pictures(
    files: Iterator[str],
    model: Trained,
    batch_size: int,
    white: float | None,
    skipped: list[str] | None,
) -> Iterator[Samples]:
    shape = tuple(model.input_shape)
    if not is_picture(shape):
        raise ValueError(f"the model takes arrays of shape {shape}: give .npy, not {next(files)}")
    preprocessing = preprocessing_for(model, white)
    while chunk := list(itertools.islice(files, batch_size)):
        if samples := read_images(chunk, preprocessing, skipped):
            pixels = on_scale_of(model.preprocessing, np.stack(list(samples.values())))
            yield Samples(pixels, [(chunk[place], None) for place in samples])


def _arrays(files: Iterable[str], model: Trained, batch_size: int) -> Iterator[Samples]:
    for path in files:
        array, shape = read_npy(Path(path)), tuple(model.input_shape)
        if (found := as_batch(array, shape)) is None:
            raise ValueError(
                f"{path} has shape {array.shape}, and the model takes {shape} or a batch of it"
            )
        batch, is_single = found
        for start in range(0, len(batch), batch_size):
            inputs = batch[start : start + batch_size]
            if inputs.dtype == np.uint8:
                inputs = on_scale_of(model.preprocessing, inputs)
            rows = range(start, start + len(inputs))
            yield Samples(inputs, [(path, None if is_single else row) for row in rows])

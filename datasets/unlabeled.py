"""Files without labels, read a batch at a time as a trained model expects them."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dataset import Trained, as_batch
from .images.decoding import read_images
from .images.preprocessing import is_image_shape, on_scale_of, preprocessing_for
from .paths import IMAGE_SUFFIXES, TABLE_SUFFIXES, existing, find_files, read_npy, warn_of_skipped
from .recordings.audio import Audio, audio_of
from .recordings.files import SOUNDS, log_files
from .recordings.logs import Log, Time, table_log
from .recordings.unlabeled import Found, of_log, table_samples
from .recordings.wav import Sound, UnreadableSound, Wav, array_blocks
from .tables.frames import frame_table
from .tables.rows import Dialect
from .tables.schema import Schema


class Samples(NamedTuple):
    """A batch, and where each sample is from: a file, and a row if that holds several.

    Samples from recordings have `times`: when each starts, if the file tells.
    """

    inputs: NDArray[Any]
    origins: list[tuple[str, int | None]]
    times: list[Time] | None = None


_Heard: TypeAlias = tuple[Sound, tuple[str, int | None], Time]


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
    sample_rate: int | None = None,
) -> Iterator[Samples]:
    """The samples in image files, WAV files, .npy files, tables and folders, in order.

    A folder gives its images. If the model takes none, it gives its .npy files, and its tables or
    sounds if the model was trained on such.
    """
    files = itertools.chain.from_iterable([_files(path, model, sample_rate) for path in paths])
    count, skipped = 0, list[str]()
    for kind, run in itertools.groupby(files, lambda file: _kind(file, model)):
        if kind == "array":
            stream = _arrays(run, model, batch_size)
        elif kind == "table":
            stream = _tables(run, model, batch_size, Dialect(encoding, decimal, sheet))
        elif kind == "sound":
            stream = _sounds(
                run, model, batch_size, sample_rate, skipped if skip_unreadable else None
            )
        else:
            stream = _images(run, model, batch_size, white, skipped if skip_unreadable else None)
        for samples in stream:
            count += len(samples.inputs)
            yield samples
    warn_of_skipped(
        skipped,
        count + len(skipped),
        "images" if is_image_shape(model.input_shape) else "recordings",
    )
    if not count:
        raise ValueError("the inputs hold no sample that can be read")


def _files(given: str, model: Trained, sample_rate: int | None) -> Iterable[str]:
    """The file itself, or those in a folder that `model` can take."""
    path = os.path.expanduser(given)  # noqa: PTH111 (a Path would respell the name that is shown)
    if not existing(path, "a file").is_dir():
        return [path]
    schema, others = Schema.stored_in(model.preprocessing), frozenset[str]()
    suffixes: tuple[str, ...]
    if is_image_shape(model.input_shape):
        suffixes, wanted = IMAGE_SUFFIXES, "images"
    elif "table" in (model.preprocessing or {}):
        logs = log_files(Path(path)) if schema.window else None
        suffixes = (".npy", *(logs.suffixes if logs else TABLE_SUFFIXES))
        others, wanted = logs.others if logs else others, f"{', '.join(suffixes)} files"
    elif sample_rate or "audio" in (model.preprocessing or {}):
        suffixes, wanted = (".npy", *SOUNDS.suffixes), ".wav or .npy files"
    else:
        suffixes, wanted = (".npy",), ".npy files"

    def found() -> Iterator[str]:
        return (f for f in find_files(path, suffixes) if not others or str(Path(f)) not in others)

    if not any(found()):
        raise ValueError(f"{path} has no {wanted}")
    return found()


def _kind(file: str, model: Trained) -> str:
    suffix = Path(file).suffix.lower()
    if suffix == ".npy":
        return "array"
    if is_image_shape(model.input_shape) or suffix in IMAGE_SUFFIXES:
        return "image"
    if suffix in SOUNDS.suffixes or "audio" in (model.preprocessing or {}):
        return "sound"
    return "table"


def _tables(
    files: Iterable[str], model: Trained, batch_size: int, dialect: Dialect
) -> Iterator[Samples]:
    for path in files:
        yield from _from(path, table_samples(Path(path), model, dialect, batch_size))


def _from(source: str, found: Iterable[Found]) -> Iterator[Samples]:
    return (Samples(x.inputs, [(source, row) for row in x.rows], x.times) for x in found)


def frame_windows(frame: Any, model: Trained, batch_size: int) -> Iterator[Samples] | None:
    """The samples in a frame as in a file of the same rows, if `model` takes sensor logs."""
    shape, schema = tuple(model.input_shape), Schema.stored_in(model.preprocessing)
    if schema.columns is None or len(shape) != 2:
        return None
    table = frame_table(frame)
    return _from(table.source, of_log(table_log(table, schema), schema, shape, batch_size))


def _sounds(
    files: Iterable[str],
    model: Trained,
    batch_size: int,
    rate: int | None,
    skipped: list[str] | None,
) -> Iterator[Samples]:
    def found() -> Iterator[_Heard]:
        for path in files:
            audio = audio_of(model, path, rate)
            try:
                wav = Wav.open(path)
                yield from _heard(
                    path, wav.blocks(audio.sample_rate), wav.steps(audio.sample_rate), audio
                )
            except UnreadableSound:
                if skipped is None:
                    raise
                skipped.append(path)

    return _batched(found(), batch_size)


def _heard(source: str, blocks: Iterable[Sound], steps: int, audio: Audio) -> Iterator[_Heard]:
    audio.check_length(steps, source)
    for start, sound in audio.samples(blocks):
        is_whole = audio.hop is None and steps <= audio.steps
        time = None if is_whole else start / audio.sample_rate
        # A copy does not keep the whole block that it lies in.
        yield sound[None].copy(), (source, None if audio.hop is None else start), time


def _batched(heard: Iterator[_Heard], batch_size: int) -> Iterator[Samples]:
    while batch := list(itertools.islice(heard, batch_size)):
        sounds, origins, times = zip(*batch, strict=True)
        yield Samples(np.stack(sounds), list(origins), list(times))


def recording_samples(
    array: NDArray[Any], model: Trained, batch_size: int, source: str
) -> Iterator[Samples] | None:
    """The samples in an array that is one recording of any length, if `model` takes such.

    Sound is one channel at the model's rate. Signals have their channels on either axis.
    """
    shape, schema = tuple(model.input_shape), Schema.stored_in(model.preprocessing)
    audio, steps = Audio.stored_in(model.preprocessing), np.atleast_2d(array)
    takes_recordings = audio or schema.window or schema.length
    if not takes_recordings or steps.ndim > 2 or array.dtype.kind not in "iuf":
        return None
    steps = steps if len(steps) == shape[0] else steps.T
    if len(steps) != shape[0]:
        return None
    if audio is not None:
        return _batched(
            _heard(source, array_blocks(steps[0], source), steps.size, audio), batch_size
        )
    if array.shape == shape:
        return None
    if not steps.size or np.isinf(steps).any():
        raise ValueError(f"{source} is empty, or holds infinity")
    log = Log(Path(source), steps.T.astype(np.float32), None, None, {})
    return _from(source, of_log(log, schema, shape, batch_size))


def _images(
    files: Iterator[str],
    model: Trained,
    batch_size: int,
    white: float | None,
    skipped: list[str] | None,
) -> Iterator[Samples]:
    shape = tuple(model.input_shape)
    if not is_image_shape(shape):
        raise ValueError(f"the model takes arrays of shape {shape}: give .npy, not {next(files)}")
    preprocessing = preprocessing_for(model, white)
    while chunk := list(itertools.islice(files, batch_size)):
        if samples := read_images(chunk, preprocessing, skipped):
            pixels = on_scale_of(model.preprocessing, np.stack(list(samples.values())))
            yield Samples(pixels, [(chunk[place], None) for place in samples])


def _arrays(files: Iterable[str], model: Trained, batch_size: int) -> Iterator[Samples]:
    for path in files:
        array, shape = read_npy(Path(path)), tuple(model.input_shape)
        if (recording := recording_samples(array, model, batch_size, path)) is not None:
            yield from recording
            continue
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

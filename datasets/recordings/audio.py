"""The data set `audio`, and how a sound becomes a sample in training and in prediction."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nplayers.progress import tracked

from ..anomalies import are_named
from ..archives import cached, file_state
from ..dataset import Dataset, Trained
from ..folders.folder import Folder, home_of
from ..folders.labels import Labeled
from ..paths import Root, as_names, existing, warn_of_skipped
from ..tables.columns import Choices
from ..tables.rows import Dialect
from ..targets import Targets
from .files import SOUNDS, in_one_class, labeled_by_layout
from .wav import Sound, UnreadableSound, Wav
from .windows import by_split, check_steps, is_far_shorter, keep_apart, lay_out, name_in, windowed

# Speech and most machines have little above 8 kHz, and a model's cost grows with the rate.
_MAX_DEFAULT_RATE = 16_000
_RATES = range(100, 192_001)
_MAX_STEPS = 1 << 22
# A class is of clips if it has enough files to split, and they usually last no longer than this.
_MIN_CLIPS, _MAX_CLIP_SECONDS = 3, 5.5
# The fraction of the clips that fit in a sample. The longest few would only lengthen every one.
_FITTING = 0.95
_WINDOW_SECONDS = 1
# Raise this when the samples of a file change, and every cache is rebuilt.
_VERSION = 1


@dataclass(frozen=True)
class Audio:
    """What an artifact stores of its sound, as `preprocessing["audio"]`.

    Attributes:
        steps: The length of a sample.
        shortest: The length of the shortest sound that was padded to one.
        hop: From one window to the next. None for a model of whole sounds.
        continuous: The classes whose recordings were cut into windows for such a model.
    """

    sample_rate: int
    steps: int
    shortest: int = 0
    hop: int | None = None
    continuous: list[str] = field(default_factory=list)

    @classmethod
    def stored_in(cls, preprocessing: Mapping[str, Any] | None) -> Self | None:
        """That of a model, if it takes sound."""
        if (stored := (preprocessing or {}).get("audio")) is None:
            return None
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def check_length(self, steps: int, source: str) -> None:
        """Refuse a sound that is far shorter than any in training."""
        if is_far_shorter(steps, self.shortest) or not steps:
            raise UnreadableSound(
                f"{source} lasts {steps / self.sample_rate:.3g} s, and is too short: the shortest "
                f"sound in training lasted {self.shortest / self.sample_rate:.3g} s"
            )

    def samples(self, blocks: Iterable[Sound]) -> Iterator[tuple[int, Sound]]:
        """Each sample of a sound with its first step: its windows, or its loudest stretch."""
        if self.hop is None:
            yield loudest(blocks, self.steps)
            return
        start = end = 0
        held = np.zeros(0, np.float32)
        for block in blocks:
            held, end = np.concatenate([held[-self.steps :], block]), end + len(block)
            while start + self.steps <= end:
                yield start, held[start - end + len(held) :][: self.steps]
                start += self.hop
        if not start or (self.hop <= self.steps and start - self.hop + self.steps < end):
            yield max(0, end - self.steps), _padded(held[-self.steps :], self.steps)


def loudest(blocks: Iterable[Sound], steps: int) -> tuple[int, Sound]:
    """The stretch with the most energy, and its first step. A shorter sound gets zeros after it.

    Of equal stretches it is the last, so a sound amid silence starts where a padded one does.
    """
    held = best = np.zeros(0, np.float32)
    most, place, end = -1, 0, 0
    for block in blocks:
        held, end = np.concatenate([held[-steps:], block]), end + len(block)
        if end <= steps:
            best = held
            continue
        # Whole numbers add up exactly, so the choice does not depend on the blocks.
        sums = np.concatenate([[0], np.cumsum(np.rint(held * 32768).astype(np.int64) ** 2)])
        energies = sums[steps:] - sums[:-steps]
        start = len(energies) - 1 - int(energies[::-1].argmax())
        if energies[start] >= most:
            most, place, best = energies[start], end - len(held) + start, held[start:][:steps]
    return place, _padded(best, steps)


def _padded(sound: Sound, steps: int) -> Sound:
    return np.concatenate([sound, np.zeros(steps - len(sound), np.float32)])


def audio_splits(
    root: Root,
    *,
    like: Trained | None = None,
    task: str | None = None,
    normal: Sequence[str] = (),
    target: str | Sequence[str] = (),
    labels: str | None = None,
    split_by: str | None = None,
    sample_rate: int | None = None,
    duration: float | None = None,
    hop: int | None = None,
    test_size: float = 0.2,
    skip_unreadable: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Callable[[str], Dataset]:
    """Reads each split of a folder of WAV files, or of an archive of one."""
    given = existing(root, "a folder of WAV files")
    check_steps(hop=hop)
    dialect = Dialect(encoding, decimal, sheet)
    found = _find(given, as_names(target), labels, task, dialect, split_by)
    trained = None if like is None else audio_of(like, given, sample_rate, duration)
    opened = [_opened(path, trained, skip_unreadable) for path in found.paths]
    skipped = [path for path, wav in zip(found.paths, opened, strict=True) if wav is None]
    warn_of_skipped(skipped, len(opened), "recordings")
    if not (wavs := [wav for wav in opened if wav is not None]):
        raise ValueError(f"none of the {len(opened):,} recordings in {given} can be read")
    rows = np.flatnonzero([wav is not None for wav in opened])
    targets = found.targets._replace(labels=found.targets.labels[rows])
    usual, own = wavs, targets
    if normal:  # Anomalies have no say in a detector.
        chosen = are_named(targets.labels, targets.names, normal)
        usual, own = list(compress(wavs, chosen)), targets._replace(labels=targets.labels[chosen])
    audio = trained or _settle(usual, own, sample_rate, duration, hop)
    audio = replace(audio, hop=hop or audio.hop)
    is_cut = np.full(len(wavs), audio.hop is not None)
    if targets.task == "classification":
        is_cut |= np.isin(targets.names, audio.continuous)[targets.labels]
    step = (audio.hop or max(1, audio.steps // 2)) if is_cut.any() else audio.steps
    lengths = np.where(is_cut, [wav.steps(audio.sample_rate) for wav in wavs], audio.steps)
    offsets, owners, starts = lay_out(lengths, audio.steps, step)
    sound = _decoded(found.top, wavs, audio, is_cut, offsets)

    targets = targets._replace(labels=targets.labels[owners])
    dataset = windowed(sound[:, None], audio.steps, step, starts, targets, {"audio": asdict(audio)})
    dataset.notes, dataset.skipped = [*found.notes, _describe(wavs, audio, is_cut)], skipped
    rows, splits = rows[owners], np.array(found.splits)[rows[owners]]
    names = np.array([name_in(found.top, path) for path in found.paths])
    keep_apart(dataset, names[rows], found.division.subset(rows), None if split_by else splits)
    return by_split(given, dataset, splits, split_by, test_size)


def audio_of(
    model: Trained, source: object, sample_rate: int | None = None, duration: float | None = None
) -> Audio:
    """How `model` takes the sound in `source`. One trained on arrays needs a `sample_rate`."""
    shape = tuple(model.input_shape)
    if (audio := Audio.stored_in(model.preprocessing)) is None:
        if shape[:-1] != (1,) or "table" in (model.preprocessing or {}):
            raise ValueError(f"{source} is sound, and the model takes samples of shape {shape}")
        if sample_rate is None:
            raise ValueError("the model does not know its sample rate: give --sample-rate")
        audio = Audio(_checked_rate(sample_rate), shape[-1])
    steps = audio.steps if duration is None else round(duration * audio.sample_rate)
    if sample_rate not in (None, audio.sample_rate) or steps != audio.steps:
        raise ValueError(
            f"the model takes {audio.steps / audio.sample_rate:g} s at {audio.sample_rate} Hz, to "
            "which files are brought: leave out --sample-rate and --duration"
        )
    return audio


def _find(
    given: Path,
    target: list[str],
    labels: str | None,
    task: str | None,
    dialect: Dialect,
    split_by: str | None,
) -> Labeled:
    is_optional = task == "anomaly"
    if given.is_file() and SOUNDS.holds(given.name):
        if not is_optional:
            raise ValueError(
                f"{given} is one recording: give a folder with a file or a subfolder for each "
                "class, or if it is all normal, add --task anomaly"
            )
        return in_one_class(given.parent, [str(given)], ["train"])
    folder = Folder(home_of(given, dialect.encoding), SOUNDS)
    task = None if is_optional else task
    if found := folder.table_labels(target, labels, task, dialect, split_by):
        return found
    if target:
        raise ValueError(f"--target names a column of a table of labels, and {given} has none")
    found = labeled_by_layout(folder, labels, split_by, is_optional)
    if Choices(split_by=split_by).split_column and found.division.groups is None:
        raise ValueError(f"--split-by names a column of a table of labels, and {given} has none")
    return found


def _opened(path: str, trained: Audio | None, skip_unreadable: bool) -> Wav | None:
    try:
        wav = Wav.open(path)
        if trained is not None:
            trained.check_length(wav.steps(trained.sample_rate), path)
        if skip_unreadable:  # What is wrong with the samples shows only as they are decoded.
            sum(map(len, wav.blocks(wav.rate)))
    except UnreadableSound as error:
        if not skip_unreadable:
            raise UnreadableSound(f"{error} (--skip-unreadable leaves such files out)") from error
        return None
    return wav


def _checked_rate(rate: int) -> int:
    if rate not in _RATES:
        raise ValueError(
            f"--sample-rate is in Hz, a whole number from {_RATES[0]} to {_RATES[-1]}, not {rate}"
        )
    return int(rate)


def _settle(
    wavs: list[Wav], targets: Targets, rate: int | None, duration: float | None, hop: int | None
) -> Audio:
    """The rate and the length of a sample, and whether it is a whole sound or a window."""
    # At a higher rate than a file's own, what it lacks would tell it from the others.
    lowest = min(_MAX_DEFAULT_RATE, *(wav.rate for wav in wavs))
    rate = lowest if rate is None else _checked_rate(rate)
    if duration is not None and not 1 <= duration * rate <= _MAX_STEPS:
        raise ValueError(
            f"--duration is in seconds, up to {_MAX_STEPS // rate} at {rate} Hz, not {duration:g}"
        )
    lengths = np.array([wav.steps(rate) for wav in wavs])
    classes = targets.labels if targets.task == "classification" else np.zeros(len(wavs), int)
    longest = rate * max(_MAX_CLIP_SECONDS, 2 * (duration or 0))
    least = rate * 2 * (duration or _WINDOW_SECONDS)
    continuous = [
        each
        for each in np.unique(classes).tolist()
        if np.median(own := lengths[classes == each])
        > (least if len(own) < _MIN_CLIPS else longest)
    ]
    is_windowed = hop is not None or 2 * len(continuous) > len(np.unique(classes))
    if duration is None and is_windowed:
        duration = min(_WINDOW_SECONDS, float(np.median(lengths)) / rate)
    elif duration is None:
        usual = np.quantile(lengths[~np.isin(classes, continuous)], _FITTING)
        duration = math.ceil(round(10 * usual / rate, 6)) / 10
    steps = round(duration * rate)
    audio = Audio(rate, steps, min(steps, int(lengths.min())))
    if is_windowed:
        return replace(audio, hop=int(hop or max(1, steps // 2)))
    return replace(audio, continuous=[targets.names[each] for each in continuous])


def _decoded(
    top: Path, wavs: list[Wav], audio: Audio, is_cut: NDArray[np.bool_], offsets: NDArray[np.intp]
) -> Sound:
    """All sounds at their `offsets` in one memory-mapped array, which is kept in the cache."""

    def fill(folder: Path) -> None:
        with (folder / "sound").open("wb") as file:
            shown = tracked(wavs, "decoding", "recordings")
            for wav, cut, offset in zip(shown, is_cut, offsets.tolist(), strict=False):
                blocks = wav.blocks(audio.sample_rate)
                file.seek(4 * offset)
                parts = blocks if cut else [loudest(blocks, audio.steps)[1]]
                file.writelines(part.tobytes() for part in parts)
            file.truncate(4 * int(offsets[-1]))

    state = hashlib.sha256(offsets.tobytes() + is_cut.tobytes())
    for wav in wavs:
        state.update(os.fsencode(f"{wav.path}\0{file_state(wav.path)}\0"))
    subject = f"{top} {audio.sample_rate} {audio.steps} {audio.hop}"
    folder = cached("decoded", subject, f"{_VERSION} {state.hexdigest()}", fill)
    if (folder / "sound").stat().st_size != 4 * offsets[-1]:
        raise ValueError(f"the cache is damaged: delete {folder}")
    return np.memmap(folder / "sound", np.float32, "r")


def _describe(wavs: list[Wav], audio: Audio, is_cut: NDArray[np.bool_]) -> str:
    rate, lengths = audio.sample_rate, np.array([wav.steps(audio.sample_rate) for wav in wavs])
    fates = {
        "resampled": sum(wav.rate != rate for wav in wavs),
        "padded with silence": (lengths < audio.steps).sum(),
        "cut to their loudest stretch": (~is_cut & (lengths > audio.steps)).sum(),
        "cut into windows": (is_cut & (lengths > audio.steps)).sum(),
    }
    counts = "".join(f", {count:,} {fate}" for fate, count in fates.items() if count)
    return f"samples of {audio.steps / rate:g} s at {rate} Hz from {len(wavs):,} files{counts}"

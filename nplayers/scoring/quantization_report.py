"""Quantizing a saved model on data files, and the report of what that changed."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from nplayers.artifact import Program, load
from nplayers.autograd.backend import Array, notify
from nplayers.datasets import Dataset
from nplayers.datasets.paths import split_in_name
from nplayers.datasets.unlabeled import read_samples
from nplayers.export import c_memory
from nplayers.files import check_replaceable, printable
from nplayers.quantization.pipeline import MOST_SAMPLES, check_float, quantize
from nplayers.reports import plain_table
from nplayers.training.checkpoint import refusing_inconsistent
from nplayers.training.evaluation import evaluate
from nplayers.training.metrics.scores import formatted, metric_name
from nplayers.training.settings import Settings

from .held_out import Source, load_split, run_of


def report_quantization(path: Path, out: Path, source: Source) -> Program:
    """Quantize the artifact in `path` into `out`, and print what `nplayers quantize` does."""
    program = load(path)
    if out.exists() and out.samefile(path):
        raise FileExistsError(f"{out} is the float model: give the quantized one another name")
    check_replaceable(out, "artifact")
    check_float(program)
    source = _or_the_runs(source, program, path)
    samples, origin, is_labeled = _calibration_samples(source, program, path)
    small = quantize(program, samples)
    small.save(out)
    record = small.report["quantization"]
    print(
        f"calibrated on {record['calibrated_on']} samples of {printable(origin)}; "
        f"the loss on {record['measured_on']} others is {record['loss']:.1%}"
    )
    print("layers: " + ", ".join(f"{n} {form}" for form, n in record["layers"].items() if n))
    rows = _scores(source, path, program, small) if is_labeled else []
    rows.append(("file, bytes", *(f"{each.stat().st_size:,}" for each in (path, out))))
    with contextlib.suppress(ValueError):  # What C cannot take has no such figures.
        sizes = zip(c_memory(program), c_memory(small), strict=True)
        for name, pair in zip(("weights in C, bytes", "RAM in C, bytes"), sizes, strict=True):
            rows.append((name, *(f"{size:,}" for size in pair)))
    print(plain_table([("", "float", "quantized"), *rows], texts=1))
    print(f"saved {printable(out)}")
    return small


def _or_the_runs(source: Source, program: Program, path: Path) -> Source:
    """`source`, or if that names no data, the data that the model was trained on."""
    if source.data and _is_test_set(Path(source.data).expanduser().resolve()):
        raise ValueError(
            f"{source.data} is a test set, and calibrating on it would flatter the score: give the "
            "training samples, or the folder that holds both, as --data"
        )
    if source.data or source.dataset:
        return source
    run, folder = run_of(program, path), path.resolve().parent
    if run is None or not run.is_of_run:
        raise ValueError(
            f"{path} is not in its run's folder, so say which training samples to calibrate on, "
            "with --data PATH or --dataset NAME"
        )
    with refusing_inconsistent(folder):
        settings = Settings.from_stored(run.settings, folder)
    options = settings.data_options | dict(source.options)
    return Source(settings.dataset, settings.data, source.split, options)


def _is_test_set(path: Path) -> bool:
    """Whether it is named test, or as a training set beside it is, but for the split."""
    split, rest = split_in_name(path.stem)
    if split != "test" or not path.exists():
        return False
    return not rest or any(split_in_name(p.stem) == ("train", rest) for p in path.parent.iterdir())


def _calibration_samples(
    source: Source, program: Program, path: Path
) -> tuple[Dataset | Array, str, bool]:
    """The training samples, what to call them, and whether their labels suit the model."""
    given = Path(source.data or "").expanduser()
    try:
        _, data = load_split(replace(source, split="train"), program, path)
    except ValueError as error:
        if not source.data:
            raise
        parts = sorted(given.iterdir()) if given.is_dir() else []
        given = next((p for p in parts if split_in_name(p.stem).split == "train"), given)
        try:
            samples = _unlabeled(given, program)
        except (ValueError, OSError):
            raise error from None
        notify(f"no score: the samples are read without labels, since {printable(str(error))}")
        return samples, str(given), False
    return data, f"{data.name}, split train", True


def _unlabeled(path: Path, program: Program) -> Array:
    """An even choice of the samples in a file or a folder."""
    kept: list[Array] = []
    step = 1
    batches = read_samples([str(path)], program, MOST_SAMPLES)
    for place, sample in enumerate(each for batch in batches for each in batch.inputs):
        if place % step == 0:
            kept.append(sample.copy())
        if len(kept) == 2 * MOST_SAMPLES:
            kept, step = kept[::2], 2 * step
    return np.stack(kept)


def _scores(source: Source, path: Path, *programs: Program) -> list[tuple[str, ...]]:
    """Rows with each program's scores; none if there are no held-out samples that they can take."""
    try:
        source, data = load_split(source, programs[0], path)
        metrics = [evaluate(each, data).metrics for each in programs]
    except ValueError as error:
        notify(f"no score: {printable(str(error))}")
        return []
    keys = list(metrics[0])[: None if programs[0].trained_on.task == "anomaly" else 1]
    return [
        (
            f"{metric_name(key)}, {len(data):,} of split {source.split}",
            *(formatted(key, each[key]) for each in metrics),
        )
        for key in keys
        if len(keys) == 1 or not math.isnan(metrics[0][key])
    ]

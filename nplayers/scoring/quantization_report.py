"""Quantizing a saved model on data files, and the report of what that changed."""

import contextlib
import math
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
from nplayers.training.evaluation import evaluate
from nplayers.training.metrics.scores import formatted, metric_name

from .held_out import ModelData, Source


def report_quantization(path: Path, out: Path, source: Source) -> Program:
    """Quantize the artifact in `path` into `out`, and print what `nplayers quantize` does."""
    program = load(path)
    if out.exists() and out.samefile(path):
        raise FileExistsError(f"{out} is the float model: give the quantized one another name")
    check_replaceable(out, "artifact")
    check_float(program)
    if source.data and _is_test_set(Path(source.data).expanduser().resolve()):
        raise ValueError(
            f"{source.data} is a test set, and calibrating on it would flatter the score: give the "
            "training samples, or the folder that holds both, as --data"
        )
    samples, origin, labeled = _calibration_samples(source, program, path)
    small = quantize(program, samples)
    small.save(out)
    record = small.report["quantization"]
    print(
        f"calibrated on {record['calibrated_on']} samples of {printable(origin)}; "
        f"the loss on {record['measured_on']} others is {record['loss']:.1%}"
    )
    print("layers: " + ", ".join(f"{n} {form}" for form, n in record["layers"].items() if n))
    rows = _scores(labeled, source.split, program, small) if labeled else []
    rows.append(("file, bytes", *(f"{each.stat().st_size:,}" for each in (path, out))))
    with contextlib.suppress(ValueError):  # What C cannot take has no such figures.
        sizes = zip(c_memory(program), c_memory(small), strict=True)
        for name, pair in zip(("weights in C, bytes", "RAM in C, bytes"), sizes, strict=True):
            rows.append((name, *(f"{size:,}" for size in pair)))
    print(plain_table([("", "float", "quantized"), *rows], texts=1))
    print(f"saved {printable(out)}")
    return small


def _is_test_set(path: Path) -> bool:
    """Whether it is named test, or as a training set beside it is, but for the split."""
    split, rest = split_in_name(path.stem)
    if split != "test" or not path.exists():
        return False
    return not rest or any(split_in_name(p.stem) == ("train", rest) for p in path.parent.iterdir())


def _calibration_samples(
    source: Source, program: Program, path: Path
) -> tuple[Dataset | Array, str, ModelData | None]:
    """The training samples, what to call them, and all the data if its labels suit the model."""
    given = Path(source.data or "").expanduser()
    try:
        labeled = ModelData(source, program, path)
        _, data = labeled.load("train")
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
        return samples, str(given), None
    return data, f"{data.name}, split train", labeled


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


def _scores(labeled: ModelData, split: str | None, *programs: Program) -> list[tuple[str, ...]]:
    """Rows with each program's scores; none if there are no held-out samples that they can take."""
    try:
        source, data = labeled.load(split)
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

"""`fit_detector`: a score from normal samples alone, and a threshold for a rate of false alarms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from typing import Any, TypeAlias

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Array, notify
from nplayers.datasets import Dataset
from nplayers.datasets.anomalies import even_folds, normal_of, normal_part, with_normal, within
from nplayers.datasets.classes import NORMAL
from nplayers.datasets.dataset import as_dataset
from nplayers.datasets.statistics import chunks
from nplayers.datasets.tables.frames import frame_dataset, is_frame
from nplayers.datasets.tables.schema import learnable_categories, with_categories
from nplayers.layers import Flatten, Module, Sequential
from nplayers.layers.anomalies import GaussianMixture, RowFeatures, SignalFeatures, SoundFeatures
from nplayers.runtime.primitive import as_floats

from .evaluation import check_gaps, outputs_of, spread_samples
from .fingerprints import record_training
from .network import checked_fold

FALSE_ALARMS = 0.05
"""The rate of false alarms, unless another is asked for or the samples are too few for it."""

FEWEST_SAMPLES = 8

# More folds fit mixtures that are more like the final one, and take longer.
_FOLDS = 20
# More samples than this are used only for a rate so low that too few would lie above the threshold.
_MOST_SAMPLES, _ALARMS = 20_000, 20
# Shorter signals are taken for rows, and shorter sounds for signals.
_LEAST_STEPS, _LEAST_SECONDS, _LEAST_SOUND = 16, 0.2, 1024
# How many values set a channel's scale or a column's fill, and the least number of samples.
_ADAPTED_VALUES, _LEAST_ADAPTED = 2_000_000, 128

Features: TypeAlias = RowFeatures | SignalFeatures | SoundFeatures


def fit_detector(
    data: Any,
    normal: str | int | Sequence[str | int] | None = None,
    *,
    false_alarms: float | None = None,
    seed: int = 0,
) -> Program:
    """Learn what normal samples are like, and return a program that scores how unusual others are.

    A score above the program's `trained_on.threshold` is an anomaly, and `predict` says so.

    Args:
        data: An array of rows (N, columns) or of signals (N, channels, steps), or a data frame; a
            pair of these and their labels; or a `Dataset`, whose groups or times are respected.
        normal: The classes to learn from, if there are several. No other has any effect.
        false_alarms: The fraction of new normal samples that may be taken for anomalies, which
            takes 1 / `false_alarms` samples. By default 0.05, or the least that the samples allow.
    """
    if not isinstance(data, Dataset):
        inputs, labels = data if isinstance(data, tuple) else (data, [NORMAL] * len(data))
        data = frame_dataset(inputs, labels) if is_frame(inputs) else as_dataset((inputs, labels))
    train = normal_part(with_normal(data, normal_of(data) if normal is None else normal))
    train = with_categories(train, learnable_categories(train))
    return checked_fold(trained_detector(train, false_alarms, seed, {}), train)


def trained_detector(
    train: Dataset, false_alarms: float | None, seed: int, source: Mapping[str, Any]
) -> Module:
    """A detector for the normal samples `train`. `source` may be the settings of a whole run.

    The threshold comes from a cross-validation: each sample is scored by a mixture that was fitted
    without it, as a new one will be. So all samples serve both the threshold and the final fit.
    """
    rate, features = _rate(false_alarms, len(train)), features_for(train)
    front = [Flatten()] * (isinstance(features, RowFeatures) and len(train.sample_shape) > 1)
    extractor = Sequential(*front, features)
    check_gaps(extractor, train, "training set")
    most = max(_MOST_SAMPLES, math.ceil(_ALARMS / rate))
    used = train.subset(np.sort(np.random.default_rng(seed).permutation(len(train))[:most]))
    wanted = max(_LEAST_ADAPTED, _ADAPTED_VALUES // math.prod(used.sample_shape))
    samples = spread_samples(used, wanted)
    features.adapt(as_floats(samples.reshape(len(samples), -1) if front else samples, np.float32))
    rows = np.concatenate([outputs_of(extractor, chunk).numpy() for chunk in chunks(used)])
    if not np.ptp(rows, axis=0).any():
        raise ValueError(f"the normal samples of {train.name} are all alike: record varied ones")

    def mixture(some: Array) -> GaussianMixture:
        if len(some) < FEWEST_SAMPLES // 2:
            raise ValueError(
                f"with one group or stretch of {train.name} held out, only {len(some)} normal "
                "samples are left to learn from: record more, or shorten the windows"
            )
        step = -(-len(some) // _MOST_SAMPLES)
        return GaussianMixture.fitted(some[::step], features.floors, min(rate, FALSE_ALARMS), seed)

    scores = []
    for kept, held_out in even_folds(used, _FOLDS, seed):
        seen, unseen = (rows[within(used, part)] for part in (kept, held_out))
        scores.append(outputs_of(mixture(seen), unseen).numpy()[:, 0])
    detector = Sequential(*front, features, mixture(rows)).eval()
    record = record_training(detector, train, source)
    is_labeled = record.options.get("normal") or train.classes != [NORMAL]
    detector.trained_on = replace(
        _without_ranges(record),
        task="anomaly",
        classes=[],
        normal=train.classes if is_labeled else [],
        threshold=_threshold(np.concatenate(scores), rate),
        false_alarms=rate,
    )
    return detector


def _rate(asked: float | None, samples: int) -> float:
    """The rate of false alarms. A new sample is the highest of n + 1 once in n + 1 times."""
    if asked is not None and not 0 < asked <= 0.5:
        raise ValueError(
            f"--false-alarms is a fraction above 0, up to 0.5, such as 0.01 for 1%, not {asked:g}"
        )
    if samples < FEWEST_SAMPLES:
        raise ValueError(
            f"{samples} normal sample(s) are too few to learn from: give {FEWEST_SAMPLES} or more, "
            "and better hundreds. --window cuts a long recording into many"
        )
    least = _rounded_up(1 / (samples + 1), 2)
    if asked is not None and asked * (samples + 1) < 1:
        raise ValueError(
            f"{samples:,} normal training samples are too few to set a threshold for "
            f"--false-alarms {asked:g}, which takes at least {math.ceil(1 / asked) - 1:,}: record "
            f"more, or ask for {least:g} or more"
        )
    if asked is None and least > FALSE_ALARMS:
        notify(
            f"{samples} normal training samples are too few for {FALSE_ALARMS:.0%} false alarms, "
            f"so the threshold is set for {100 * least:g}%"
        )
    return float(asked or max(least, FALSE_ALARMS))


def _threshold(scores: Array, rate: float) -> float:
    """The conformal quantile, which a new score like these exceeds with a probability of `rate`.

    It is rounded up, so that it is no sample's score, and rounding errors break no tie.
    """
    score = float(np.sort(scores)[-max(1, math.floor(rate * (len(scores) + 1)))])
    return _rounded_up(score + 1e-3 * max(abs(score), 0.1), 4)


def _rounded_up(value: float, digits: int) -> float:
    return float(Context(digits, ROUND_CEILING).create_decimal(repr(value)))


def features_for(train: Dataset) -> Features:
    """The layer that turns samples like these into rows of features."""
    shape, steps = train.sample_shape, train.preprocessing or {}
    if len(shape) > 2:
        raise ValueError(
            "a detector of anomalies takes rows, signals (channels, steps) or sound, and the "
            f"samples of {train.name} have shape {shape}: for images, train a classifier"
        )
    rate = steps.get("audio", {}).get("sample_rate")
    if rate and shape[1] >= max(_LEAST_SECONDS * rate, _LEAST_SOUND):
        return SoundFeatures(rate)
    if len(shape) == 2 and shape[1] >= _LEAST_STEPS:
        return SignalFeatures(*shape)
    if len(shape) == 2 and shape[0] >= _LEAST_STEPS and not train.columns:
        raise ValueError(
            f"the samples of {train.name} have {shape[0]} channels of {shape[1]} steps. If the "
            "last axis holds the channels, give np.moveaxis(x, -1, 1); if not, flatten each"
        )
    names = ModelInfo(preprocessing=steps).categories
    return RowFeatures([len(names.get(place, ())) for place in range(math.prod(shape))])


def _without_ranges(record: ModelInfo) -> ModelInfo:
    """Other models refuse what lies far outside their training data, but a detector scores it."""
    steps = record.preprocessing
    if steps and "table" in steps:
        steps = steps | {"table": steps["table"] | {"ranges": None, "smallest": None}}
    return replace(record, preprocessing=steps, low=None, high=None)

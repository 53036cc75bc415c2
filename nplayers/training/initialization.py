"""Data-dependent initialization: the layers that `fit` sets from the training set."""

import math
from typing import Any

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import to_host
from nplayers.datasets import Dataset
from nplayers.datasets.statistics import target_statistics
from nplayers.layers import DenseEnsemble, L1Loss, Module, MSELoss, TableEncoder, Whitening2d
from nplayers.layers.containers import spliced

from .evaluation import outputs_of, spread_samples
from .objective import Objective, Standardized

# How many input values a whitening is set from, about 500 images of 32×32, and the least samples.
_WHITENED_VALUES, _LEAST_WHITENED = 1_500_000, 64
# The same for an encoder, and the most samples.
_VALUES, _LEAST_SAMPLES, _MOST_SAMPLES = 2_000_000, 256, 65_536


def fit_whitening(model: Module, train: Dataset) -> None:
    """Fit each `Whitening2d` that is still random, in order, to samples from all over `train`."""
    layers = [m for m in model.modules() if isinstance(m, Whitening2d) and not m.fitted.numpy()]
    if not layers:
        return
    wanted = max(_LEAST_WHITENED, _WHITENED_VALUES // math.prod(train.sample_shape))
    samples = spread_samples(train, wanted)
    for layer in layers:
        if (images := layer.input_within(lambda: outputs_of(model, samples))) is not None:
            layer.whiten(images)


def adapt_to_table(model: Module, train: Dataset, objective: Objective) -> None:
    """Set each new `TableEncoder` from `train`, and put a regression on the targets' scale."""
    encoders = [each for each in model.modules() if isinstance(each, TableEncoder)]
    new = [each for each in encoders if not each.fitted.item()]
    if len(new) < len(encoders):
        _refuse_other_categories(model, train)
    for encoder in new:
        _adapt(encoder, model, train)
    head = [None, *spliced([model])][-1]
    # A loss of the user's own may give the outputs another meaning, such as a logarithm.
    if not (isinstance(head, DenseEnsemble) and isinstance(objective.loss, MSELoss | L1Loss)):
        return
    if train.task == "regression" and train.labels.shape[1:] == (head.out_features,):
        if new:
            head.scale_outputs(*target_statistics(train))
        objective.loss = Standardized(objective.loss, head.std.numpy().tolist())


def _adapt(encoder: TableEncoder, model: Module, train: Dataset) -> None:
    wanted = max(_LEAST_SAMPLES, _VALUES // math.prod(train.sample_shape))
    rows = np.sort(np.random.default_rng(0).permutation(len(train))[: min(wanted, _MOST_SAMPLES)])
    samples = train.take(rows)
    if (inputs := encoder.input_within(lambda: outputs_of(model, samples))) is None:
        return
    inputs = to_host(inputs)
    categorical = [place for place, names in enumerate(_categories(train)) if names is not None]
    if categorical and not np.array_equal(inputs, samples.astype(inputs.dtype), equal_nan=True):
        raise ValueError(
            "a TableEncoder needs the categories' indices as they are, and scales the numbers "
            "itself: put no layer before it"
        )
    encoder.adapt(inputs, train.labels[rows] if len(inputs) == len(rows) else None, categorical)


def _refuse_other_categories(model: Module, train: Dataset) -> None:
    pairs = zip(_categories(ModelInfo.of(model)), _categories(train), strict=False)
    if changed := [place for place, (before, now) in enumerate(pairs) if before != now]:
        name = train.columns[changed[0]] if train.columns else changed[0]
        raise ValueError(
            f"the column {name!r} has other categories than the model was trained on: read the "
            "table with datasets.load(..., like=model.trained_on), or build a new model"
        )


def _categories(source: Dataset | ModelInfo) -> list[Any]:
    """For each column, None or its categories' names. Plain arrays have no list."""
    return (source.preprocessing or {}).get("table", {}).get("categories") or []

"""What `fit` does for a model with the layers for tables: their data, and the recipe of `mlp`."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import to_host
from nplayers.datasets import Dataset
from nplayers.datasets.statistics import target_statistics
from nplayers.layers import DenseEnsemble, L1Loss, Module, MSELoss, TableEncoder
from nplayers.layers.containers import spliced
from nplayers.models.signals import MLP

from .evaluation import outputs_of
from .objective import Objective, Standardized

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# How many input values an encoder is set from, and the least and the most samples.
_VALUES, _LEAST_SAMPLES, _MOST_SAMPLES = 2_000_000, 256, 65_536
# Each argument of `fit` that the recipe has, and the one without which it would not make sense.
_RECIPE = {
    "epochs": "epochs",
    "min_steps": "epochs",
    "batch_size": "batch_size",
    "optimizer": "optimizer",
    "lr": "optimizer",
    "weight_decay": "optimizer",
    "schedule": "optimizer",
}


def with_mlp_recipe(fit: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`fit`, whose defaults for a model with a `DenseEnsemble` are those of the command."""

    @functools.wraps(fit)
    def call(*arguments: _Arguments.args, **given: _Arguments.kwargs) -> _Result:
        model = arguments[0] if arguments else given.get("model")
        if isinstance(model, Module) and any(isinstance(m, DenseEnsemble) for m in model.modules()):
            for name in [name for name, leader in _RECIPE.items() if leader not in given]:
                given.setdefault(name, getattr(MLP, name))
        return fit(*arguments, **given)

    return call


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

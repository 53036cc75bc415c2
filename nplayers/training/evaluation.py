"""Running a model in evaluation mode: `evaluate`, and the checks that it shares with `fit`."""

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.info import LOGITS, ModelInfo, as_logits, kind_of_outputs, kind_of_values
from nplayers.artifact.inputs import check_scale, fills_gaps
from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, to_device, to_host
from nplayers.datasets import Data, Dataset, batches
from nplayers.datasets.anomalies import are_normal, normal_of, with_normal
from nplayers.datasets.classes import NORMAL, check_columns, is_numbered, matched
from nplayers.datasets.dataset import as_dataset, as_samples, check_pair
from nplayers.datasets.splits import independent_units
from nplayers.datasets.statistics import chunks, listed
from nplayers.datasets.tables.frames import frame_dataset, has_frame
from nplayers.layers import Module, ReSPro
from nplayers.layers.losses import Loss
from nplayers.layers.module import (
    check_one_input,
    evaluation_mode,
    graph_of,
    is_stock,
    one_output,
    preserved,
)
from nplayers.progress import progress_bar
from nplayers.runtime import Graph
from nplayers.runtime.primitive import as_floats

from .metrics.anomalies import AnomalyEvaluation
from .metrics.scores import Scores
from .objective import TASKS, LossFunction, Objective, as_loss
from .parallel import Group

# Outputs that differ by no more than this many roundings of the largest carry no signal.
_ROUNDINGS = 8
# The samples on which outputs are compared: a few, and more if those all give the same.
_COMPARED = (4, 512)
# The samples that run at once, and the times that weights are shaken.
_BATCH = _SHAKES = 16


class IgnoredInputError(FloatingPointError):
    """Training has ended in a model whose outputs do not depend on its input."""


def evaluate(
    model: Module | Program,
    data: Data,
    batch_size: int = 128,
    *,
    loss: str | LossFunction | None = None,
    task: str | None = None,
    group: Group | None = None,
) -> Scores | AnomalyEvaluation:
    """Score a model or a folded program on a data set or an `(inputs, labels)` pair.

    The scores suit the task: a data set's own, or else the one that the model was trained for.
    Classes are matched by name, and uint8 inputs are divided by 255. A model runs in evaluation
    mode and is left in the mode it had. The ranks of a `group` share each batch, and all get the
    whole result. `loss` and `task` are as for `fit`. For a detector, the samples of any class but
    its normal ones are anomalies.
    """
    if ModelInfo.of(model).task == "anomaly":
        return evaluate_detector(model, data)
    objective = objective_for(model, data, loss, task, ModelInfo.of(model).task)
    dataset = _matched_to_model(model, data, objective)
    if len(dataset) == 0:
        raise ValueError("there are no samples to evaluate")
    check_scale(spread_samples(dataset, 16), ModelInfo.of(model))
    check_gaps(model, dataset, "data")
    objective.outputs = output_kind(model, dataset)
    scores = score(model, dataset, objective, batch_size, group or Group())
    if math.isnan(scores.loss):  # argmax takes a NaN for the largest logit.
        raise FloatingPointError(
            "the model gives NaN or infinity for finite inputs, so it has no score: check its "
            "weights, and the scale of the inputs"
        )
    return scores


def objective_for(
    model: Module | Program,
    data: Data,
    loss: str | LossFunction | None,
    task: str | None,
    usual: str | None = None,
) -> Objective:
    """`Objective.of`, where a pair's labels may be masks. A model with more inputs is refused."""
    if isinstance(model, Module):
        check_one_input(model)
    if not isinstance(data, tuple | list) or len(data) != 2:
        return Objective.of(data, loss, task, usual)
    check_pair(*data)
    given, labels = None if loss is None else as_loss(loss), np.asarray(data[1])
    assumed = task or (given.task if isinstance(given, Loss) else usual)
    if assumed in (None, "classification") and math.prod(labels.shape[1:]) > 1:
        is_own = not isinstance(given, Loss | None)
        if labels.ndim > 2 and not is_own:
            task = "segmentation"
        elif labels.dtype.kind in "biu" and not has_frame(data):
            # They may also be rows of labels, or numbers. The model's outputs tell.
            with contextlib.nullcontext() if isinstance(model, Program) else preserved(model):
                shape = outputs_of(model, as_samples(data[0])[:2]).shape
            task = "segmentation" if shape[2:] == labels.shape[1:] and shape[1] > is_own else task
    return Objective.of(data, loss, task, usual)


def evaluate_detector(model: Module | Program, data: Data) -> AnomalyEvaluation:
    """`evaluate` for a detector. A data set that was loaded with `normal` keeps that choice."""
    info = ModelInfo.of(model)
    if has_frame(data) and info.columns:
        data = frame_dataset(*data, like=info.preprocessing)
    dataset = as_dataset(data)
    check_columns(dataset, info.preprocessing)
    may_lack_normal = bool(info.normal and normal_of(dataset))
    dataset = with_normal(dataset, normal_of(dataset) or info.normal or NORMAL)
    if not (are_normal(dataset).any() or may_lack_normal):
        raise ValueError(
            f"no sample of {dataset.name} is of the normal class, {listed(normal_of(dataset))}: "
            "name the data's with --normal, or to score samples without comparing them, use predict"
        )
    check_gaps(model, dataset, "data")
    scores = np.concatenate([outputs_of(model, chunk).numpy()[:, 0] for chunk in chunks(dataset)])
    labels = dataset.labels, dataset.classes, len(normal_of(dataset))
    units = np.zeros(len(dataset), object)  # Only the false alarms have an interval.
    units[are_normal(dataset)] = found = independent_units(dataset.subset(are_normal(dataset)))
    groups = None if found is None else units
    return AnomalyEvaluation(scores.astype(float), info.threshold or 0.0, *labels, groups)


def score(
    model: Module | Program, data: Dataset, objective: Objective, batch_size: int, group: Group
) -> Scores:
    """`evaluate`, for data whose targets are already in the model's order."""
    accumulator, sums, start = TASKS[data.task].accumulator(data), np.zeros(2), 0
    with no_grad(), progress_bar("scoring", "samples", len(data)) as advance:
        for batch in batches(data, batch_size, rank=group.rank, ranks=group.size):
            outputs = outputs_of(model, batch.inputs)
            values = objective.logits(outputs).numpy()
            if start == 0:
                objective.check(outputs, batch.labels)
            value, mass = objective(outputs, batch.labels).item(), objective.mass(batch.labels)
            sums += value if objective.is_sum else value * mass, mass
            accumulator.add(
                values[:, None] if values.ndim == 1 else values, batch.labels, start + batch.offset
            )
            start += batch.total
            advance(batch.total)
    total, mass = group.sum(sums).tolist()
    return accumulator.scores(total / (mass or 1), group)


def numbered_for(model: Module | Program, data: Data) -> Dataset:
    """`data` as a data set of single classes, which have the model's class numbers."""
    if ModelInfo.of(model).task == "anomaly":
        check_classifier("anomaly")
    objective = Objective.of(data, None, None, ModelInfo.of(model).task)
    check_classifier(objective.task)
    return _matched_to_model(model, data, objective)


def check_classifier(task: str | None) -> None:
    """Refuse to measure the robustness of a model for another task."""
    if task not in (None, "classification"):
        raise ValueError(f"robustness is measured on a classifier, and the task is {task}")


def _matched_to_model(model: Module | Program, data: Data, objective: Objective) -> Dataset:
    """`data` as a data set for `objective`, `matched` to the classes that `model` knows."""
    info = ModelInfo.of(model)
    is_same_task = info.task in (None, objective.task)
    # Only training records the samples' type. An imported model's task may be a guess.
    if isinstance(model, Program) and info.dtype and not is_same_task:
        raise ValueError(f"the model is for {info.task}, and the data for {objective.task}")
    if has_frame(data) and info.columns:
        data = frame_dataset(*data, task=objective.task, like=info.preprocessing)
    dataset = objective.dataset(data)
    check_columns(dataset, info.preprocessing)
    if not len(dataset) or not dataset.named:
        return dataset
    if info.classes and (is_same_task or isinstance(model, Program)):
        return matched(dataset, info.classes)
    if dataset.task == "classification" and not is_numbered(dataset.classes):
        # Sorted names are numbered as in training only if none is missing.
        outputs = objective.logits(outputs_of(model, dataset.take([0]))).shape[1]
        if len(dataset.classes) != outputs:
            raise ValueError(
                f"the labels name {len(dataset.classes)} classes, but the model has {outputs}: "
                "give them all, as in Dataset(inputs, labels, classes)"
            )
    return dataset


def model_inputs(model: Module, inputs: Array) -> Array:
    """A batch as floats on the model's device. uint8 travels as it is, being 4 times smaller."""
    return as_floats(to_device(inputs, model.device), model.dtype)


def outputs_of(model: Module | Program, inputs: Array) -> Tensor:
    """A batch's outputs in evaluation mode, with nothing recorded for a gradient."""
    if not isinstance(model, Module):
        return Tensor(to_host(model(inputs)))
    with evaluation_mode(model), no_grad():
        return one_output(model, model(model_inputs(model, inputs)))


def traced(model: Module | Program, shape: Sequence[int]) -> Graph | None:
    """The model's graph, or None for a `forward` that trains but cannot be traced."""
    if isinstance(model, Program):
        return model.graph
    with contextlib.suppress(Exception):  # The user's code meets a symbol, and may raise anything.
        return graph_of(model, shape)
    return None


def output_kind(model: Module | Program, data: Dataset) -> str:
    """Whether the model gives logits or probabilities for samples like those of `data`."""
    if data.task == "regression":
        return LOGITS
    if isinstance(model, Program):
        return model.trained_on.outputs or LOGITS
    if (graph := traced(model, data.sample_shape)) is not None:
        return kind_of_outputs(graph, data.sample_shape)
    return _kind_when_shaken(model, data, training=False)


def training_output_kind(model: Module, data: Dataset, in_evaluation: str) -> str:
    """The same in training mode, where a `forward` of the user's may leave its softmax out."""
    if in_evaluation == LOGITS or all(map(is_stock, model.modules())):
        return in_evaluation
    return LOGITS if _kind_when_shaken(model, data, training=True) == LOGITS else in_evaluation


def _kind_when_shaken(model: Module, data: Dataset, training: bool) -> str:
    """Without a graph, logits give themselves away once the weights are shaken.

    With `training`, only the user's own layers are in that mode, so that no statistic moves.
    """
    x, rng = model_inputs(model, spread_samples(data, _BATCH)), np.random.default_rng(0)
    batches, parameters = list[Array](), [(each, each.data) for each in model.parameters()]
    try:
        for _ in range(_SHAKES):
            with np.errstate(all="ignore"), preserved(model), evaluation_mode(model), no_grad():
                for layer in itertools.filterfalse(is_stock, model.modules()):
                    layer.training = training
                batches.append(one_output(model, model(x)).numpy())
            if kind_of_values(np.concatenate(batches)) == LOGITS:
                break
            for each, before in parameters:
                noise = rng.standard_normal(each.shape).astype(each.dtype)
                each.data = before + to_device(noise, each.device)
    finally:
        for each, before in parameters:
            each.data = before
    return kind_of_values(np.concatenate(batches))


def spread_samples(data: Dataset, count: int) -> Array:
    """Up to `count` samples from all over `data`, as they are stored."""
    return data.take(np.linspace(0, len(data) - 1, min(len(data), count), dtype=int))


def check_gaps(model: Module | Program, data: Dataset, role: str) -> None:
    """Refuse NaN and infinity among the inputs, unless the model replaces each NaN."""
    if data.dtype.kind != "f":
        return
    start, graph, cleared = 0, None, np.zeros(data.sample_shape, bool)
    for chunk in chunks(data):
        gaps, infinite = np.isnan(chunk), np.isinf(chunk)
        # A sample is tried only if it has a gap in a place where none before it had.
        while (fresh := (gaps & ~cleared | infinite).reshape(len(chunk), -1).any(axis=1)).any():
            row = int(fresh.argmax())
            sample, graph = chunk[row : row + 1], graph or traced(model, data.sample_shape)
            if graph is None:
                is_filled = np.isfinite(outputs_of(model, sample).numpy()).all()
            else:
                is_filled = fills_gaps(graph, sample)
            if not is_filled or infinite[row].any():
                raise ValueError(
                    f"sample {start + row} of the {role} holds NaN or infinity, and the model does "
                    "not fill gaps: fill them, or leave such samples out"
                )
            cleared |= gaps[row]
        start += len(chunk)


def check_uses_input(model: Module, train: Dataset, kind: str) -> None:
    """Raise `IgnoredInputError` if samples that differ all give the same outputs."""
    for count in _COMPARED:
        samples = spread_samples(train, count)
        batches = np.split(samples, range(_BATCH, len(samples), _BATCH))
        outputs = np.concatenate([outputs_of(model, batch).numpy() for batch in batches])
        # Probabilities that round to 1 and nearly 0 still differ as logits.
        outputs = as_logits(outputs, kind, train.task)
        rounding = _ROUNDINGS * np.finfo(outputs.dtype).eps * np.abs(outputs).max()
        if not np.isfinite(rounding) or np.ptp(outputs, axis=0).max() > rounding:
            return
    if (samples != samples[0]).any() and (train.labels != train.labels[0]).any():
        raise IgnoredInputError(
            f"the model's outputs ignore its input: they are the same for {len(samples)} training "
            f"samples that differ. {_likely_cause(model, train)}"
        )


def _likely_cause(model: Module, train: Dataset) -> str:
    layers = [layer for _, layer in model.named_modules() if not layer.children()]
    names = [type(layer).__name__ for layer in layers]
    last = max((n for n, layer in enumerate(layers) if isinstance(layer, ReSPro)), default=None)
    if last is not None and "Rescale" not in names[last:]:
        return "Each ReSPro shrinks the signal until it vanishes: add a Rescale after the last one"
    if train.task == "regression" and train.labels.std() < 1e-5 * np.abs(train.labels.mean()):
        return "The targets vary by little more than float32's rounding: subtract their mean"
    return (
        "The signal probably vanishes on its way through the layers, or every unit of one has "
        "died: use fewer layers, add BatchNorm, normalize the inputs, or lower the learning rate"
    )

"""What training minimizes: the tasks, their losses, and a loss of the user's own."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nplayers.artifact.info import LOGITS, as_logits
from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, Shape, as_type, to_device
from nplayers.datasets import Data, Dataset
from nplayers.datasets.dataset import as_dataset
from nplayers.datasets.statistics import class_counts
from nplayers.layers import losses
from nplayers.layers.losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, Loss, MSELoss
from nplayers.layers.shaping import cat
from nplayers.models import PRESETS

from .metrics.accumulators import (
    Accumulator,
    ClassAccumulator,
    ErrorAccumulator,
    LabelAccumulator,
    MaskAccumulator,
)
from .settings import Settings

LossFunction: TypeAlias = Callable[[Tensor, Any], Tensor]


class Task(NamedTuple):
    """A task's usual loss, how it is scored, and the metric that sums it up."""

    loss: str
    accumulator: Callable[[Dataset], Accumulator]
    metric: str


TASKS = {
    "classification": Task("cross-entropy", ClassAccumulator, "accuracy"),
    "multilabel": Task("bce", LabelAccumulator, "f1"),
    "regression": Task("mse", ErrorAccumulator, "rmse"),
    "segmentation": Task("cross-entropy", MaskAccumulator, "iou"),
}
_OF_CLASSES = ("classification", "segmentation")
LOSSES: dict[str, type[Loss]] = {
    "cross-entropy": CrossEntropyLoss,
    "bce": BCEWithLogitsLoss,
    "mse": MSELoss,
    "l1": L1Loss,
}
_FUNCTIONS: dict[str, LossFunction] = {
    "cross-entropy": losses.cross_entropy,
    "bce": losses.binary_cross_entropy_with_logits,
    "mse": losses.mse_loss,
    "l1": losses.l1_loss,
}


@dataclass
class Objective:
    """A loss, and how a data set's targets are handed to it.

    A data set keeps N single numbers as (N, 1). With `flat`, they were given as (N,): a loss of
    the user's own gets them so, and any loss does if the model's outputs are (N,).
    `outputs` says what the model gives, and `training_outputs` what it gives in a step. The
    library's losses get logits, and the user's own the outputs as they are.
    """

    loss: LossFunction
    task: str
    flat: bool = False
    outputs: str = LOGITS
    training_outputs: str = LOGITS

    @staticmethod
    def of(
        data: Data, loss: str | LossFunction | None, task: str | None, usual: str | None = None
    ) -> "Objective":
        """The objective for `data`. `usual` is the task to assume if nothing else tells."""
        given = None if loss is None else as_loss(loss)
        if isinstance(data, Dataset):
            if task not in (None, data.task):
                raise ValueError(f"the task is {task}, but {data.name} is for {data.task}")
            task = data.task
        elif task is None and isinstance(given, Loss):
            task = given.task
        task = task or usual or ("classification" if given is None else _task_of_targets(data))
        if task not in TASKS:
            raise ValueError(f"the task is one of {', '.join(TASKS)}, not {task!r}")
        has_classes = task in _OF_CLASSES
        if isinstance(given, Loss) and (given.task == "classification") != has_classes:
            raise ValueError(f"{type(given).__name__} is for {given.task}, and the task is {task}")
        paired = isinstance(data, tuple | list) and len(data) == 2
        flat = paired and not has_classes and np.ndim(data[1]) == 1  # type: ignore[index]
        return Objective(LOSSES[TASKS[task].loss]() if given is None else given, task, flat)

    def dataset(self, data: Data) -> Dataset:
        """`data` as a data set for this task."""
        dataset = as_dataset(data, task=self.task)
        if self.task == "segmentation":
            dataset = copy.copy(dataset)
            dataset.ignore_index = getattr(self.loss, "ignore_index", dataset.ignore_index)
        return dataset

    @property
    def name(self) -> str:
        """The loss in words that are the same in every process."""
        return repr(self.loss) if isinstance(self.loss, Loss) else function_name(self.loss)

    @property
    def takes_logits(self) -> bool:
        """Whether the loss applies a softmax or a sigmoid to the outputs."""
        return isinstance(self.loss, CrossEntropyLoss | BCEWithLogitsLoss)

    @property
    def weighs_classes(self) -> bool:
        """Whether a batch's `mass` is other than its size."""
        if not isinstance(self.loss, CrossEntropyLoss):
            return False
        may_ignore = self.task == "segmentation" or self.loss.ignore_index != losses.IGNORED
        return may_ignore or self.loss.weight is not None

    @property
    def is_sum(self) -> bool:
        """Whether the loss adds its samples up. Any other is taken for a mean over them."""
        return isinstance(self.loss, Loss) and self.loss.reduction == "sum"

    def mass(self, targets: Array) -> float:
        """How much a batch's loss counts for in a mean over batches."""
        return self.loss.mass(targets) if isinstance(self.loss, Loss) else len(targets)

    def __call__(self, outputs: Tensor, targets: Array, counts: bool | None = None) -> Tensor:
        """The loss of a batch whose targets are on the host. It `counts` if it has any `mass`."""
        if not (self.mass(targets) if counts is None else counts):
            # Its mean is 0 / 0. Other ranks still need its backward pass.
            return outputs.sum() * 0
        if self.takes_logits:
            outputs = self.logits(outputs)
        if self.task not in _OF_CLASSES:
            targets = as_type(self._shaped(targets, outputs), outputs.dtype)
            targets = to_device(targets, outputs.device)
        value = self.loss(outputs, targets)
        if not isinstance(value, Tensor):
            raise TypeError(
                f"the loss {self.name} must return a Tensor computed from the outputs, not "
                f"{type(value).__name__}"
            )
        if value.size != 1:
            raise ValueError(f"the loss {self.name} must return one number, not {value.shape}")
        return value.reshape(()) if value.ndim else value

    def logits(self, outputs: Tensor) -> Tensor:
        """The outputs as a logit for each class or label, with any softmax or sigmoid undone."""
        kind = self.training_outputs if outputs.requires_grad else self.outputs
        result: Tensor = as_logits(outputs, kind, self.task, Tensor.log, cat)
        return result

    def check(self, outputs: Tensor, targets: Array) -> None:
        """Look at a first batch for the mistakes that would still give a loss."""
        if not isinstance(self.loss, Loss) and self.task != "segmentation":
            self._refuse_broadcasting(outputs, targets)

    def _shaped(self, targets: Array, outputs: Tensor) -> Array:
        """The targets in the shape that the loss gets."""
        as_given = self.flat and not isinstance(self.loss, Loss)
        is_flat = targets.shape[1:] == (1,) and (outputs.ndim == 1 or as_given)
        return targets[:, 0] if is_flat else targets

    def _refuse_broadcasting(self, outputs: Tensor, targets: Array) -> None:
        def value(x: Array, y: Array) -> float:
            probe = Tensor(to_device(x.astype(outputs.dtype), outputs.device))
            with no_grad():
                return float(self(probe, y.astype(targets.dtype)).item())

        shape = self._shaped(targets, outputs).shape
        if _broadcasts(value, outputs.shape[1:], shape[1:]):
            wanted = ", ".join(map(str, ("N", *outputs.shape[1:])))
            raise ValueError(
                f"the loss {self.name} broadcasts outputs of shape {outputs.shape} against "
                f"targets of shape {shape}: give the targets the shape ({wanted})"
            )


class Standardized(Loss):
    """A regression's loss in units of each target's standard deviation, so that all weigh alike."""

    task = "regression"

    def __init__(self, loss: Loss, deviations: Sequence[float]) -> None:
        super().__init__()
        self.loss, self._deviations = loss, np.array(deviations)

    def __call__(self, input: Any, target: Any) -> Tensor:
        units = self._deviations.reshape(-1, *[1] * (input.ndim - 2))
        unit = Tensor(units).to(input.device, input.dtype)
        return self.loss(input / unit, Tensor(target) / unit)

    def __repr__(self) -> str:
        return f"Standardised({self.loss!r})"  # Checkpoints hold this spelling.


def run_loss(settings: Settings, train: Dataset, deviations: Sequence[float] | None) -> Loss:
    """The loss that `settings` name. `deviations` are those of a regression's targets."""
    name = settings.loss or TASKS[train.task].loss
    task = "classification" if train.task in _OF_CLASSES else train.task
    if name not in LOSSES or LOSSES[name].task != task:
        suited = [key for key, loss in LOSSES.items() if loss.task == task]
        raise ValueError(f"the loss for {train.task} is {' or '.join(suited)}, not {name}")
    options: dict[str, Any] = {}
    # A recipe's own smoothing does not bar its network from other tasks.
    usual = PRESETS[settings.model].recipe.label_smoothing if settings.model in PRESETS else 0
    if task == "classification":
        options["label_smoothing"] = settings.label_smoothing
    elif settings.label_smoothing not in (0, usual):
        raise ValueError(f"label smoothing is for classification, and the task is {train.task}")
    if settings.class_weights is not None:
        key = "weight" if task == "classification" else "pos_weight"
        options[key] = _class_weights(settings.class_weights, train)
    loss = LOSSES[name](**options)
    return loss if deviations is None else Standardized(loss, deviations)


def _class_weights(text: str, train: Dataset) -> np.ndarray:
    if train.task == "regression":
        raise ValueError("a regression has no classes to weigh")
    if text == "balanced":
        counts = np.maximum(list(class_counts(train).values()), 1)
        if train.task == "multilabel":
            return np.asarray(np.maximum(len(train) - counts, 1) / counts)
        return np.asarray(train.labels.size / len(counts) / counts)
    try:
        weights = np.array(text.split(","), float)
    except ValueError:
        weights = np.empty(0)
    if len(weights) != len(train.classes):
        raise ValueError(
            f"the class weights are balanced, or {len(train.classes)} numbers with commas between "
            f"them, not {text!r}"
        )
    return weights


def function_name(function: object) -> str:
    """The name of a function, or of a callable object's class."""
    return str(getattr(function, "__name__", type(function).__name__))


def as_loss(loss: str | LossFunction) -> LossFunction:
    """The object for a name or for one of the library's functions. Any other loss is itself."""
    loss = next((name for name, function in _FUNCTIONS.items() if loss is function), loss)
    if isinstance(loss, str):
        if loss not in LOSSES:
            raise ValueError(f"unknown loss {loss!r}: choose from {', '.join(LOSSES)}")
        return LOSSES[loss]()
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"loss must be a function or an object such as MSELoss(), not {loss!r}")
    return loss


def _task_of_targets(data: Data) -> str:
    """What a pair's targets look like, for a loss that does not say."""
    targets = np.asarray(data[1] if isinstance(data, tuple | list) and len(data) == 2 else ())
    if targets.dtype.kind == "f":
        return "regression"
    if math.prod(targets.shape[1:]) == 1:
        return "classification"
    return "multilabel" if np.isin(targets, (0, 1)).all() else "regression"


def _broadcasts(loss: Callable[[Array, Array], float], outputs: Shape, targets: Shape) -> bool:
    """Whether `loss` pairs each output with several targets, or each target with several outputs.

    The shapes are one sample's. Such a loss cannot tell the order of what it stretches over, while
    one that gives each column a meaning of its own, such as a mean and a variance, can.
    """
    x = np.linspace(0.2, 0.7, 2 * math.prod(outputs)).reshape(2, *outputs)
    y = (np.arange(2 * math.prod(targets)) % 2).reshape(2, *targets)
    if len(outputs) == len(targets):
        pairs = enumerate(zip(outputs, targets, strict=True), 1)
        axes = tuple(axis for axis, (one, other) in pairs if one != other)
        if not axes or any(min(x.shape[axis], y.shape[axis]) > 1 for axis in axes):
            return False
        reordered = np.roll(x, 1, axes), np.roll(y, 1, axes)
    elif math.prod(outputs) == math.prod(targets) == 1:  # Every sample meets every other's target.
        reordered = x, np.roll(y, 1, 0)
    else:
        return False
    value = loss(x, y)
    reads_targets = not math.isclose(value, loss(x, np.zeros_like(y)), rel_tol=1e-5)
    return reads_targets and math.isclose(value, loss(*reordered), rel_tol=1e-5)

"""Optimizers and schedules by name, and the update that they make of a gradient."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from nplayers.autograd.optim import SGD, Adam, AdamW, Muon, Optimizer, RMSprop, clip_grad_norm_
from nplayers.autograd.schedules import (
    CosineAnnealingLR,
    LinearLR,
    LRScheduler,
    OneCycleLR,
    ReduceLROnPlateau,
)
from nplayers.kernels.threads import serial_blas
from nplayers.layers import BatchNorm, Module, TensorConv2d
from nplayers.layers.linear import Weighted

# Without a BatchNorm after it a weight's scale matters, and the full learning rate would swamp it.
_UNNORMALIZED_FACTOR = 0.2
_SGD = {"orthogonalize": False, "momentum": 0.85}

Schedule = LRScheduler | ReduceLROnPlateau


def muon_for(
    model: Module,
    lr: float = 0.1,
    weight_decay: float = 0.0,
    momentum: float = 0.6,
    ns_steps: int = 3,
    head_rate: float = 32.0,
    bias_rate: float = 1.0,
) -> Muon:
    """Muon on the weights of the hidden layers, and SGD on the last layer's and on the rest.

    A weight that is followed by a BatchNorm is held at a fixed norm. Any other parameter shrinks by
    lr·weight_decay per step. The last layer's learning rate is lr·head_rate over its number of
    inputs, and that of biases, scales and all else is lr·bias_rate.
    """
    if not (head_rate > 0 and bias_rate > 0):
        raise ValueError(f"head_rate and bias_rate must be above 0; got {head_rate}, {bias_rate}")
    groups: list[dict[str, Any]] = []
    remaining = {id(each): each for each in model.parameters()}

    def add(parameters: list[Any], factor: float, **options: Any) -> None:
        # A weight that two layers share goes with the first.
        if own := [remaining.pop(id(each)) for each in parameters if id(each) in remaining]:
            rates = {"lr": lr * factor, "weight_decay": weight_decay / factor}
            groups.append({"params": own, **rates, **options})

    layers = [each for each in model.modules() if isinstance(each, Weighted | BatchNorm)]
    head = next((each for each in reversed(layers) if isinstance(each, Weighted)), None)
    for layer, following in itertools.pairwise(layers):
        if isinstance(layer, Weighted) and layer is not head:
            held = isinstance(following, BatchNorm) and not following.statistics_frozen
            factor = 1.0 if held else _UNNORMALIZED_FACTOR
            add([layer.weight], factor, hold_norm=held, row_axes=_row_axes(layer))
    if head is not None:
        shape = head.weight.shape
        inputs = math.prod(shape) / math.prod(shape[axis] for axis in _row_axes(head))
        add([head.weight], min(1.0, head_rate / inputs), **_SGD)
    add(list(remaining.values()), bias_rate, **_SGD)
    return Muon(groups, lr, weight_decay, momentum, ns_steps=ns_steps)


def fine_tuning_adam(
    model: Module, lr: float = 0.01, weight_decay: float = 0.0, body_fraction: float = 0.01
) -> Adam:
    """Adam at `lr` on the last layer with parameters, and at `body_fraction` of that on the rest.

    A rate at which a new head learns in a few dozen steps would undo what the body has learnt.
    """
    head = next(each for each in reversed(model.modules()) if each.parameters()).parameters()
    body = [each for each in model.parameters() if not any(each is own for own in head)]
    groups: list[dict[str, Any]] = [{"params": head}, {"params": body, "lr": lr * body_fraction}]
    return Adam([group for group in groups if group["params"]], lr=lr, weight_decay=weight_decay)


def _row_axes(layer: Weighted) -> tuple[int, ...]:
    produced = len(layer.produce) if isinstance(layer, TensorConv2d) else 0
    return (0, *range(-produced, 0))


# Each takes `params` or the `model`, and those of `fit`'s options that its signature names.
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": Adam,
    "adamw": AdamW,
    "sgd": partial(SGD, momentum=0.9),
    "rmsprop": RMSprop,
    "muon": muon_for,
    "adam-tune": fine_tuning_adam,
}
# Each takes the optimizer and the number of steps in the whole run.
SCHEDULES: dict[str, Callable[[Optimizer, int], Schedule | None]] = {
    "constant": lambda optimizer, steps: None,
    "linear": lambda optimizer, steps: LinearLR(optimizer, 1.0, 0.0, steps),
    "cosine": CosineAnnealingLR,
    "one-cycle": lambda optimizer, steps: OneCycleLR(optimizer, initial_rates(optimizer), steps),
    # PyTorch's patience of 10 would outlast most runs of these small networks.
    "plateau": lambda optimizer, steps: ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
}


@dataclass(frozen=True)
class Update:
    """From gradients to new weights: clipping, the optimizer, and its schedule."""

    optimizer: Optimizer
    schedule: Schedule | None = None
    max_norm: float | None = None

    def __post_init__(self) -> None:
        if self.max_norm is not None and not self.max_norm > 0:
            raise ValueError(f"clip_grad_norm must be above 0; got {self.max_norm}")

    @property
    def lr(self) -> float:
        """The first parameter group's current learning rate."""
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def parameters(self) -> list[Any]:
        """Those of all groups."""
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def step(self) -> None:
        """Apply the gradients of a batch."""
        self.clip()
        with serial_blas:  # Idle BLAS threads spin, and would take cores from the next batch.
            self.optimizer.step()
        self.advance()

    def clip(self) -> None:
        """Scale the gradients down, if there is a limit."""
        if self.max_norm is not None:
            clip_grad_norm_(self.parameters, self.max_norm)

    def advance(self) -> None:
        """Move a schedule on by one step."""
        if isinstance(self.schedule, LRScheduler):
            self.schedule.step()

    def end_epoch(self, loss: float) -> None:
        """Show an epoch's loss to a schedule that watches it."""
        if isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step(loss)

    def check_rate(self, loaded: Mapping[str, Any]) -> None:
        """Refuse a change that the plan cannot show, such as one in a schedule's own function."""
        rate = loaded["optimizer"]["param_groups"][0]["lr"]
        if not math.isclose(rate, self.lr, rel_tol=1e-6):
            raise ValueError(
                f"the schedule has changed: its learning rate is {self.lr:.3g}, not {rate:.3g}"
            )

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state and the schedule's."""
        schedule = None if self.schedule is None else self.schedule.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "schedule": schedule}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict()`."""
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule is not None:
            self.schedule.load_state_dict(state["schedule"])


def initial_rates(optimizer: Optimizer) -> list[float]:
    """Each parameter group's learning rate as it was before any schedule changed it."""
    return [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]


def make_optimizer(optimizer: str | Optimizer, model: Module, /, **options: Any) -> Optimizer:
    """The named optimizer of the model's parameters, with the options that are not None."""
    given = {key: value for key, value in options.items() if value is not None}
    if isinstance(optimizer, Optimizer):
        if given:
            raise ValueError(f"give {' and '.join(given)} to the optimizer itself, not to fit")
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if held.isdisjoint(map(id, model.parameters())):
            raise ValueError("the optimizer has none of this model's parameters: make a new one")
        return optimizer
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"unknown optimizer {optimizer!r}: choose from {', '.join(OPTIMIZERS)}")
    for option in given:
        takers = [k for k, v in OPTIMIZERS.items() if option in inspect.signature(v).parameters]
        if not takers:
            raise ValueError(f"{optimizer} has no option {option!r}")
        if optimizer not in takers:
            raise ValueError(f"{option} is for {' and '.join(takers)}, not {optimizer}")
    make = OPTIMIZERS[optimizer]
    whole = "model" in inspect.signature(make).parameters
    try:
        return make(model if whole else model.parameters(), **given)
    except TypeError as error:
        raise ValueError(f"cannot make {optimizer} with the options {given}: {error}") from error


def make_schedule(schedule: str | Schedule, optimizer: Optimizer, steps: int) -> Schedule | None:
    """The named schedule over `steps` steps, whose highest rate is the optimizer's."""
    if not isinstance(schedule, str):
        if schedule.optimizer is not optimizer:
            raise ValueError("the schedule belongs to another optimizer: pass that as optimizer")
        if isinstance(schedule, ReduceLROnPlateau) and schedule.mode != "min":
            raise ValueError('fit shows a plateau schedule the loss, so it needs mode="min"')
        return schedule
    if schedule not in SCHEDULES:
        raise ValueError(f"unknown schedule {schedule!r}: choose from {', '.join(SCHEDULES)}")
    if schedule in ("linear", "cosine"):  # They go on from the rate that an earlier run left.
        for group, rate in zip(optimizer.param_groups, initial_rates(optimizer), strict=True):
            group["lr"] = rate
    return SCHEDULES[schedule](optimizer, steps)

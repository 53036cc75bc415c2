"""Optimisers and schedules by name, as `fit` and the command line take them."""

from collections.abc import Callable
from functools import partial

from nplayers.autograd.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from nplayers.autograd.schedules import (
    CosineAnnealingLR,
    LRScheduler,
    OneCycleLR,
    ReduceLROnPlateau,
)
from nplayers.layers import Module

Schedule = LRScheduler | ReduceLROnPlateau

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": Adam,
    "adamw": AdamW,
    "sgd": partial(SGD, momentum=0.9),
    "rmsprop": RMSprop,
}
# Each takes the optimiser and the number of steps in the whole run.
SCHEDULES: dict[str, Callable[[Optimizer, int], Schedule | None]] = {
    "constant": lambda optimizer, steps: None,
    "cosine": CosineAnnealingLR,
    "one-cycle": lambda optimizer, steps: OneCycleLR(optimizer, initial_rates(optimizer), steps),
    # PyTorch's patience of 10 would outlast most runs of these small networks.
    "plateau": lambda optimizer, steps: ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
}


def initial_rates(optimizer: Optimizer) -> list[float]:
    """Each parameter group's learning rate as it was before any schedule changed it."""
    return [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]


def make_optimizer(optimizer: str | Optimizer, model: Module, **options: float | None) -> Optimizer:
    """The named optimiser of the model's parameters, with the options that are not None."""
    given = {key: value for key, value in options.items() if value is not None}
    if isinstance(optimizer, Optimizer):
        if given:
            raise ValueError(f"give {' and '.join(given)} to the optimiser itself, not to fit")
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if held.isdisjoint(map(id, model.parameters())):
            raise ValueError("the optimiser has none of this model's parameters: make a new one")
        return optimizer
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"unknown optimizer {optimizer!r}: choose from {', '.join(OPTIMIZERS)}")
    if "momentum" in given and optimizer not in ("sgd", "rmsprop"):
        raise ValueError(f"momentum is for sgd and rmsprop, not {optimizer}")
    return OPTIMIZERS[optimizer](model.parameters(), **given)


def make_schedule(schedule: str | Schedule, optimizer: Optimizer, steps: int) -> Schedule | None:
    """The named schedule over `steps` steps, whose highest rate is the optimiser's."""
    if not isinstance(schedule, str):
        if schedule.optimizer is not optimizer:
            raise ValueError("the schedule belongs to another optimiser: pass that as optimizer")
        if isinstance(schedule, ReduceLROnPlateau) and schedule.mode != "min":
            raise ValueError('fit shows a plateau schedule the loss, so it needs mode="min"')
        return schedule
    if schedule not in SCHEDULES:
        raise ValueError(f"unknown schedule {schedule!r}: choose from {', '.join(SCHEDULES)}")
    return SCHEDULES[schedule](optimizer, steps)

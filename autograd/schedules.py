"""Learning-rate schedules with PyTorch's names, arguments, defaults and results.

Make one after its optimizer, and call its `step()` after the optimizer's. To resume, load the
optimizer's state and then the schedule's.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .optim import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler", "LinearLR", "OneCycleLR", "ReduceLROnPlateau"]


class LRScheduler:
    """The base of the schedules that depend only on `last_epoch`, the count of `step()` calls."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        _note_initial_rates(optimizer)
        self._go_to(0)

    def options(self, index: int) -> dict[str, Any]:
        """What to set in the optimizer's group `index` at `last_epoch`: "lr", at least."""
        raise NotImplementedError

    def step(self) -> None:
        """Move on by one step."""
        self._go_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        """Each group's current learning rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The place in the schedule. Its shape is not saved: that comes from the constructor."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict()`."""
        self._go_to(int(state_dict["last_epoch"]))

    def _go_to(self, step: int) -> None:
        self.last_epoch = step
        for index, group in enumerate(self.optimizer.param_groups):
            group.update(self.options(index))


class _Chained(LRScheduler):
    """A schedule that goes on from a rate that is changed by hand, as PyTorch's do."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        _note_initial_rates(optimizer)
        # How far each group's rate stands above the floor, as a multiple of the formula's.
        # Another schedule may have moved it already.
        self._scales = [
            (group["lr"] - self._floor) / span if (span := group["initial_lr"] - self._floor) else 1
            for group in optimizer.param_groups
        ]
        super().__init__(optimizer)

    def options(self, index: int) -> dict[str, Any]:
        return {"lr": self._floor + self._scales[index] * self._height(index, self.last_epoch)}

    def step(self) -> None:
        self._scales = self._next_scales()
        super().step()

    def state_dict(self) -> dict[str, Any]:
        scales = self._next_scales()
        return super().state_dict() | ({} if set(scales) == {1} else {"scales": scales})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        scales = state_dict.get("scales", [1] * len(self._scales))
        self._scales = [float(scale) for scale, _ in zip(scales, self._scales, strict=True)]
        super().load_state_dict(state_dict)

    @property
    def _floor(self) -> float:
        return 0.0

    def _height(self, index: int, step: int) -> float:
        """How far the formula puts a group's rate above the floor."""
        raise NotImplementedError

    def _next_scales(self) -> list[float]:
        scales = list(self._scales)
        for index, group in enumerate(self.optimizer.param_groups):
            above, height = group["lr"] - self._floor, self._height(index, self.last_epoch)
            if not height:  # From the bottom, PyTorch adds the formula's rise to the rate.
                scales[index] = 1 + above / (self._height(index, self.last_epoch + 1) or math.inf)
            elif group["lr"] != self.options(index)["lr"]:
                scales[index] = above / height
        return scales


class LinearLR(_Chained):
    """The initial rate times a factor that goes from `start_factor` to `end_factor`, and stays.

    A rate that is changed by hand is scaled from there on, until the factor is 0.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1 and total_iters >= 1):
            raise ValueError(
                "LinearLR needs start_factor in (0, 1], end_factor in [0, 1] and total_iters of at "
                f"least 1; got {start_factor}, {end_factor} and {total_iters}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def _height(self, index: int, step: int) -> float:
        factor = _linear(self.start_factor, self.end_factor, min(1, step / self.total_iters))
        return float(self.optimizer.param_groups[index]["initial_lr"] * factor)


class CosineAnnealingLR(_Chained):
    """lr = eta_min + (initial lr − eta_min) · (1 + cos(π t / T_max)) / 2 at step t.

    A rate that is changed by hand is annealed from there on, to the same `eta_min`.
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        if T_max < 1:
            raise ValueError(f"T_max must be at least 1; got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    @property
    def _floor(self) -> float:
        return self.eta_min

    def _height(self, index: int, step: int) -> float:
        initial = self.optimizer.param_groups[index]["initial_lr"]
        return _cosine(initial - self.eta_min, 0, step / self.T_max)


class OneCycleLR(LRScheduler):
    """Rise from max_lr / div_factor to max_lr, then fall to the start / final_div_factor.

    The rise takes the fraction `pct_start` of `total_steps` (or of epochs × steps_per_epoch). With
    `cycle_momentum`, the momentum (Adam's β₁) falls to `base_momentum` and rises again.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        if self.total_steps < 1:
            raise ValueError("give total_steps, or epochs and steps_per_epoch, of at least 1")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1; got {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be cos or linear; got {anneal_strategy!r}")
        groups = len(optimizer.param_groups)
        self.max_lr = list(max_lr) if isinstance(max_lr, Sequence) else [max_lr] * groups
        if len(self.max_lr) != groups:
            raise ValueError(f"max_lr has {len(self.max_lr)} values for {groups} parameter groups")
        self.pct_start, self.anneal_strategy = pct_start, anneal_strategy
        self.div_factor, self.final_div_factor = div_factor, final_div_factor
        self.cycle_momentum = cycle_momentum
        self.base_momentum, self.max_momentum = base_momentum, max_momentum
        super().__init__(optimizer)

    def options(self, index: int) -> dict[str, Any]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"the cycle has {self.total_steps} steps, and all were taken")
        peak, group = self.max_lr[index], self.optimizer.param_groups[index]
        start = peak / self.div_factor
        options: dict[str, Any] = {"lr": self._between(start, peak, start / self.final_div_factor)}
        if self.cycle_momentum:
            momentum = self._between(self.max_momentum, self.base_momentum, self.max_momentum)
            if "betas" in group:
                options["betas"] = (momentum, group["betas"][1])
            else:
                options["momentum"] = momentum
        return options

    def _between(self, start: float, middle: float, end: float) -> float:
        anneal = _cosine if self.anneal_strategy == "cos" else _linear
        last, peak = self.total_steps - 1, self.pct_start * self.total_steps - 1
        step = min(self.last_epoch, last)
        if step <= peak:
            return anneal(start, middle, step / peak if peak else 1.0)
        return anneal(middle, end, (step - peak) / (last - peak))


class ReduceLROnPlateau:
    """Multiply the learning rate by `factor` after more than `patience` epochs without progress.

    Progress is a metric better than the best so far by `threshold`, a fraction of it ("rel") or an
    amount ("abs"). After a cut, `cooldown` epochs do not count. A cut under `eps` is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be min or max; got {mode!r}")
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f"threshold_mode must be rel or abs; got {threshold_mode!r}")
        if not 0 < factor < 1:
            raise ValueError(f"factor must be between 0 and 1; got {factor}")
        self.optimizer, self.factor, self.min_lr, self.eps = optimizer, factor, min_lr, eps
        self.patience, self.cooldown = patience, cooldown
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        _note_initial_rates(optimizer)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: float) -> None:
        """Take an epoch's metric, such as its validation loss."""
        if self._is_progress(float(metrics)):
            self.best, self.num_bad_epochs = float(metrics), 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group in self.optimizer.param_groups:
                lower = max(group["lr"] * self.factor, self.min_lr)
                if group["lr"] - lower > self.eps:
                    group["lr"] = lower

    def get_last_lr(self) -> list[float]:
        """Each group's current learning rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The best metric and the counters. The rates themselves are the optimizer's state."""
        return {key: getattr(self, key) for key in ("best", "num_bad_epochs", "cooldown_counter")}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict()`."""
        self.best = float(state_dict["best"])
        self.num_bad_epochs = int(state_dict["num_bad_epochs"])
        self.cooldown_counter = int(state_dict["cooldown_counter"])

    def _is_progress(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar


def _note_initial_rates(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", group["lr"])


def _cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _linear(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction

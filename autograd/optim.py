"""Optimizers and gradient clipping, with PyTorch's names, arguments, defaults and results.

A step rebinds each parameter's array and never writes into it, so a backward pass that is still
pending keeps the weights of its forward pass. The optimizer's own state is updated in place.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import updates
from .backend import Array, array_module, as_type, device_of, to_device, to_host
from .tensor import Tensor
from .views import refresh_views

__all__ = ["SGD", "Adam", "AdamW", "Muon", "Optimizer", "RMSprop"]

Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]
State = Mapping[str, Any]

# The averages of a weight without gradient (behind a dead ReLU) decay into denormal numbers and
# stick there, which slows many CPUs severalfold. C flushes them at each step, and NumPy this often.
_FLUSH_EVERY = 32

# Muon's factor of the learning rate for a matrix of so many rows and columns.
_MUON_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class Optimizer:
    """The base of the optimizers: a subclass gives `buffers` and `update`.

    `params` holds parameters, or groups of them such as `{"params": [...], "lr": 0.1}` whose keys
    override `defaults`. The groups are in `param_groups`, where their options may be changed.
    """

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        given: list[Any] = [] if isinstance(params, Tensor) else list(params)
        if not given:
            raise ValueError("an optimizer needs a list of parameters, such as model.parameters()")
        groups = given if isinstance(given[0], Mapping) else [{"params": given}]
        self.param_groups: list[dict[str, Any]] = [
            {**defaults, **group, "params": _leaves(group["params"])} for group in groups
        ]
        for group in self.param_groups:
            _check_options(group)
        self._parameters: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        self._state: dict[Tensor, dict[str, Any]] = {p: {} for p in self._parameters}
        if len(self._state) < len(self._parameters):
            raise ValueError("a parameter was given to the optimizer twice")

    def buffers(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """The names of the arrays kept for each parameter, which start as zeros of its shape."""
        raise NotImplementedError

    def update(
        self, weight: Array, grad: Array, state: dict[str, Any], group: Mapping[str, Any]
    ) -> Array:
        """The new weight. `state` has the buffers and "step", which counts from 1."""
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the parameters' gradients, or without `set_to_none`, make them zeros."""
        for parameter in self._parameters:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = array_module(parameter.grad).zeros_like(parameter.grad)

    def step(self) -> None:
        """Update every parameter that has a gradient."""
        # A subclass's `update` may read what a kernel gives it, so its kernels cannot wait.
        is_ours = getattr(self.update, "__func__", None) is KernelOptimizer.update
        with updates.together() if is_ours else contextlib.nullcontext():
            self._update_each()
        for parameter in self._parameters:
            if parameter._views:
                refresh_views(parameter)

    def _update_each(self) -> None:
        for group in self.param_groups:
            names, options = self.buffers(group), _options(group)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                weight, state = parameter.data, self.ready_state(parameter, names)
                state["step"] += 1
                new = self.update(weight, parameter.grad, state, options)
                parameter.data = array_module(weight).asarray(new, dtype=weight.dtype)
                if state["step"] % _FLUSH_EVERY == 0 and device_of(weight) == "cpu":
                    for name in names:
                        state[name] *= abs(state[name]) >= np.finfo(weight.dtype).tiny

    def ready_state(self, parameter: Tensor, names: Sequence[str]) -> dict[str, Any]:
        """A parameter's count of steps so far, and its buffers."""
        state = self._state[parameter]
        if "step" not in state or (names and names[0] not in state):  # Momentum may come later.
            state["step"] = 0
        for name in names:
            state[name] = _buffer_like(parameter.data, state.get(name))
        return state

    def state_dict(self) -> dict[str, Any]:
        """The groups' options and, in the parameters' order, host copies of their state."""
        return {
            "param_groups": [_options(group) for group in self.param_groups],
            "state": [_copy(self._state[parameter]) for parameter in self._parameters],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a `state_dict()`. One that does not fit changes nothing."""
        groups, states = state_dict["param_groups"], state_dict["state"]
        if (len(groups), len(states)) != (len(self.param_groups), len(self._parameters)):
            raise ValueError(
                f"the state is of {len(states)} parameters in {len(groups)} groups, but the "
                f"optimizer has {len(self._parameters)} in {len(self.param_groups)}"
            )
        remaining = iter(states)
        for own, group in zip(self.param_groups, groups, strict=True):
            if missing := sorted(own.keys() - group.keys() - {"params", "initial_lr"}):
                raise ValueError(f"the state is not {type(self).__name__}'s: it lacks {missing}")
            _check_options(group)
            for parameter in own["params"]:
                _check_state(next(remaining), self.buffers(group), parameter.shape)
        for own, group in zip(self.param_groups, groups, strict=True):
            own.update(_options(group))
        self._state = {p: _copy(s) for p, s in zip(self._parameters, states, strict=True)}


class KernelOptimizer(Optimizer):
    """The library's optimizers, whose `update` is in two parts, so that it can be replayed.

    `numbers` runs before every replayed step. `apply` is recorded once, and of the group it may
    read only the options named in `fixed`.
    """

    fixed: tuple[str, ...] = ()

    def form(self, group: State) -> tuple[Any, ...]:
        """The buffers' names and the `fixed` options, for which a recording of `apply` holds."""
        return self.buffers(group), *[group[key] for key in self.fixed]

    def numbers(self, group: State, step: int) -> tuple[float, ...]:
        """The numbers for the kernel in `updates.py`."""
        raise NotImplementedError

    def apply(
        self, weight: Array, grad: Array, numbers: Array, state: State, group: State
    ) -> Array:
        """The new weight. `state` has exactly the buffers."""
        raise NotImplementedError

    def update(
        self, weight: Array, grad: Array, state: dict[str, Any], group: Mapping[str, Any]
    ) -> Array:
        numbers = np.array(self.numbers(group, state["step"]), np.float64)
        buffers = {name: state[name] for name in self.buffers(group)}
        return self.apply(weight, grad, numbers, buffers, group)


class SGD(KernelOptimizer):
    """Gradient descent: b = momentum·b + (1 − dampening)·g, and w = w − lr·b.

    g includes weight_decay·w, and b starts as g. Nesterov's form steps along g + momentum·b.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "nesterov": nesterov})

    def buffers(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def numbers(self, group: State, step: int) -> tuple[float, ...]:
        fraction = 1.0 if step == 1 else 1 - float(group["dampening"])
        rate, momentum, decay = group["lr"], group["momentum"], group["weight_decay"]
        return rate, momentum, fraction, bool(group["nesterov"]), decay, 1.0

    def apply(
        self, weight: Array, grad: Array, numbers: Array, state: State, group: State
    ) -> Array:
        return updates.sgd_step(weight, grad, numbers, state.get("momentum_buffer"))


class Adam(KernelOptimizer):
    """Adam: w = w − lr·m̂ / (√v̂ + eps), with m̂ and v̂ the unbiased running means of g and g².

    g includes weight_decay·w. With `amsgrad`, v̂ comes from the largest running mean so far.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"amsgrad": amsgrad})

    def buffers(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(("max_exp_avg_sq",) if group["amsgrad"] else ()))

    def numbers(self, group: State, step: int) -> tuple[float, ...]:
        rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        decay = self._decay(rate, float(group["weight_decay"]))
        # Both bias corrections go into two numbers, which saves two passes over the arrays.
        root = (1 - beta2**step) ** 0.5
        return rate * root / (1 - beta1**step), beta1, beta2, float(group["eps"]) * root, *decay

    def apply(
        self, weight: Array, grad: Array, numbers: Array, state: State, group: State
    ) -> Array:
        buffers = state["exp_avg"], state["exp_avg_sq"], state.get("max_exp_avg_sq")
        return updates.adam_step(weight, grad, numbers, *buffers)

    def _decay(self, rate: float, decay: float) -> tuple[float, float]:
        """The weight's factors in the gradient, and in the new weight."""
        return decay, 1.0


class AdamW(Adam):
    """Adam with decoupled weight decay: each step first scales w by 1 − lr·weight_decay."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def _decay(self, rate: float, decay: float) -> tuple[float, float]:
        return 0.0, 1 - rate * decay


class RMSprop(KernelOptimizer):
    """RMSprop: w = w − lr·g / (√v + eps), with v the running mean of g² (decay `alpha`).

    g includes weight_decay·w. `centered` makes v the variance; `momentum` sums the scaled steps.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"momentum": momentum, "centered": centered})

    def buffers(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ("square_avg", *(name for name, used in optional.items() if used))

    def numbers(self, group: State, step: int) -> tuple[float, ...]:
        return (*(group[key] for key in ("lr", "alpha", "momentum", "eps", "weight_decay")), 1.0)

    def apply(
        self, weight: Array, grad: Array, numbers: Array, state: State, group: State
    ) -> Array:
        buffers = state["square_avg"], state.get("grad_avg"), state.get("momentum_buffer")
        return updates.rmsprop_step(weight, grad, numbers, *buffers)


class Muon(KernelOptimizer):
    """Step along the momentum, with all its singular values brought near to 1.

    By Keller Jordan and others (2024), it orthogonalizes by Newton-Schulz iteration.

    A weight counts as a matrix with a row for each index of `row_axes`: so a bank of filters has a
    row for each filter. Each step first scales the weight by 1 − lr·weight_decay, or with
    `hold_norm`, to the norm √rows. That suits a layer before a BatchNorm, whose scale is free:
    `lr` is then the fraction of the weight that a step changes.

    Vectors, and groups with `orthogonalize=False`, follow `SGD` with the same momentum and decay.
    The other arguments are those of PyTorch's Muon, which takes only matrices.
    """

    fixed = (
        "orthogonalize",
        "row_axes",
        "ns_coefficients",
        "ns_steps",
        "eps",
        "hold_norm",
        "adjust_lr_fn",
    )

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        hold_norm: bool = False,
        row_axes: Sequence[int] = (0,),
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "hold_norm": hold_norm,
            "row_axes": row_axes,
            "orthogonalize": True,
        }
        super().__init__(params, defaults)
        for group in self.param_groups:
            _check_muon(group)

    def buffers(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def numbers(self, group: State, step: int) -> tuple[float, ...]:
        rate = float(group["lr"])
        kept = 1 - rate * float(group["weight_decay"])
        return rate, group["momentum"], 1.0, bool(group["nesterov"]), 0.0, kept

    def apply(
        self, weight: Array, grad: Array, numbers: Array, state: State, group: State
    ) -> Array:
        velocity, eps = state["momentum_buffer"], float(group["eps"])
        if weight.ndim < 2 or not group["orthogonalize"]:
            return updates.sgd_step(weight, grad, numbers, velocity)
        leading = tuple(axis % weight.ndim for axis in group["row_axes"])
        axes = leading, tuple(axis for axis in range(weight.ndim) if axis not in leading)
        rows, columns = (math.prod(weight.shape[axis] for axis in some) for some in axes)
        factor = _MUON_ADJUSTMENTS[group["adjust_lr_fn"] or "original"](rows, columns)
        norm = math.sqrt(rows) if group["hold_norm"] else 0.0
        iteration = tuple(map(float, group["ns_coefficients"])), int(group["ns_steps"])
        form = updates.MuonForm(axes, *iteration, factor, norm, eps)
        return updates.muon(weight, grad, numbers, velocity, form)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients down so that their norm, as one vector, is at most `max_norm`.

    Returns the norm that they had. As in PyTorch, the factor is max_norm / (norm + 1e-6).
    """
    power = float(norm_type)
    if not (max_norm >= 0 and power > 0):
        raise ValueError(f"max_norm must be 0 or more, norm_type above 0; got {max_norm}, {power}")
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    pairs = [(each, each.grad) for each in listed if each.grad is not None and each.size]
    if not pairs:
        return Tensor(np.float32(0))
    norm, grads = updates.clipped(*(grad for _, grad in pairs), max_norm=max_norm, power=power)
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
    for (parameter, _), grad in zip(pairs, grads, strict=True):
        parameter.grad = grad
    return Tensor(as_type(norm, grads[0].dtype))


def _leaves(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """A group's parameters as a list. Anything but a leaf would never be updated."""
    listed = [params] if isinstance(params, Tensor) else list(params)
    for each in listed:
        if not (isinstance(each, Tensor) and each.is_leaf):
            kind = "computed tensor" if isinstance(each, Tensor) else type(each).__name__
            raise ValueError(f"an optimizer takes parameters themselves, not a {kind}")
    return listed


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's options as Python numbers: a NumPy float64 would promote float32 arrays."""
    return {key: _plain(value) for key, value in group.items() if key != "params"}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _buffer_like(weight: Array, buffer: Array | None) -> Array:
    """The buffer on the weight's device and in its dtype, which `Module.to` may have changed."""
    if buffer is None:
        return array_module(weight).zeros(weight.shape, weight.dtype)
    if type(buffer) is type(weight) and buffer.dtype == weight.dtype:
        return buffer
    return to_device(buffer, device_of(weight)).astype(weight.dtype, copy=False)


def _copy(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value if key == "step" else to_host(value).copy() for key, value in state.items()}


def _check_options(group: Mapping[str, Any]) -> None:
    for key in ("lr", "eps", "weight_decay", "momentum", "dampening", "alpha"):
        if not 0 <= group.get(key, 0) < float("inf"):
            raise ValueError(f"{key} must be a finite number, 0 or more; got {group[key]}")
    betas = group.get("betas", (0, 0))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 to below 1; got {betas}")


def _check_state(state: Mapping[str, Any], names: tuple[str, ...], shape: tuple[int, ...]) -> None:
    if state and not (isinstance(state.get("step"), int) and state["step"] > 0):
        raise ValueError(f"the state's step count is {state.get('step')!r}")
    for name in names if state else ():
        if (found := getattr(state.get(name), "shape", None)) != shape:
            raise ValueError(f"the state's {name} has shape {found}, but its parameter {shape}")


def _check_muon(group: Mapping[str, Any]) -> None:
    if (name := group["adjust_lr_fn"]) not in (None, *_MUON_ADJUSTMENTS):
        raise ValueError(f"adjust_lr_fn must be {' or '.join(_MUON_ADJUSTMENTS)}; got {name!r}")
    if len(group["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients must be three numbers; got {group['ns_coefficients']}")
    if not (isinstance(steps := group["ns_steps"], int | np.integer) and steps > 0):
        raise ValueError(f"ns_steps must be a whole number, 1 or more; got {steps!r}")
    if group["momentum"] >= 1:
        raise ValueError(f"Muon's momentum must be below 1; got {group['momentum']}")
    axes = group["row_axes"]
    for rank in {parameter.ndim for parameter in group["params"] if parameter.ndim > 1}:
        if len({axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
            raise ValueError(f"row_axes {axes} are not distinct axes of a weight with {rank}")

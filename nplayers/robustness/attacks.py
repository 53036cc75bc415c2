"""Adversarial images: L∞ attacks on pixels in 0 to 1."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nplayers.artifact.info import LOGITS, ModelInfo, as_logits
from nplayers.artifact.inputs import check_scale
from nplayers.autograd import Tensor, grad
from nplayers.autograd.backend import Array, array_module, to_host
from nplayers.autograd.tensor import unshared
from nplayers.datasets import Dataset, batches
from nplayers.kernels import engine
from nplayers.layers import Module, Sequential, Sigmoid, Softmax
from nplayers.layers.module import evaluation_mode
from nplayers.layers.shaping import cat
from nplayers.training.evaluation import model_inputs, numbered_for, output_kind

# Corners of the ε-box at which an image without a gradient is tried. Each costs a step.
_PROBES = 8
# Logits this far apart, if taken from probabilities, come from ones at float32's limit.
_SATURATED = 80


class MaskedGradientError(ValueError):
    """A model's outputs depend on the pixels, but its gradient does not say how."""


def fgsm(
    model: Module, images: ArrayLike, labels: ArrayLike, epsilon: float, *, batch_size: int = 128
) -> np.ndarray:
    """The fast gradient sign method: `clip(x + ε sign(∇ₓ cross-entropy), 0, 1)`.

    `images` are uint8, or floats in 0 to 1. The result is a NumPy array of floats in 0 to 1. The
    model runs in evaluation mode, and keeps its weights, gradients and mode. Where an image has
    a zero gradient, that of a random point within ε is used, with a warning. A model that hides its
    gradient, by rounding say, is refused.
    """
    return _attack_all(Attack.named("fgsm", epsilon), model, images, labels, batch_size)


def pgd(
    model: Module,
    images: ArrayLike,
    labels: ArrayLike,
    epsilon: float,
    *,
    steps: int = 20,
    step_size: float | None = None,
    random_start: bool = True,
    seed: int = 0,
    batch_size: int = 128,
) -> np.ndarray:
    """Projected gradient descent: repeated steps of `fgsm` that stay within ε of each pixel.

    It starts at a uniformly random point within ε, and a step is 2.5 ε / steps by default.
    """
    attack = Attack(epsilon, steps, step_size, seed if random_start else None)
    return _attack_all(attack, model, images, labels, batch_size)


class Attacked(NamedTuple):
    """A batch of adversarial images, with two masks taken at the attack's first step.

    Attributes:
        zero_gradient: Where the loss's gradient is zero in the model's precision.
        stuck: Those of them around which the model's outputs are constant, at every point tried.
    """

    images: Array
    labels: np.ndarray
    zero_gradient: Array
    stuck: Array


@dataclass(frozen=True)
class Attack:
    """Steps along the sign of the gradient, from a random start if there is a seed."""

    epsilon: float
    steps: int
    step_size: float | None
    seed: int | None

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon <= 1:
            raise ValueError(
                f"epsilon is on the pixels' scale of 0 to 1, such as 8/255, not {self.epsilon}"
            )
        if self.steps < 1:
            raise ValueError(f"an attack takes at least one step, not {self.steps}")
        if self.step_size is not None and not 0 <= self.step_size < np.inf:
            raise ValueError(f"the step size must be finite and not negative: {self.step_size}")

    @classmethod
    def named(cls, name: str, epsilon: float, steps: int = 20, seed: int = 0) -> "Attack":
        """The attack "fgsm" or "pgd"."""
        if name not in ("fgsm", "pgd"):
            raise ValueError(f"unknown attack {name!r}: choose fgsm or pgd")
        return cls(epsilon, 1, epsilon, None) if name == "fgsm" else cls(epsilon, steps, None, seed)

    def run(self, model: Module, data: Dataset, batch_size: int) -> Iterator[Attacked]:
        """Attack `data` a batch at a time, on the model's device."""
        return (batch for (batch,) in run_attacks([self], model, data, batch_size))

    def _climb(
        self,
        network: "_Network",
        clean: Array,
        labels: np.ndarray,
        rng: np.random.Generator | None,
        at_clean: Callable[[], tuple[Array, Array, Array]],
    ) -> Attacked:
        """The attack on one batch. `at_clean` gives `_ascent` at the images as they are."""
        # Python numbers keep float32 arrays in float32.
        epsilon, x, xp = float(self.epsilon), clean, array_module(clean)
        step = float(2.5 * epsilon / self.steps if self.step_size is None else self.step_size)
        low, high = xp.maximum(x - epsilon, 0), xp.minimum(x + epsilon, 1)
        if rng is not None:
            start = rng.uniform(-epsilon, epsilon, x.shape).astype(x.dtype)
            x = xp.clip(x + xp.asarray(start), low, high)
        for index in range(self.steps if epsilon else 1):
            direction, saturated, _ = at_clean() if x is clean else _ascent(network, x, labels)
            if index == 0:
                stuck = _is_zero(direction)
                zero_gradient = stuck | saturated
                if stuck.any():
                    x, stuck = _leave_plateau(network, x, labels, stuck, low, high)
            x = xp.clip(x + step * xp.sign(direction), low, high)
        if not xp.isfinite(x).all():
            raise ValueError("the model's gradient is NaN, so it cannot be attacked")
        return Attacked(x, labels, zero_gradient, stuck)


def run_attacks(
    attacks: Sequence[Attack], model: object, data: Dataset, batch_size: int
) -> Iterator[list[Attacked]]:
    """Each batch of `data` under every attack. Those with no random start share a gradient."""
    if not isinstance(model, Module):
        raise TypeError(
            f"an attack needs a model's gradients, and a {type(model).__name__} has none: "
            "use load_checkpoint, or give attack_curves a model as its source"
        )
    info = ModelInfo.of(model)
    check_scale(data.take(slice(batch_size)), info)
    network = _Network.of(model, data)
    rngs = [None if each.seed is None else np.random.default_rng(each.seed) for each in attacks]
    for batch in batches(data, batch_size):
        _check_inputs(batch.inputs, info)
        x = model_inputs(model, batch.inputs)
        at_clean = functools.cache(functools.partial(_ascent, network, x, batch.labels))
        with evaluation_mode(model), _frozen(model), engine_for(model):
            found = [
                attack._climb(network, x, batch.labels, rng, at_clean)
                for attack, rng in zip(attacks, rngs, strict=True)
            ]
        yield found


def _check_inputs(inputs: Array, info: ModelInfo) -> None:
    """Refuse samples for which a change of up to ε within 0 to 1 has no meaning."""
    least, most = inputs.min(), inputs.max()
    if "audio" in (info.preprocessing or {}):
        problem = "and this model takes sound, which goes from -1 to 1"
    elif info.categories:
        problem = "and this model takes categories, which cannot change by a little"
    elif np.isnan(least):
        problem = "and these samples have missing values, which cannot change by a little"
    elif inputs.dtype != np.uint8 and not 0 <= least <= most <= 1:
        advice = "train on samples in that range, and normalize inside the model"
        problem = f"not {least:g} to {most:g}: {advice}"
    else:
        return
    raise ValueError(f"attacks take uint8 pixels or floats in 0 to 1, {problem}")


def engine_for(model: object) -> AbstractContextManager[str]:
    """The engine that would train `model`, from the first image on. A program keeps its own."""
    is_for_c = isinstance(model, Module) and model.device == "cpu" and model.dtype == np.float32
    return engine.training(is_for_c, quiet=True)


class _Network(NamedTuple):
    """What an attack differentiates, and whether that gives logits or probabilities."""

    model: Module
    outputs: str

    @classmethod
    def of(cls, model: Module, data: Dataset) -> "_Network":
        """Without a last softmax or sigmoid layer, since one that saturates has no gradient."""
        if type(model) is Sequential and len(model) > 1 and type(model[-1]) in (Softmax, Sigmoid):
            body = Sequential(*list(model)[:-1])
            if output_kind(body, data) == LOGITS:
                return cls(body, LOGITS)
        return cls(model, output_kind(model, data))


def _leave_plateau(
    network: _Network, x: Array, labels: np.ndarray, stuck: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """Move the `stuck` images along the gradient at a random corner; and which still have none."""
    xp, rng = array_module(x), np.random.default_rng(0)
    each = (len(x), *[1] * (x.ndim - 1))
    logits, changed = _ascent(network, x, labels)[2], xp.zeros_like(stuck)
    for _ in range(_PROBES):
        # One corner for all images, so that the result does not depend on the batch size.
        corner = xp.where(xp.asarray(rng.random(x.shape[1:]) < 0.5), low, high)
        direction, _, there = _ascent(network, corner, labels)
        found = stuck & ~_is_zero(direction)
        uphill = xp.where(direction > 0, high, xp.where(direction < 0, low, corner))
        x, stuck = xp.where(found.reshape(each), uphill, x), stuck & ~found
        changed = changed | (there != logits).any(axis=1)
        if not stuck.any():
            break
    spread = logits.max(axis=1) - logits.min(axis=1)
    if network.outputs != LOGITS and (stuck & (spread > _SATURATED)).any():
        raise MaskedGradientError(
            "the model's probabilities round to 0 and 1, where they have no gradient, so it would "
            "only look robust: return the logits from its forward, or attack it with another "
            "model's gradients (--source, or source= of attack_curves)"
        )
    if (stuck & changed).any():
        raise MaskedGradientError(
            "the model's outputs change with the pixels but its gradient is zero, as after "
            "rounding or a threshold, so it would only look robust: attack it with another model's "
            "gradients (--source, or source= of attack_curves)"
        )
    return x, stuck


def _is_zero(direction: Array) -> Array:
    return ~direction.reshape(len(direction), -1).any(axis=1)


def _ascent(network: _Network, x: Array, labels: np.ndarray) -> tuple[Array, Array, Array]:
    """A positive multiple of each image's cross-entropy gradient, where it underflows, and logits.

    With p the softmax, the gradient by the logits is (1 − p[label]) × (q − one-hot), where q is
    the softmax of the wrong classes alone. The first factor vanishes for a confident model, which
    would then look robust. It has no bearing on the sign, so it is left out.
    """
    xp = array_module(x)
    inputs = Tensor(x, requires_grad=True)
    outputs = network.model(unshared(inputs))
    logits = as_logits(outputs, network.outputs, "classification", Tensor.log, cat)
    if len(logits.shape) != 2 or logits.shape[1] < 2:
        raise ValueError(f"attacks need logits of two or more classes, not shape {logits.shape}")
    if labels.max() >= logits.shape[1]:
        raise ValueError(f"label {labels.max()} is beyond the model's {logits.shape[1]} classes")
    right = xp.asarray(labels[:, None] == np.arange(logits.shape[1]))
    wrong = xp.where(right, -np.inf, logits.data)
    rival = wrong.max(axis=1, keepdims=True)
    odds = xp.exp(wrong - rival)
    (direction,) = grad(logits, [inputs], odds / odds.sum(axis=1, keepdims=True) - right)
    lead = logits.data.max(axis=1) - rival[:, 0]
    return direction, xp.exp(-lead) == 0, logits.data


@contextmanager
def _frozen(model: Module) -> Iterator[None]:
    """Spare the backward pass the weights' gradients."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True


def _attack_all(
    attack: Attack, model: Module, images: ArrayLike, labels: ArrayLike, batch_size: int
) -> np.ndarray:
    data = numbered_for(model, (to_host(images), to_host(labels)))
    result = np.empty((len(data), *data.sample_shape), model.dtype)
    done = zero_gradient = stuck = 0
    for batch in attack.run(model, data, batch_size):
        result[done : done + len(batch.labels)] = to_host(batch.images)
        done += len(batch.labels)
        zero_gradient += int(batch.zero_gradient.sum())
        stuck += int(batch.stuck.sum())
    if zero_gradient:
        warnings.warn(describe_zero_gradient(zero_gradient / done, stuck / done), stacklevel=3)
    return result


def describe_zero_gradient(fraction: float, stuck: float) -> str:
    """What to tell a user about the fractions that `Attacked` marks."""
    text = f"the loss gradient is zero for {100 * fraction:.3g}% of the images"
    if fraction > stuck:
        text += (
            f"; {100 * (fraction - stuck):.3g}% were attacked all the same, through the gap "
            "between the logits or the gradient nearby"
        )
    if stuck:
        text += (
            f"; {100 * stuck:.3g}% gave the attack no direction, as the outputs are constant "
            "around them"
        )
    return text

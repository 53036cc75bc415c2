"""A fold compared with its model, and a user's `lower` with its `forward`."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, Shape, to_device, to_host
from nplayers.layers import Module, lower
from nplayers.layers.module import hook
from nplayers.runtime import Binarize, Primitive, Program, as_floats, chains, primitive

# The difference, over the largest output, that rounding and the default tolerance stay well within.
_AGREEMENT = 2e-3
# A fold may lose this many times what the model itself loses to rounding.
_NOISE_MARGIN = 8
# Samples that go through the model at once, which bounds its memory.
_CHUNK = 64
# The sizes of the inputs on which a `lower` is tried: limits and saturation show only at some.
_PROBE_SIZES = (0.1, 0.1, 1.0, 1.0, 1.0, 1.0, 10.0, 10.0, 100.0, 100.0)


class FoldError(ValueError):
    """A folded program does not give its model's outputs."""


class LoweringError(ValueError):
    """A layer's `lower` describes another function than its `forward`."""


class _Lowered(NamedTuple):
    """What a layer's `lower` returned for samples of `shape`."""

    layer: Module
    stages: primitive.Stages
    shape: Shape


def check_fold(program: Program, model: Module, samples: Any) -> None:
    """Raise `FoldError` unless `program` gives `model`'s outputs on a batch of samples.

    They may differ by what the fold's tolerance allows, and by a few times what the model
    itself loses to rounding. The model runs in evaluation mode, and is left as it was.
    """
    batch = to_host(samples.data if isinstance(samples, Tensor) else samples)
    found = program(batch)
    if not len(found):
        raise ValueError("a fold cannot be checked on no samples")
    x = as_floats(np.asarray(batch), model.dtype)
    with _evaluating(model):
        expected = _outputs(model, x)
    if not np.isfinite(expected).all():
        raise ValueError("a fold cannot be checked on samples for which the model gives NaN or inf")
    if found.shape != expected.shape:
        raise FoldError(f"the folded model gives shape {found.shape}, the model {expected.shape}")

    # Rounding can flip a sign, so with such a layer a few samples may differ by any amount.
    places = chains.walk(program.stages, program.input_shape)
    share = 0.9 if any(isinstance(stage, Binarize) for stage, _ in places) else 1.0

    def difference(outputs: Array) -> float:
        return float(np.quantile(_differences(outputs, expected), share, method="higher"))

    error, largest = difference(found), float(np.abs(expected).max())
    allowed = largest * max(_AGREEMENT, 10 * program.report.get("tolerance", 0))
    if error > allowed:
        with _evaluating(exact := copy.deepcopy(model).to(dtype=np.float64)):
            allowed += _NOISE_MARGIN * difference(_outputs(exact, x.astype(np.float64)))
    if not error <= allowed:
        raise FoldError(
            f"the folded model differs from the model by {error:.3g} on outputs of up to "
            f'{largest:.3g}: fold it with a lower tolerance, or with strategy="layers"'
        )


def checked_lower(model: Module, shape: Shape) -> list[Primitive]:
    """`lower`, with each user's `lower` that it calls compared with that layer's `forward`."""
    names = {id(layer): name for name, layer in model.named_modules()}
    calls: list[_Lowered] = []
    try:
        with contextlib.ExitStack() as stack:
            for layer in model.modules():
                if not hook(layer, "lower").__module__.startswith("nplayers."):
                    stack.enter_context(_recording(layer, calls))
            return lower(model, shape)
    finally:  # A wrong shape fails in a later layer, and the cause should be named instead.
        for call in calls:
            if problem := _contradiction(*call):
                place = f" (layer {name})" if (name := names[id(call.layer)]) else ""
                raise LoweringError(
                    f"{type(call.layer).__name__}{place} has a lower() of your own that "
                    f"contradicts its forward(): {problem}"
                )


@contextlib.contextmanager
def _recording(layer: Module, calls: list[_Lowered]) -> Iterator[None]:
    """Note each call of `layer.lower`: only its callers know the shape that the layer gets."""
    lowering, attributes = layer.lower, vars(layer)
    overridden = "lower" in attributes

    def recorded(input_shape: Shape) -> list[Primitive]:
        stages = lowering(input_shape)
        chains.shapes(chains.as_stages(stages), input_shape)
        calls.append(_Lowered(layer, tuple(stages), input_shape))
        return stages

    attributes["lower"] = recorded
    try:
        yield
    finally:
        del attributes["lower"]
        if overridden:
            attributes["lower"] = lowering


def _contradiction(layer: Module, stages: primitive.Stages, shape: Shape) -> str | None:
    """How `stages` differ from `layer` on random inputs, if they do."""
    after = chains.shapes(stages, shape)[-1]
    x = np.random.default_rng(0).standard_normal((len(_PROBE_SIZES), *shape))
    x = (x.T * _PROBE_SIZES).T.astype(layer.dtype)
    x[4:6] = np.abs(x[4:6])  # For a layer that is only meant for positive inputs.
    exact = [stage.map_arrays(primitive.host_float64) for stage in stages]
    with _evaluating(layer), np.errstate(all="ignore"):
        expected, found = _outputs(layer, x), chains.run(exact, x.astype(np.float64))
        if expected.shape[1:] != after:
            return f"it gives shape {after}, and forward() {expected.shape[1:]}"
        sizes = _differences(expected, np.zeros(()))
        errors = _differences(found, expected)
    # Rounding can flip a sign in one sample, but a wrong formula shows in several.
    wrong = np.isfinite(sizes) & ~(errors <= _AGREEMENT * sizes + np.finfo(layer.dtype).tiny)
    if wrong.sum() < 2:
        return None
    return f"they differ by {errors[wrong][0]:.3g} on outputs of up to {sizes[wrong][0]:.3g}"


@contextlib.contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _outputs(model: Module, x: Array) -> Array:
    chunks = (
        to_device(x[start : start + _CHUNK], model.device) for start in range(0, len(x), _CHUNK)
    )
    return np.concatenate([model(chunk).numpy() for chunk in chunks])


def _differences(a: Array, b: Array) -> Array:
    """The largest difference in each sample."""
    return np.abs(a.astype(np.float64) - b).reshape(len(a), -1).max(axis=1)

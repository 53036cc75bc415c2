"""A fold compared with its model, and a user's `lower` with its layer's `forward`."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nplayers.artifact import Program, precision
from nplayers.artifact.info import ModelInfo
from nplayers.artifact.precision import AGREEMENT, LARGE_SHIFT, relative_errors
from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, Shape, to_device, to_host
from nplayers.layers import Module
from nplayers.layers.module import evaluation_mode, graph_of, hook, preserved
from nplayers.runtime import Binarize, Block, Collapsed, Graph, Primitive
from nplayers.runtime.embedding import as_indices, lookups
from nplayers.runtime.graph import as_stages, chain
from nplayers.runtime.primitive import as_floats, check_batch, host_float64
from nplayers.runtime.quantized import is_quantized
from nplayers.tracing import is_library

# A fold may lose this many times what the model itself loses to rounding.
_NOISE_MARGIN = 8
# In a quantized model one rounding that falls the other way changes many later ones. So outputs may
# differ by a fraction of the largest, or by some times what `jittered` inputs do to the model.
INT8_AGREEMENT, INT8_MARGIN = 0.02, 3
# Samples that go through the model at once, which bounds its memory.
_CHUNK = 64

# The sizes of the inputs on which a `lower` is tried: limits and saturation show only at some.
_PROBE_SIZES = (0.1, 0.1, 1.0, 1.0, 1.0, 1.0, 10.0, 10.0, 100.0, 100.0)


class FoldError(ValueError):
    """A folded program does not give its model's outputs."""


def check_fold(program: Program, model: Module, samples: Any) -> None:
    """Raise `FoldError` unless `program` gives `model`'s outputs on a batch of samples.

    They may differ by what the fold's tolerance allows, and by a few times what the model
    itself loses to rounding. The model runs in evaluation mode, and is left as it was.
    """
    batch = _as_batch(samples, program.input_shape)
    if fault := Reference.given(model, batch).fault(program, program(batch)):
        raise FoldError(f'{fault}: fold it with these samples as check=, or strategy="layers"')


class Reference:
    """A model's outputs on some samples, of the `kind` "real" or "synthetic"."""

    def __init__(self, model: Module, samples: Array, kind: str) -> None:
        self.model, self.x, self.kind = model, as_floats(samples, model.dtype), kind
        self.expected = model_outputs(model, self.x)
        self.is_usable = bool(np.isfinite(self.expected).any())

    @classmethod
    def given(cls, model: Module, samples: Array) -> Reference:
        """For the samples that a user gave."""
        if not (reference := cls(model, samples, "real")).is_usable:
            raise ValueError(
                "a fold cannot be checked on samples for which the model gives only NaN or inf"
            )
        return reference

    @classmethod
    def for_fold(cls, model: Module, shape: Shape, check: Any, lowered: Graph) -> Reference | None:
        """For `fold`'s argument `check`, unless it is False, and the model's graph.

        None if there is nothing to compare: the model gives no finite output on any sample at hand.
        """
        if check is not True and check is not None:
            return cls.given(model, _as_batch(check, shape))
        tried = (cls(model, samples, kind) for samples, kind in _at_hand(model, shape, lowered))
        return next((each for each in tried if each.is_usable), None)

    def fault(self, program: Program, found: Array | None = None) -> str | None:
        """How the program's outputs, if they are not `found` yet, differ from the model's."""
        if found is None:
            run = functools.partial(precision.outputs, program.graph, device=program.device)
            found = np.concatenate([run(chunk) for chunk in _chunks(self.x)])
        if found.shape != self.expected.shape:
            return f"the folded model gives shape {found.shape}, the model {self.expected.shape}"
        # Rounding can flip a sign, so with such a layer a few samples may differ by any amount.
        places, count = program.graph.walk(program.input_shape), len(found)
        flips = any(isinstance(stage, Binarize) for stage, _ in places)
        excused = max(count // 10, min(count // 4, 2)) if flips else 0

        def difference(outputs: Array) -> float:
            return float(np.sort(relative_errors(outputs, self.expected))[-1 - excused])

        error, allowed = difference(found), max(AGREEMENT, 10 * program.report.get("tolerance", 0))
        if error > allowed and np.isfinite(noise := difference(self._in_float64)):
            allowed += _NOISE_MARGIN * noise
        if error > allowed and is_quantized(program.graph, program.input_shape):
            moved = self.x if lookups(program.graph) else jittered(self.x)
            noise = difference(model_outputs(self.model, moved))
            allowed = max(allowed, INT8_AGREEMENT, INT8_MARGIN * noise if np.isfinite(noise) else 0)
        if error <= allowed:
            return None
        return f"the folded model differs from the model by {error:.3g} of its outputs' size"

    def leaves_doubt(self, program: Program, lowered: Graph) -> bool:
        """Whether a collapsed block may be blind to most of its data, which noise cannot show.

        Activations are of about unit size. If noise over the training range reaches a block's
        first ReSPro far larger than that, its layers may remove most of a real input.
        """
        record, places = ModelInfo.of(self.model), program.graph.walk(program.input_shape)
        if self.kind == "real" or record.range is None:
            return False
        if not any(isinstance(stage, Collapsed) for stage, _ in places):
            return False
        nodes, x = lowered.nodes, self.x[:1].astype(np.float64)
        fronts = (
            chain([Graph.pruned(nodes, inputs[0]), *stage.segments[0]])
            for stage, inputs in nodes
            if isinstance(stage, Block)
        )
        return any(np.abs(precision.outputs(front, x)).mean() > LARGE_SHIFT for front in fronts)

    @functools.cached_property
    def _in_float64(self) -> Array:
        exact = copy.deepcopy(self.model).to(dtype=np.float64)
        return model_outputs(exact, self.x.astype(np.float64))


def model_outputs(model: Module, x: Array) -> Array:
    """The outputs in evaluation mode, on the host. The model and `x` are left as they were."""
    chunks = (to_device(chunk.copy(), model.device) for chunk in _chunks(x))
    with preserved(model), evaluation_mode(model), no_grad(), np.errstate(all="ignore"):
        return np.concatenate([model(chunk).numpy() for chunk in chunks])


def jittered(x: Array) -> Array:
    """Samples moved by up to about an int8 step, so that some round the other way."""
    noise = np.random.default_rng(0).uniform(-1, 1, x.shape)
    return (x + noise * np.nanstd(x) / 64).astype(x.dtype)


def _at_hand(model: Module, shape: Shape, lowered: Graph) -> Iterator[tuple[Array, str]]:
    """Batches on which to check a fold, each with its kind, the best first."""
    work = lowered.total_multiply_adds(shape)
    # A trained model may since have been wrapped, as in Sequential(model, Softmax()).
    for kept in (module.sample_inputs for module in model.modules()):
        if isinstance(kept, np.ndarray) and kept.shape[1:] == shape and kept.size:
            yield precision.affordable(kept, work), "real"
    noise = precision.synthetic_samples(shape, ModelInfo.of(model), work)
    for x in noise, 1 + 255 * np.abs(noise):  # The second is for a logarithm or a root.
        if (samples := as_indices(x, lowered)) is not None:
            yield samples, "synthetic"


def _chunks(x: Array) -> list[Array]:
    return [x[start : start + _CHUNK] for start in range(0, len(x), _CHUNK)]


def _as_batch(samples: Any, shape: Shape) -> Array:
    batch = np.asarray(to_host(samples.data if isinstance(samples, Tensor) else samples))
    check_batch(batch, shape)
    if not len(batch):
        raise ValueError("a fold cannot be checked on no samples")
    return batch


class LoweringError(ValueError):
    """A layer's `lower` describes another function than its `forward`."""


class _Lowered(NamedTuple):
    """What a layer's `lower` returned for samples of `shape`."""

    layer: Module
    graph: Graph
    shape: Shape


def checked_lower(model: Module, shape: Shape) -> Graph:
    """`graph_of`, with each user's `lower` that it calls compared with that layer's `forward`."""
    names = {id(layer): name for name, layer in model.named_modules()}
    calls: list[_Lowered] = []
    try:
        with contextlib.ExitStack() as stack:
            for layer in model.modules():
                if not is_library(hook(layer, "lower").__module__):
                    stack.enter_context(_recording(layer, calls))
            return graph_of(model, shape)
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
        graph = chain(as_stages(stages))
        graph.output_shape(input_shape)  # A wrong shape is reported as that, and not probed.
        calls.append(_Lowered(layer, graph, input_shape))
        return stages

    attributes["lower"] = recorded
    try:
        yield
    finally:
        del attributes["lower"]
        if overridden:
            attributes["lower"] = lowering


def _contradiction(layer: Module, graph: Graph, shape: Shape) -> str | None:
    """How `graph` differs from `layer` on random inputs, if it does."""
    after = graph.output_shape(shape)
    x: Array = np.random.default_rng(0).standard_normal((len(_PROBE_SIZES), *shape))
    x = (x.T * _PROBE_SIZES).T.astype(layer.dtype)
    x[4:6] = np.abs(x[4:6])  # For a layer that is only meant for positive inputs.
    exact = graph.map_arrays(host_float64)
    if (x := as_indices(x, Graph.of([exact]))) is None:
        return None
    with np.errstate(all="ignore"):
        expected, found = model_outputs(layer, x), exact.run(x.astype(np.float64))
        if expected.shape[1:] != after:
            return f"it gives shape {after}, and forward() {expected.shape[1:]}"
        sizes = _differences(expected, np.zeros(()))
        errors = _differences(found, expected)
    # Rounding can flip a sign in one sample, but a wrong formula shows in several.
    wrong = np.isfinite(sizes) & ~(errors <= AGREEMENT * sizes + np.finfo(layer.dtype).tiny)
    if wrong.sum() < 2:
        return None
    return f"they differ by {errors[wrong][0]:.3g} on outputs of up to {sizes[wrong][0]:.3g}"


def _differences(a: Array, b: Array) -> Array:
    """The largest difference in each sample."""
    return np.abs(a.astype(np.float64) - b).reshape(len(a), -1).max(axis=1)

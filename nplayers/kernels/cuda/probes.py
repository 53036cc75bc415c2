"""Small inputs for each function that has a CUDA kernel, on which `checking.py` tries it.

They are large enough for several blocks, and reach each branch of each kernel.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from nplayers.autograd import backend, updates
from nplayers.autograd.backend import Array, to_device
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.datasets import Dataset
from nplayers.datasets import batches as batches_of

from .. import (
    batch_norm,
    batches,
    channels,
    convolution,
    layout,
    pointwise,
    pooling,
    random,
    samples,
    softmax,
)
from ..channels import Limits
from ..window import Window, counts

Probe = Callable[[], list[Array]]
"""Calls a function, and gives its results and all that it has written into."""

_Probes = dict[Callable[..., Any], Probe]

_AXES = Window((3, 2), (2, 1), (1, 0), (1, 1)).axes((7, 6))
_BATCH = 5
_NUMBERS = np.array([0.5, 0.75, 0.625, 0.25, 0.125, 0.875])


class _Arrays:
    """Seeded arrays on the GPU."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self._rng = dtype, np.random.default_rng(0)

    def __call__(self, *shape: int, low: float = -1.0, dtype: Any = None) -> Array:
        values = self._rng.uniform(low, low + 2, shape)
        return to_device(values.astype(dtype or self.dtype), "cuda")

    def images(self, depth: int = 3) -> Array:
        return self(_BATCH, depth, *(axis.size for axis in _AXES))

    def outputs(self, depth: int = 3) -> Array:
        return self(_BATCH, depth, *counts(_AXES))


def probes(dtype: Any) -> _Probes:
    """New probes, whose inputs are the same each time."""
    groups = _convolutions, _pools, _channels, _norms, _updates, _losses, _others
    return {
        function: probe for group in groups for function, probe in group(_Arrays(dtype)).items()
    }


def _calls(*calls: "partial[Any]") -> _Probes:
    """For each function among `calls`, a probe that makes all of its calls."""

    def probe(function: Callable[..., Any]) -> list[Array]:
        return list(_flat(call() for call in calls if call.func is function))

    return {call.func: partial(probe, call.func) for call in calls}


def _flat(results: Iterable[Any]) -> Iterator[Array]:
    for each in results:
        yield from _flat(each) if isinstance(each, tuple | list) else [each]


def _convolutions(new: _Arrays) -> _Probes:
    calls = []
    for depth, groups in (3, 1), (4, 1), (3, 3):  # Four channels are copied as one.
        x, weight, g = new.images(depth), new(3, depth // groups, 3, 2), new.outputs(3)
        calls += [
            partial(convolution.held, x, weight, _AXES, groups),
            partial(convolution.convolve, x, weight, _AXES, groups, new(3)),
            partial(convolution.transpose, g, weight, _AXES, groups),
            partial(convolution.weight_gradient, x, g, weight, _AXES, groups),
            partial(convolution.gradients, x, g, weight, _AXES, groups),
        ]
    return _calls(*calls)


def _pools(new: _Arrays) -> _Probes:
    x, g = new.images(), new.outputs()
    y = to_device(pooling.maximum(backend.to_host(x), _AXES), "cuda")
    return _calls(
        partial(pooling.average, x, _AXES, False),
        partial(pooling.average_transpose, g, _AXES, False),
        partial(pooling.maximum, x, _AXES),
        partial(pooling.maximum_gradient, x, y, g, _AXES),
    )


def _channels(new: _Arrays) -> _Probes:
    x, g, slopes = new.images(), new.images(), new(3)
    norm, activations = batch_norm.Norm(*new(5, 3)), (None, slopes, Limits(-0.25, 0.5))
    return _calls(
        partial(channels.prelu, x, slopes),
        partial(channels.prelu_gradients, x, g, slopes),
        partial(batch_norm.moments, x),
        *(partial(channels.scale_shift, x, new(3), new(3), each) for each in activations),
        *(partial(batch_norm.gradients, x, g, norm, each, 210, list) for each in activations),
        partial(batch_norm.gradients, x, g, norm, None, 0, None),
    )


def _norms(new: _Arrays) -> _Probes:
    sums = new(300, dtype=np.float64), new(300, low=1, dtype=np.float64)
    running = batch_norm.Running(new(300), new(300), to_device(np.array(2, np.int64), "cuda"))
    track = partial(batch_norm.track, new(300), new(300), 0.125, sums, 4, running)
    a, b = new(2, 70, 90)
    return _calls(
        partial(track, 0.25),
        partial(track, None),
        partial(samples.norms, a),
        partial(samples.dots, a, b),
    )


def _updates(new: _Arrays) -> _Probes:
    def steps(function: Callable[..., Any], *forms: tuple[bool, ...]) -> Probe:
        """One launch, with a parameter for each form, which says what buffers it has."""
        given = []
        for size, form in enumerate(forms, 300):
            # The first may be a mean of squares, which must exceed the square of a mean.
            state = [new(size, low=4 / (1 + 3 * n)) if has else None for n, has in enumerate(form)]
            state[1:2] = [None if each is None else each / 4 for each in state[1:2]]
            given.append((new(size), new(size), _NUMBERS * 300 / size, *state))

        def probe() -> list[Array]:
            with updates.together():
                weights = [function(*each) for each in given]
            return weights + [array for each in given for array in each[3:] if array is not None]

        return probe

    def muon() -> list[Array]:
        """A wide and a tall matrix in one stack, and a lone one. The momentum has two forms."""
        with updates.together():
            weights = [updates.muon(*each) for each in matrices]
        return weights + [each[3] for each in matrices]

    matrices = []
    for place, shape in enumerate([(20, 15), (15, 20), (8, 40)]):
        weight, grad, velocity = new(3, *shape)
        form = updates.MuonForm(((0,), (1,)), (3.0, -4.0, 2.0), 2, 2.0, 3.0 * place, 1e-7)
        numbers = np.array([0.5, 0.75, 1, place % 2, 0, 0.875])
        matrices.append((weight, grad, numbers, velocity, form))
    return {
        updates.sgd_step: steps(updates.sgd_step, (False,), (True,)),
        updates.adam_step: steps(updates.adam_step, (True, True, False), (True,) * 3),
        updates.rmsprop_step: steps(updates.rmsprop_step, (True, False, False), (True,) * 3),
        updates.muon: muon,
        **_calls(partial(updates.clipped, new(5000), new(3, 7), max_norm=2.0, power=2.0)),
    }


def _losses(new: _Arrays) -> _Probes:
    labels = np.arange(300) % 7
    plain = softmax.LossOptions(None, -100, 0.0, "mean")
    weighted = softmax.LossOptions(np.linspace(0.5, 2, 7), 3, 0.25, "none")
    loss = partial(softmax.cross_entropy, new(300, 7), labels)
    return _calls(partial(loss, plain, True), partial(loss, weighted, True))


def _others(new: _Arrays) -> _Probes:
    x, keys = new.images(), np.array([2**32 - 1, 12345], np.uint32)
    shape = _BATCH, 3, 7, 6
    pixels = (np.arange(math.prod(shape)) % 251).astype(np.uint8).reshape(shape)
    data = Dataset(pixels, np.arange(_BATCH) % 2)
    (batch,) = batches_of(data, _BATCH, shuffle=True, crop=2, flip=True, seed=0, deferred=True)

    def take(reflect: bool) -> Array:
        """Without the kernel, batches are made on the host."""
        rest = None, batch.inputs, reflect
        found = backend.try_replacement(batches.take, to_device(pixels, "cuda"), *rest)
        return batches.take(pixels, *rest) if found is NotImplemented else found

    return {batches.take: lambda: [take(False), take(True)]} | _calls(
        partial(random.dropout_factors, x, 0.25, 2**32 - 100, keys),
        partial(pointwise.evaluate, x, FUNCTIONS["gelu"], 0.0),
        partial(pointwise.gradient, x, x, new.images(), FUNCTIONS["gelu"], 0.0),
        partial(backend.total, x, (1, 3)),
        *(partial(backend.extreme, x, (2,), which) for which in ("max", "min")),
        partial(layout.copy, x.transpose(3, 0, 2, 1)),
        partial(backend.write_each, *new(2, 6, 5, 3, 7), sources=[x.transpose(3, 0, 1, 2)] * 2),
    )

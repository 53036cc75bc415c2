"""A program's way through a single sample or a few on the CPU, worked out once."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.kernels import single
from nplayers.kernels.single import Kernel
from nplayers.runtime import (
    Add,
    AveragePool,
    Clip,
    Convolution,
    Dense,
    Graph,
    MaxPool,
    Primitive,
    Rectifier,
    Reshape,
)

# Past this many numbers in a node's arrays, the usual kernels' tiles, threads and Winograd pay.
_SMALL = 1 << 18
# Each tap of a pooling costs a call.
_FEW_TAPS = 3

FEW_SAMPLES = 64
"""The most for `for_few_samples`, whose arrays are then too small to need the pool."""
_NARROW = 512


def for_one_sample(graph: Graph, shape: Shape) -> Kernel:
    """A function that does what `graph.run` does for a batch of one, with far fewer calls."""
    shapes, kernels = graph.shapes(shape), []

    @functools.cache  # A layer that is used again is not prepared again.
    def kernel(primitive: Primitive, after: Shape, *before: Shape) -> Kernel:
        size = max(map(math.prod, (after, *before, *(each.shape for each in primitive.arrays()))))
        make = _KERNELS.get(type(primitive)) if size <= _SMALL else None
        return (make and make(primitive, *before)) or primitive.run

    for (primitive, inputs), after in zip(graph.nodes, shapes[1:], strict=True):
        kernels.append(kernel(primitive, after, *(shapes[value] for value in inputs)))
    return graph.with_functions(kernels)


def for_few_samples(graph: Graph, shape: Shape) -> Kernel:
    """The same for a few samples, where only the narrow layers of a dense head gain."""
    shapes, quicker = graph.shapes(shape), dict[int, Kernel | None]()
    for place, (primitive, inputs) in enumerate(graph.nodes):
        before, after = shapes[inputs[0]], shapes[place + 1]
        is_narrow = len(after) == 1 and max(*after, math.prod(before)) <= _NARROW
        if is_narrow and type(primitive) in (Dense, Rectifier, Reshape):
            quicker[place] = _KERNELS[type(primitive)](primitive, before)
    if not quicker:
        return graph.run
    return graph.with_functions(
        quicker.get(place) or node.primitive.run for place, node in enumerate(graph.nodes)
    )


def _convolution(stage: Convolution, shape: Shape) -> Kernel | None:
    if stage.groups > 1 or stage.workspace(shape) > _SMALL:
        return None
    return single.convolver(stage.weight, stage.bias, stage.axes(shape))


def _pool(stage: AveragePool | MaxPool, shape: Shape) -> Kernel | None:
    axes = stage.axes(shape)
    if any(axis.start or axis.extent > axis.size or axis.taps > _FEW_TAPS for axis in axes):
        return None
    if isinstance(stage, MaxPool):
        return single.pooler(np.maximum, axes)
    return single.pooler(np.add, axes, 1 / math.prod(stage.kernel_size))


def _rectifier(stage: Rectifier, shape: Shape) -> Kernel | None:
    return single.relu if stage.slope is None else None


_KERNELS: dict[type, Callable[..., Kernel | None]] = {
    Convolution: _convolution,
    AveragePool: _pool,
    MaxPool: _pool,
    Rectifier: _rectifier,
    Clip: lambda stage, shape: operator.methodcaller("clip", stage.low, stage.high),
    Reshape: lambda stage, shape: operator.methodcaller("reshape", (-1, *stage.shape)),
    Dense: lambda stage, shape: single.multiplier(stage.weight, stage.bias),
    Add: lambda stage, *shapes: operator.add if len(shapes) == 2 else None,
}

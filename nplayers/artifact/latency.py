"""A program's way through a single sample on the CPU, worked out once."""

import math
import operator
from collections.abc import Callable

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import single
from nplayers.kernels.single import Step
from nplayers.runtime.activations import Clip, Rectifier
from nplayers.runtime.affine import Dense
from nplayers.runtime.convolution import AveragePool, Convolution, MaxPool
from nplayers.runtime.graph import Graph
from nplayers.runtime.joins import Add
from nplayers.runtime.shaping import Reshape

# Past this many numbers in a node's arrays, the usual kernels' tiles, threads and Winograd pay.
_SMALL = 1 << 18
# Each tap of a pooling costs a call.
_FEW_TAPS = 3


def plan(graph: Graph, shape: Shape) -> Step:
    """A function that does what `graph.run` does for a batch of one, with far fewer calls."""
    shapes, steps = graph.shapes(shape), []
    for (primitive, inputs), after, dead in zip(
        graph.nodes, shapes[1:], graph.last_uses, strict=True
    ):
        before = [shapes[value] for value in inputs]
        size = max(map(math.prod, (after, *before, *(each.shape for each in primitive.arrays()))))
        planner = _PLANNERS.get(type(primitive)) if size <= _SMALL else None
        steps.append(((planner and planner(primitive, *before)) or primitive.run, inputs, dead))

    def run(x: Array) -> Array:
        values = [x]
        for step, inputs, dead in steps:
            values.append(step(*map(values.__getitem__, inputs)))
            for value in dead:
                values[value] = None
        return values[-1]

    return run


def _convolution(stage: Convolution, shape: Shape) -> Step | None:
    if stage.groups > 1 or stage.workspace(shape) > _SMALL:
        return None
    return single.convolver(stage.weight, stage.bias, stage.axes(shape))


def _pool(stage: AveragePool | MaxPool, shape: Shape) -> Step | None:
    axes = stage.axes(shape)
    if any(axis.start or axis.extent > axis.size or axis.taps > _FEW_TAPS for axis in axes):
        return None
    if isinstance(stage, MaxPool):
        return single.pooler(np.maximum, axes)
    return single.pooler(np.add, axes, 1 / math.prod(stage.kernel_size))


def _rectifier(stage: Rectifier, shape: Shape) -> Step | None:
    return single.relu if stage.slope is None else None


_PLANNERS: dict[type, Callable[..., Step | None]] = {
    Convolution: _convolution,
    AveragePool: _pool,
    MaxPool: _pool,
    Rectifier: _rectifier,
    Clip: lambda stage, shape: operator.methodcaller("clip", stage.low, stage.high),
    Reshape: lambda stage, shape: operator.methodcaller("reshape", (1, *stage.shape)),
    Dense: lambda stage, shape: single.multiplier(stage.weight, stage.bias),
    Add: lambda stage, *shapes: operator.add if len(shapes) == 2 else None,
}

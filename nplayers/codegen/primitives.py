"""Each primitive as calls. To support another, register one function here."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.kernels.window import Axis, counts
from nplayers.native.building import vectorizable
from nplayers.runtime.activations import Binarize, Clip, Elementwise, Rectifier, Reduce, Softmax
from nplayers.runtime.affine import Affine, Constant, Dense, ScaleShift
from nplayers.runtime.convolution import (
    AveragePool,
    Convolution,
    MaxPool,
    TensorConvolution,
    TransposedConvolution,
)
from nplayers.runtime.graph import Graph, Node
from nplayers.runtime.joins import Add, Concat, Multiply, Where
from nplayers.runtime.primitive import Primitive, Stages
from nplayers.runtime.quantized import Int8Weights
from nplayers.runtime.shaping import Pad, Reshape, Slice, Take, Transpose

from . import integer_layers, windows
from .schedule import BYTES, Schedule, Struct, View, Word, loop_axes, no_activation
from .windows import Filters

_MOST_AXES = 8

_FUNCTION = """\
KERNEL void {name}(isize count, float a, const float *restrict from, float *restrict out)
{{
    (void)a;
    for (isize i = 0; i < count; i++) {{
        const float x = from[i];
        out[i] = {expression};
    }}
}}
"""

_REDUCING = "inference/reducing.h"
_REDUCTIONS = {"sum": "TOTAL", "mean": "TOTAL", "max": "LARGEST", "min": "SMALLEST"}


def emit_graph(graph: Graph, schedule: Schedule, x: View) -> View:
    """Add the calls of a flat graph, and give its output."""
    nodes, values = _transposes_before_pads(graph.nodes), [x]
    readers = collections.defaultdict(list)
    for primitive, inputs in nodes:
        for value in inputs:
            readers[value].append(primitive)
    margins: dict[int, Pad] = {}
    for made, (primitive, inputs) in enumerate(nodes, 1):
        values[-1].buffer.shared |= len(readers[made - 1]) > 1
        given, schedule.sharing = [values[each] for each in inputs], schedule.shares(primitive)
        if isinstance(primitive, Pad) and _only_pads_windows(primitive, readers[made]):
            margins[made] = primitive
            values.append(given[0])
        elif inputs[0] in margins:
            values.append(emit(primitive, schedule, given[0], margins[inputs[0]]))
        else:
            values.append(emit(primitive, schedule, *given))
    return values[-1]


@functools.singledispatch
def emit(stage: Primitive, schedule: Schedule, /, *inputs: Any) -> View:
    """Add the calls of one primitive, and give its output."""
    raise ValueError(f"{type(stage).__name__} is not one of the primitives that C can run")


@emit.register
def _convolution(stage: Convolution, schedule: Schedule, x: View, pad: Pad | None = None) -> View:
    """The convolution of `x`, which its kernel first pads with the zeros of `pad`."""
    pad = pad or Pad((0,) * len(x.shape), (0,) * len(x.shape))
    placed = zip(stage.axes(pad.output_shape(x.shape)), x.shape[1:], pad.before[1:], strict=True)
    axes = tuple(a._replace(size=size, start=a.start - before) for a, size, before in placed)
    filters = Filters(stage.weight, stage.bias, axes, stage.groups)
    return _from_image(windows.convolve(schedule, _as_image(schedule, x), filters))


@emit.register
def _transposed(stage: TransposedConvolution, schedule: Schedule, x: View) -> View:
    """A convolution with the flipped filters, over the input with zeros between its pixels."""
    forward, weight = stage.axes(x.shape), to_host(stage.weight)
    axes = tuple(
        Axis((a.count - 1) * a.stride + 1, a.size, a.taps, 1, a.dilation, -a.start - a.reach)
        for a in forward
    )
    spaced = [slice(None), *(slice(None, None, axis.stride) for axis in forward)]
    x = schedule.embedded(x, (x.shape[0], *(axis.size for axis in axes)), spaced)
    swapped = weight.reshape(stage.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(swapped.reshape(-1, *swapped.shape[2:]), tuple(range(2, weight.ndim)))
    filters = Filters(flipped, stage.bias, axes, stage.groups)
    return _from_image(windows.convolve(schedule, _as_image(schedule, x), filters))


@emit.register
def _tensor_convolution(stage: TensorConvolution, schedule: Schedule, x: View) -> View:
    kept, plain, image = stage.kept(x.shape), stage.plain, stage.image_shape(x.shape)
    split, axes = 3 + len(kept), plain.axes(image)
    moved = schedule.viewed(x).transposed([*range(3, split), 1, 2, 0, *range(split, len(x.shape))])
    images = schedule.arranged(moved, range(len(x.shape)))
    images = images.reshaped((math.prod(kept), *image[1:], image[0]))
    y = windows.convolve(schedule, images, Filters(plain.weight, plain.bias, axes))
    y = y.reshaped((*kept, *counts(axes), len(stage.weight), *stage.produce))
    order = [split - 1, split - 3, split - 2, *range(len(kept)), *range(split, len(y.shape))]
    return y.transposed(order)


@emit.register
def _dense(stage: Dense, schedule: Schedule, x: View) -> View:
    shape, rows = stage.output_shape(x.shape), math.prod(x.shape[:-1])
    if rows == 1 and not schedule.sharing.varies:
        return windows.dense(schedule, x, stage.weight, stage.bias).reshaped(shape)
    filters = Filters(stage.weight[..., None], stage.bias, (Axis.of_points(rows),))
    return windows.convolve(schedule, x.reshaped((1, rows, x.shape[-1])), filters).reshaped(shape)


@emit.register
def _pool(stage: AveragePool | MaxPool, schedule: Schedule, x: View) -> View:
    axes = stage.axes(x.shape)
    if x.dtype == np.uint8:
        return _from_image(integer_layers.max_pool(schedule, _as_image(schedule, x), axes))
    padded = stage.count_include_pad if isinstance(stage, AveragePool) else None
    if all(a.is_global and a.dilation == 1 for a in axes):
        whole = Reduce("max" if padded is None else "mean", tuple(range(1, len(x.shape))))
        return emit(whole, schedule, x)
    return _from_image(windows.pool(schedule, _as_image(schedule, x), axes, padded))


@emit.register
def _scale_shift(stage: ScaleShift, schedule: Schedule, x: View) -> View:
    if not x.shape:
        return emit(stage, schedule, x.reshaped((1,))).reshaped(())
    bias = None if stage.bias is None else _by_channel(stage.bias, x)
    return emit(Affine(_by_channel(stage.scale, x), bias), schedule, x)


@emit.register
def _affine(stage: Affine, schedule: Schedule, x: View) -> View:
    numbers = [each for each in map(schedule.weights, (stage.scale, stage.bias)) if each]
    return combine(schedule, "PRODUCT" if stage.bias is None else "PRODUCT_SUM", x, *numbers)


@emit.register
def _constant(stage: Constant, schedule: Schedule, x: View) -> View:
    value = schedule.weights(np.zeros(stage.shape) if stage.bias is None else stage.bias)
    assert value
    return value.reshaped(stage.shape)


@emit.register
def _rectifier(stage: Rectifier, schedule: Schedule, x: View) -> View:
    slope = None if stage.slope is None else schedule.weights(_by_channel(stage.slope, x))
    if slope is None:
        return _clamp(schedule, x, 0.0, math.inf)
    return combine(schedule, "LEAKY", x, slope)


@emit.register
def _clip(stage: Clip, schedule: Schedule, x: View) -> View:
    return _clamp(schedule, x, stage.low, stage.high)


@emit.register
def _binarize(stage: Binarize, schedule: Schedule, x: View) -> View:
    return _apply(schedule, x, "sign", "x >= 0.0f ? 1.0f : -1.0f", 0)


@emit.register
def _elementwise(stage: Elementwise, schedule: Schedule, x: View) -> View:
    expression = FUNCTIONS[stage.function].c
    return _apply(schedule, x, stage.function, expression, stage.parameter)


@emit.register
def _add(stage: Add, schedule: Schedule, x: View, *others: View) -> View:
    for other in others:
        x, other = schedule.viewed(x), schedule.viewed(other)
        if windows.add_in_convolution(schedule, other, x):
            x = other
        elif not windows.add_in_convolution(schedule, x, other):
            x = combine(schedule, "SUM", x, other)
    return x


@emit.register
def _multiply(stage: Multiply, schedule: Schedule, x: View, *others: View) -> View:
    return functools.reduce(functools.partial(combine, schedule, "PRODUCT"), others, x)


@emit.register
def _where(stage: Where, schedule: Schedule, *inputs: View) -> View:
    return combine(schedule, "SELECT", *inputs)


@emit.register
def _concat(stage: Concat, schedule: Schedule, *inputs: View) -> View:
    parts = [schedule.viewed(each) for each in inputs]
    shape = stage.output_shape(*(each.shape for each in parts))
    largest = max(parts, key=lambda each: each.size)
    whole, start = schedule.new(shape, largest.order, largest.dtype), 0
    for part in parts:
        region = [slice(None)] * len(shape)
        region[stage.axis] = slice(start, start := start + part.shape[stage.axis])
        schedule.copy(part, whole.sliced(region))
    return whole


@emit.register
def _reshape(stage: Reshape, schedule: Schedule, x: View) -> View:
    return x.reshaped(stage.shape)


@emit.register
def _transpose(stage: Transpose, schedule: Schedule, x: View) -> View:
    return schedule.viewed(x).transposed(stage.axes)


@emit.register
def _slice(stage: Slice, schedule: Schedule, x: View) -> View:
    return schedule.viewed(x).sliced(stage.region)


@emit.register
def _pad(stage: Pad, schedule: Schedule, x: View) -> View:
    region = [slice(at, at + size) for at, size in zip(stage.before, x.shape, strict=True)]
    return schedule.embedded(x, stage.output_shape(x.shape), region, stage.value)


@emit.register
def _take(stage: Take, schedule: Schedule, x: View) -> View:
    x, out, sizes = _along(schedule, x, [stage.axis], stage.output_shape(x.shape))
    indices = schedule.weights(np.array(stage.indices), np.int32)
    header, kernel = (BYTES, "take_bytes") if x.dtype == np.uint8 else (_REDUCING, "take")
    schedule.call(header, kernel, indices, len(stage.indices), *sizes, x, out)
    return out


@emit.register
def _reduce(stage: Reduce, schedule: Schedule, x: View) -> View:
    x, out, sizes = _along(schedule, x, stage.axes, stage.output_shape(x.shape))
    factor = 1 / sizes[1] if stage.operation == "mean" else 1.0
    schedule.call(_REDUCING, "reduce", Word(_REDUCTIONS[stage.operation]), *sizes, factor, x, out)
    return out


@emit.register
def _softmax(stage: Softmax, schedule: Schedule, x: View) -> View:
    x, out, sizes = _along(schedule, x, [stage.axis], x.shape)
    schedule.call(_REDUCING, "softmax", int(stage.log), *sizes, x, out)
    return out


def combine(schedule: Schedule, operation: str, *operands: View) -> View:
    """One of combining.h's operations, on values of one rank that broadcast."""
    inputs = [schedule.viewed(each) for each in operands]
    shape = tuple(map(max, zip(*(each.shape for each in inputs), strict=True)))
    order = max(inputs, key=lambda each: (each.size, each.buffer.content is None)).order
    inputs = [schedule.arranged(each, order) for each in inputs]
    inputs += inputs[:1] * (3 - len(inputs))
    axes = loop_axes(inputs, shape, order)
    if len(axes) > _MOST_AXES:
        raise ValueError(f"C cannot broadcast to shape {shape}: it has too many axes")
    out, then = schedule.new(shape, order), no_activation()
    how = Struct("combination", [Word(operation), then, len(axes), axes])
    schedule.call(
        "inference/combining.h", "combine", how, *inputs, out, result=out, activation=then
    )
    return out


def _clamp(schedule: Schedule, x: View, low: float, high: float) -> View:
    """x between two limits: by the kernel that makes it, if that can still be asked."""
    call = schedule.open_call(x)
    if not (call and call.activation):
        x = combine(schedule, "FIRST", x)
        call = schedule.calls[-1]
    assert call.activation
    rectifies = (low, high) == (0, math.inf)
    call.activation[:] = (Word("RECTIFY"), 0.0, 0.0) if rectifies else (Word("CLIP"), low, high)
    call.activation = None
    return x


def _apply(schedule: Schedule, x: View, name: str, expression: str, parameter: float) -> View:
    """A C expression of `x` and `a`, which must come from this library and not from a file."""
    name = f"apply_{name}"
    schedule.functions[name] = _FUNCTION.format(name=name, expression=vectorizable(expression))
    x = schedule.arranged(x)
    out = schedule.new(x.shape, x.order)
    schedule.call("exponential.h", name, x.size, float(parameter), x, out)
    return out


def _along(
    schedule: Schedule, x: View, axes: Sequence[int], shape: Shape
) -> tuple[View, View, tuple[int, int, int]]:
    """`x` with `axes` together in memory, room for a result, and reducing.h's three sizes."""
    x = schedule.viewed(x)
    first = x.order.index(max(axes, key=x.sizes.__getitem__))
    outer = [axis for axis in x.order[:first] if axis not in axes]
    inner = [axis for axis in x.order[first:] if axis not in axes]
    order = [*outer, *(axis for axis in x.order if axis in axes), *inner]
    a, b, c = (math.prod(x.sizes[axis] for axis in part) for part in (outer, axes, inner))
    return schedule.arranged(x, order), schedule.new(shape, order, x.dtype), (a, b, c)


def _as_image(schedule: Schedule, x: View) -> View:
    """(C, *size) as (1, *size, C)."""
    moved = schedule.viewed(x).transposed([*range(1, len(x.shape)), 0])
    return moved.reshaped((1, *moved.shape))


def _from_image(y: View) -> View:
    rank = len(y.shape) - 1
    return y.reshaped(y.shape[1:]).transposed([rank - 1, *range(rank - 1)])


def _by_channel(numbers: Array, x: View) -> Array:
    return numbers.reshape((-1, *(1,) * len(x.shape))[: len(x.shape)])


def _transposes_before_pads(nodes: Sequence[Node]) -> list[Node]:
    """A transpose that alone reads a padding goes before it, so that a convolution meets that."""
    found, reads = list(nodes), collections.Counter(each for node in nodes for each in node.inputs)
    for place, (stage, inputs) in enumerate(nodes):
        pad, source = found[inputs[0] - 1]
        if (
            isinstance(stage, Transpose)
            and isinstance(pad, Pad)
            and inputs[0]
            and reads[inputs[0]] == 1
        ):
            before, after = (tuple(side[a] for a in stage.axes) for side in (pad.before, pad.after))
            found[inputs[0] - 1] = Node(stage, source)
            found[place] = Node(Pad(before, after, pad.value), inputs)
    return found


def _only_pads_windows(pad: Pad, readers: Stages) -> bool:
    """Whether its readers can pad for themselves: the kernels do so unevenly too."""
    layers = [each.layer if isinstance(each, Int8Weights) else each for each in readers]
    convolved = layers and all(isinstance(each, Convolution) for each in layers)
    return bool(convolved) and pad.is_spatial and not pad.value

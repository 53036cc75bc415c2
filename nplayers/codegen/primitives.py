"""Each primitive as calls. To support another, register one function here."""

import functools
import math

import numpy as np

from nplayers.autograd.backend import Array, to_host
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.kernels.window import Axis, counts
from nplayers.runtime.activations import Reduce, Softmax
from nplayers.runtime.affine import Affine, Constant, Dense, ScaleShift
from nplayers.runtime.convolution import Convolution, TensorConvolution, TransposedConvolution
from nplayers.runtime.joins import Add, Concat, Multiply, Where
from nplayers.runtime.pointwise import Binarize, Clip, Elementwise, Rectifier
from nplayers.runtime.pooling import AveragePool, MaxPool
from nplayers.runtime.primitive import Primitive
from nplayers.runtime.shaping import Pad, Slice, Take
from nplayers.runtime.shaping_runtime import Reshape, Transpose

from . import elementwise, windows
from .elementwise import along, combine
from .schedule import Schedule, Word
from .values import Value
from .windows import Filters

_REDUCING = "inference/reducing.h"
_REDUCTIONS = {"sum": "TOTAL", "mean": "TOTAL", "max": "LARGEST", "min": "SMALLEST"}


@functools.singledispatch
def emit(stage: Primitive, schedule: Schedule, /, *inputs: Value) -> Value:
    """Add the calls of one primitive, and give its output."""
    raise ValueError(f"{type(stage).__name__} is not one of the primitives that C can run")


@emit.register
def convolution(stage: Convolution, schedule: Schedule, x: Value, pad: Pad | None = None) -> Value:
    """The convolution of `x`, which its kernel first pads with the zeros of `pad`."""
    pad = pad or Pad((0,) * len(x.shape), (0,) * len(x.shape))
    placed = zip(stage.axes(pad.output_shape(x.shape)), x.shape[1:], pad.before[1:], strict=True)
    axes = tuple(a._replace(size=size, start=a.start - before) for a, size, before in placed)
    filters = Filters(stage.weight, stage.bias, axes, stage.groups)
    return _from_image(windows.convolve(schedule, _as_image(schedule, x), filters))


@emit.register
def _transposed(stage: TransposedConvolution, schedule: Schedule, x: Value) -> Value:
    """A convolution with the mirrored filters, over the input with zeros between its pixels."""
    forward, weight = stage.axes(x.shape), to_host(stage.weight)
    axes = tuple(
        Axis((a.count - 1) * a.stride + 1, a.size, a.taps, 1, a.dilation, -a.start - _reach(a))
        for a in forward
    )
    spaced = [slice(None), *(slice(None, None, axis.stride) for axis in forward)]
    x = schedule.embedded(x, (x.shape[0], *(axis.size for axis in axes)), spaced)
    swapped = weight.reshape(stage.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    mirrored = np.flip(swapped.reshape(-1, *swapped.shape[2:]), tuple(range(2, weight.ndim)))
    filters = Filters(mirrored, stage.bias, axes, stage.groups)
    return _from_image(windows.convolve(schedule, _as_image(schedule, x), filters))


@emit.register
def _tensor_convolution(stage: TensorConvolution, schedule: Schedule, x: Value) -> Value:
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
def _dense(stage: Dense, schedule: Schedule, x: Value) -> Value:
    shape, rows = stage.output_shape(x.shape), math.prod(x.shape[:-1])
    if rows == 1:
        return windows.dense(schedule, x, stage.weight, stage.bias).reshaped(shape)
    filters = Filters(stage.weight[..., None], stage.bias, (Axis(rows, rows, 1, 1, 1, 0),))
    return windows.convolve(schedule, x.reshaped((1, rows, x.shape[-1])), filters).reshaped(shape)


@emit.register
def _pool(stage: AveragePool | MaxPool, schedule: Schedule, x: Value) -> Value:
    axes = stage.axes(x.shape)
    padded = stage.count_include_pad if isinstance(stage, AveragePool) else None
    if all(a.count == a.dilation == 1 and (a.taps, a.start) == (a.size, 0) for a in axes):
        whole = Reduce("max" if padded is None else "mean", tuple(range(1, len(x.shape))))
        return emit(whole, schedule, x)
    return _from_image(windows.pool(schedule, _as_image(schedule, x), axes, padded))


@emit.register
def _scale_shift(stage: ScaleShift, schedule: Schedule, x: Value) -> Value:
    if not x.shape:
        return emit(stage, schedule, x.reshaped((1,))).reshaped(())
    bias = None if stage.bias is None else _by_channel(stage.bias, x)
    return emit(Affine(_by_channel(stage.scale, x), bias), schedule, x)


@emit.register
def _affine(stage: Affine, schedule: Schedule, x: Value) -> Value:
    numbers = [each for each in map(schedule.weights, (stage.scale, stage.bias)) if each]
    return combine(schedule, "PRODUCT" if stage.bias is None else "PRODUCT_SUM", x, *numbers)


@emit.register
def _constant(stage: Constant, schedule: Schedule, x: Value) -> Value:
    value = schedule.weights(np.zeros(stage.shape) if stage.bias is None else stage.bias)
    assert value
    return value.reshaped(stage.shape)


@emit.register
def _rectifier(stage: Rectifier, schedule: Schedule, x: Value) -> Value:
    slope = None if stage.slope is None else schedule.weights(_by_channel(stage.slope, x))
    if slope is None:
        return elementwise.clip(schedule, x, 0.0, math.inf)
    return combine(schedule, "LEAKY", x, slope)


@emit.register
def _clip(stage: Clip, schedule: Schedule, x: Value) -> Value:
    return elementwise.clip(schedule, x, stage.low, stage.high)


@emit.register
def _binarize(stage: Binarize, schedule: Schedule, x: Value) -> Value:
    return elementwise.apply(schedule, x, "sign", "x >= 0.0f ? 1.0f : -1.0f", 0)


@emit.register
def _elementwise(stage: Elementwise, schedule: Schedule, x: Value) -> Value:
    expression = FUNCTIONS[stage.function].c
    return elementwise.apply(schedule, x, stage.function, expression, stage.parameter)


@emit.register
def _add(stage: Add, schedule: Schedule, x: Value, *others: Value) -> Value:
    for other in others:
        x, other = schedule.viewed(x), schedule.viewed(other)
        if windows.add_in_convolution(schedule, other, x):
            x = other
        elif not windows.add_in_convolution(schedule, x, other):
            x = combine(schedule, "SUM", x, other)
    return x


@emit.register
def _multiply(stage: Multiply, schedule: Schedule, x: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(combine, schedule, "PRODUCT"), others, x)


@emit.register
def _where(stage: Where, schedule: Schedule, *inputs: Value) -> Value:
    return combine(schedule, "SELECT", *inputs)


@emit.register
def _concat(stage: Concat, schedule: Schedule, *inputs: Value) -> Value:
    parts = [schedule.viewed(each) for each in inputs]
    shape = stage.output_shape(*(each.shape for each in parts))
    whole, start = schedule.new(shape, max(parts, key=lambda each: each.size).order), 0
    for part in parts:
        region = [slice(None)] * len(shape)
        region[stage.axis] = slice(start, start := start + part.shape[stage.axis])
        schedule.copy(part, whole.sliced(region))
    return whole


@emit.register
def _reshape(stage: Reshape, schedule: Schedule, x: Value) -> Value:
    return x.reshaped(stage.shape)


@emit.register
def _transpose(stage: Transpose, schedule: Schedule, x: Value) -> Value:
    return schedule.viewed(x).transposed(stage.axes)


@emit.register
def _slice(stage: Slice, schedule: Schedule, x: Value) -> Value:
    return schedule.viewed(x).sliced(stage.region)


@emit.register
def _pad(stage: Pad, schedule: Schedule, x: Value) -> Value:
    region = [slice(at, at + size) for at, size in zip(stage.before, x.shape, strict=True)]
    return schedule.embedded(x, stage.output_shape(x.shape), region, stage.value)


@emit.register
def _take(stage: Take, schedule: Schedule, x: Value) -> Value:
    x, out, sizes = along(schedule, x, [stage.axis], stage.output_shape(x.shape))
    indices = schedule.weights(np.array(stage.indices), np.int32)
    schedule.call(_REDUCING, "take", indices, len(stage.indices), *sizes, x, out)
    return out


@emit.register
def _reduce(stage: Reduce, schedule: Schedule, x: Value) -> Value:
    x, out, sizes = along(schedule, x, stage.axes, stage.output_shape(x.shape))
    factor = 1 / sizes[1] if stage.operation == "mean" else 1.0
    schedule.call(_REDUCING, "reduce", Word(_REDUCTIONS[stage.operation]), *sizes, factor, x, out)
    return out


@emit.register
def _softmax(stage: Softmax, schedule: Schedule, x: Value) -> Value:
    x, out, sizes = along(schedule, x, [stage.axis], x.shape)
    schedule.call(_REDUCING, "softmax", int(stage.log), *sizes, x, out)
    return out


def _as_image(schedule: Schedule, x: Value) -> Value:
    """(C, *size) as (1, *size, C)."""
    moved = schedule.viewed(x).transposed([*range(1, len(x.shape)), 0])
    return moved.reshaped((1, *moved.shape))


def _from_image(y: Value) -> Value:
    rank = len(y.shape) - 1
    return y.reshaped(y.shape[1:]).transposed([rank - 1, *range(rank - 1)])


def _by_channel(numbers: Array, x: Value) -> Array:
    return numbers.reshape((-1, *(1,) * len(x.shape))[: len(x.shape)])


def _reach(axis: Axis) -> int:
    return (axis.taps - 1) * axis.dilation

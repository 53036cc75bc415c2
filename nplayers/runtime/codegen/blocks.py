"""ReSPro blocks as calls. Blocks never nest, so one variable holds each denominator in turn."""

import math

from nplayers.kernels import banded

from ..block import Block, Collapsed, SplitBlock
from . import windows
from .elementwise import combine
from .primitives import emit, emit_chain
from .schedule import Schedule, Struct, Word, no_activation
from .values import Value

HEADER = "inference/respro.h"


class Double(float):
    """A number that C must not round to float."""


@emit.register
def _block(stage: Block, schedule: Schedule, x: Value) -> Value:
    return _divide(schedule, _fraction(stage, schedule, x), stage.scale)


@emit.register
def _collapsed(stage: Collapsed, schedule: Schedule, x: Value) -> Value:
    return _collapse(stage, schedule, _start(schedule, x))


@emit.register
def _split_block(stage: SplitBlock, schedule: Schedule, x: Value) -> Value:
    return _collapse(stage.rest, schedule, _fraction(stage.front, schedule, x))


def _start(schedule: Schedule, x: Value) -> Value:
    x = schedule.arranged(x)
    schedule.statement(HEADER, "denominator = sqrt(dot({0}, {0}, {1}));", x, x.size)
    return x


def _fraction(block: Block, schedule: Schedule, x: Value) -> Value:
    z = _start(schedule, x)
    for segment, weight in zip(block.segments, block.weights, strict=False):
        z = schedule.arranged(emit_chain(segment, schedule, z))
        template = "denominator += {2} * dot({0}, {0}, {1});"
        schedule.statement(HEADER, template, z, z.size, Double(weight))
    return emit_chain(block.segments[-1], schedule, z)


def _divide(schedule: Schedule, z: Value, scale: float) -> Value:
    z = schedule.arranged(z)
    out = schedule.new(z.shape, z.order)
    schedule.call(HEADER, "divide", z, z.size, Double(scale), Word("denominator"), out)
    return out


def _collapse(stage: Collapsed, schedule: Schedule, x: Value) -> Value:
    layout, scale = stage.layout(x.shape), Double(stage.form_scale)
    across, down, own, reach = layout.blocks
    arrays = windows.padded_rows(schedule, stage.form), *_windows_and_tiles(schedule, x, layout)
    block = Struct("dense_layer", [own, reach, no_activation()])
    sides = zip((across, down), stage.form.shape[:2], stage.middle, strict=True)
    tiling = Struct("tiling", [list(side) for side in sides])
    template = "denominator += {} * quadratic({}, {}, {}, {}, {}, {}) + {};"
    numbers = schedule.new((own,)), Double(stage.constant)
    schedule.statement(HEADER, template, scale, block, tiling, *arrays, *numbers)
    if stage.form_bias is not None:
        flat = schedule.arranged(x, range(len(x.shape)))
        arguments = scale, flat, schedule.weights(stage.form_bias), x.size
        schedule.statement(HEADER, "denominator += {} * dot({}, {}, {});", *arguments)
    z = windows.dense(schedule, x, stage.numerator, stage.numerator_bias)
    y, bias = _divide(schedule, z, stage.scale), schedule.weights(stage.bias)
    return (y if bias is None else combine(schedule, "SUM", y, bias)).reshaped(stage.shape)


def _windows_and_tiles(schedule: Schedule, x: Value, layout: banded.Layout) -> list[Value]:
    """Each block's window and its tile, one after another, as in `kernels.banded`."""
    (rows, depth, columns), (tall, wide), (below, beside) = layout
    across, down, _, _ = layout.blocks
    channels = math.prod(x.shape[:1])
    rest = depth // channels
    split = schedule.viewed(x.reshaped((channels, rows, columns, rest))).transposed([1, 0, 3, 2])
    padded = schedule.new((down * tall + below, channels, rest, across * wide + 2 * beside))
    schedule.call("inference/combining.h", "fill", padded, padded.size, 0.0)
    inside = [slice(rows), slice(None), slice(None), slice(beside, beside + columns)]
    schedule.copy(split, padded.sliced(inside))
    row, line = padded.steps[0], padded.sizes[-1]
    steps = (wide, tall * row, row, line, 1)
    return [
        schedule.arranged(
            Value(padded.buffer, (across, down, high, depth, long), steps, at), range(5)
        )
        for (high, long), at in ((layout.window, 0), (layout.tile, beside))
    ]

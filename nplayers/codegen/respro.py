"""ReSPro blocks as calls.

Blocks never nest, so one variable holds each denominator in turn. A statement names it as
`{denominator}`, and a grouped one has `{group}` for all the samples' own, their count and pitch.
"""

import math

import numpy as np

from nplayers.autograd.backend import to_host
from nplayers.kernels import banded
from nplayers.native.geometry import PANEL, parts
from nplayers.runtime import Block, Collapsed, Graph, Int8Weights, ScaleShift, SplitBlock

from . import windows
from .primitives import combine, emit, emit_graph
from .schedule import Double, Schedule, Struct, View

HEADER = "inference/respro.h"


@emit.register
def _block(stage: Block, schedule: Schedule, x: View) -> View:
    return _divide(schedule, _fraction(stage, schedule, x), stage.scale)


@emit.register
def _collapsed(stage: Collapsed, schedule: Schedule, x: View) -> View:
    return _collapse(stage, schedule, _start(schedule, x))


@emit.register
def _split_block(stage: SplitBlock, schedule: Schedule, x: View) -> View:
    return _collapse(stage.rest, schedule, _fraction(stage.front, schedule, x))


def collapse_int8(stage: Collapsed, stored: Int8Weights, schedule: Schedule, x: View) -> View:
    """A collapsed block whose numerator and form stay the int8 of `stored`."""
    return _collapse(stage, schedule, _start(schedule, x), stored)


def _start(schedule: Schedule, x: View) -> View:
    x = schedule.arranged(x)
    schedule.statement(HEADER, "{denominator} = sqrt(dot({0}, {0}, {1}));", x, x.size)
    return x


def _fraction(block: Block, schedule: Schedule, x: View) -> View:
    z = _start(schedule, x)
    for segment, weight in zip(block.segments, block.weights, strict=False):
        z = schedule.arranged(emit_graph(Graph.of(segment), schedule, z))
        template = "{denominator} += {2} * dot({0}, {0}, {1});"
        schedule.statement(HEADER, template, z, z.size, Double(weight))
    return emit_graph(Graph.of(block.segments[-1]), schedule, z)


def _divide(schedule: Schedule, z: View, scale: float) -> View:
    z = schedule.arranged(z)
    out = schedule.new(z.shape, z.order)
    template = "divide({}, {}, {}, {denominator}, {});"
    schedule.statement(HEADER, template, z, z.size, Double(scale), out)
    return out


def _collapse(
    stage: Collapsed, schedule: Schedule, x: View, stored: Int8Weights | None = None
) -> View:
    _add_quadratic(stage, schedule, x, stored)
    if stage.constant:
        schedule.statement(HEADER, "{denominator} += {};", Double(stage.constant))
    if stage.form_bias is not None:
        flat = schedule.arranged(x, range(len(x.shape)))
        arguments = Double(stage.form_scale), flat, schedule.weights(stage.form_bias), x.size
        schedule.statement(HEADER, "{denominator} += {} * dot({}, {}, {});", *arguments)
    if stored:
        with schedule.storing_int8():
            z = windows.dense(schedule, x, stored.integers["numerator"], None)
        z = emit(ScaleShift(stored.scales[0], stage.numerator_bias), schedule, z)
    else:
        z = windows.dense(schedule, x, stage.numerator, stage.numerator_bias)
    y, bias = _divide(schedule, z, stage.scale), schedule.weights(stage.bias)
    return (y if bias is None else combine(schedule, "SUM", y, bias)).reshaped(stage.shape)


def _add_quadratic(
    stage: Collapsed, schedule: Schedule, x: View, stored: Int8Weights | None
) -> None:
    layout = stage.layout(x.shape)
    (tall, wide), beside, (across, down, rows, reach) = layout.tile, layout.band[1], layout.blocks
    strips = _strips(schedule, x, layout)
    places = np.arange(reach).reshape(layout.window[0], -1, layout.window[1])
    own = places[:tall, :, beside : beside + wide].ravel()
    blocks = stored.integers["form"] if stored else to_host(stage.form)
    table, weights = windows.pieces(blocks.reshape(-1, rows, reach), own)
    steps = strips.steps[0], tall * strips.steps[1]
    axes = zip((across, down), stage.form.shape[:2], stage.middle, steps, strict=True)
    form = Struct("banded_form", [*axes, table.shape[1], Double(stage.form_scale)])
    kept = schedule.weights(weights, np.int8 if stored else np.float32)
    arrays = schedule.weights(table, np.int32), kept, strips
    if stored:
        template, scales = "{denominator} += int8_quadratic({}, {}, {}, {}, {});", stored.scales[1]
        schedule.statement(
            "inference/int8_form.h", template, form, *arrays, schedule.weights(scales)
        )
        return
    template = "add_quadratic({}, {}, {}, {}, {group});"
    schedule.statement("inference/banded.h", template, form, *arrays, grouped=True)


def _strips(schedule: Schedule, x: View, layout: banded.Layout) -> View:
    """For each column of tiles, the part of the grid that its windows cover, with its zeros.

    That is (across, rows, depth, a window's columns), in which each window is contiguous.
    """
    (rows, depth, columns), (tall, wide), (below, beside) = layout
    (across, down, _, _), span = layout.blocks, layout.window[1]
    channels = math.prod(x.shape[:1])
    rest = depth // channels
    grid = schedule.viewed(x.reshaped((channels, rows, columns, rest))).transposed([1, 0, 3, 2])
    # The kernel reads whole panels, and so a little beyond the last window.
    height = down * tall + below + parts(PANEL, depth * span)
    padded = schedule.new((height, channels, rest, across * wide + 2 * beside))
    schedule.call("inference/combining.h", "fill", padded, padded.size, 0.0)
    inside = [slice(rows), slice(None), slice(None), slice(beside, beside + columns)]
    schedule.copy(grid, padded.sliced(inside))
    steps = wide, padded.steps[0], padded.sizes[-1], 1
    return schedule.arranged(View(padded.buffer, (across, height, depth, span), steps), range(4))

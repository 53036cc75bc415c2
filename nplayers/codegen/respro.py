"""ReSPro blocks as calls.

Blocks never nest, so one variable holds each denominator in turn. A statement names it as
`{denominator}`, and a grouped one has `{group}` for all the samples' own, their count and pitch.
"""

import math

import numpy as np

from nplayers.autograd.backend import Array, to_host
from nplayers.kernels import banded
from nplayers.native.geometry import PANEL, parts
from nplayers.runtime import Block, Collapsed, Graph, Int8Weights, ScaleShift, SplitBlock

from . import windows
from .primitives import combine, emit, emit_graph
from .schedule import Double, Schedule, Struct, View, padded

HEADER = "inference/respro.h"
# As in banded.h.
_PIECE_ROWS = 3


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
    (grid_rows, depth, columns), (tall, wide), (below, beside) = layout
    (across, down, rows, reach), span = layout.blocks, layout.window[1]
    channels = math.prod(x.shape[:1])
    sizes = channels, grid_rows, columns, depth // channels
    grid = schedule.viewed(x.reshaped(sizes)).transposed([1, 0, 3, 2])
    # The kernels read whole panels, and so a little beyond the last window.
    height = down * tall + below + parts(PANEL, depth * span)

    places = np.arange(reach).reshape(layout.window[0], -1, span)
    own = places[:tall, :, beside : beside + wide].ravel()
    blocks = stored.integers["form"] if stored else to_host(stage.form)
    table, weights = _pieces(blocks.reshape(-1, rows, reach), own)
    steps = height * depth * span, tall * depth * span
    axes = zip((across, down), stage.form.shape[:2], stage.middle, steps, strict=True)
    form = Struct("banded_form", [*axes, table.shape[1], Double(stage.form_scale)])
    kept = schedule.weights(weights, np.int8 if stored else np.float32)
    arrays = schedule.weights(table, np.int32), kept
    if not schedule.compact:
        strips = _strips(schedule, grid, layout, height)
        template = "add_quadratic({}, {}, {}, {}, {group});"
        schedule.statement("inference/banded.h", template, form, *arrays, strips, grouped=True)
        return
    plan = Struct("strip_plan", [*grid.sizes, grid.steps, height, span, wide, beside])
    arguments = [form, plan, *arrays, grid, schedule.new(steps[:1])]
    arguments += [schedule.weights(stored.scales[1])] if stored else []
    call = f"{'int8' if stored else 'float'}_quadratic({', '.join(['{}'] * len(arguments))})"
    schedule.statement("inference/compact_form.h", f"{{denominator}} += {call};", *arguments)


def _strips(schedule: Schedule, grid: View, layout: banded.Layout, height: int) -> View:
    """For each column of tiles, the part of the grid that its windows cover, with its zeros.

    That is (across, height, depth, a window's columns), in which each window is contiguous.
    """
    (rows, depth, columns), (_, wide), (_, beside) = layout
    across, span = layout.blocks[0], layout.window[1]
    wider = schedule.new((height, *grid.sizes[1:3], across * wide + 2 * beside))
    schedule.call("inference/combining.h", "fill", wider, wider.size, 0.0)
    inside = [slice(rows), slice(None), slice(None), slice(beside, beside + columns)]
    schedule.copy(grid, wider.sliced(inside))
    steps = wide, wider.steps[0], wider.sizes[-1], 1
    return schedule.arranged(View(wider.buffer, (across, height, depth, span), steps), range(4))


def _pieces(blocks: Array, own: Array) -> tuple[Array, Array]:
    """The table (blocks, pieces, columns) and the weights of banded.h.

    `blocks` is (count, rows, window), and `own` has the place in a window of each row's number.
    """
    rows = padded(padded(blocks, 1, _PIECE_ROWS), 2, PANEL)
    split = rows.reshape(len(blocks), -1, _PIECE_ROWS, rows.shape[-1] // PANEL, PANEL)
    used = split.any(axis=(2, 4))
    kept = (used.cumsum(axis=-1) > 0) & (used[..., ::-1].cumsum(axis=-1)[..., ::-1] > 0)
    kept[0, 0, 0] |= not kept.any()  # C has no empty arrays.
    first, count = kept.argmax(axis=-1), kept.sum(axis=-1)
    table = np.empty((*count.shape, 3 + _PIECE_ROWS), np.int32)
    table[..., 0] = _PIECE_ROWS * (count.cumsum().reshape(count.shape) - count)
    table[..., 1], table[..., 2] = first * PANEL, (first + count) * PANEL
    table[..., 3:] = padded(own, 0, _PIECE_ROWS).reshape(-1, _PIECE_ROWS)
    return table, split.swapaxes(2, 3)[kept]

"""Layers for sequences as calls: GRU and LSTM, embeddings, attention's products, spectrograms."""

import math

import numpy as np

from nplayers.autograd.backend import Array, to_host
from nplayers.kernels.spectra import c_framing, c_tables
from nplayers.native.geometry import MOST_AXES, PANEL, round_up
from nplayers.runtime import (
    Embedding,
    Int8Weights,
    MatMul,
    Recurrent,
    Spectrogram,
)

from . import windows
from .primitives import emit
from .schedule import LOST, Schedule, Struct, View, Word, no_activation

# The steps whose inputs are multiplied together, and so share one reading of the weights. More
# would push the state's weights from the cache; a microcontroller has memory for only a few.
_BLOCK, _COMPACT_BLOCK = 24, 4
_EMBEDDING = "inference/embedding.h"


@emit.register
def recur(stage: Recurrent, schedule: Schedule, x: View, stored: Int8Weights | None = None) -> View:
    """Add the layer's call. With `stored`, its weights stay int8."""
    steps, hidden, features = stage.steps(x.shape), stage.hidden, stage.features
    out, x, state = schedule.new(stage.output_shape(x.shape)), schedule.viewed(x), None
    if stage.reads_state:
        x = schedule.arranged(x)
        state = x.sliced([slice(steps * features, None)])
        x = x.sliced([slice(steps * features)]).reshaped((steps, features))
    columns = round_up(len(stage.weight_hh), PANEL)

    def vector(array: Array | None) -> View | None:
        numbers = np.zeros(0) if array is None else to_host(array).ravel()
        return schedule.weights(np.pad(numbers, (0, columns - len(numbers))))

    def panels(weight: Array) -> View | None:
        (packed,) = windows.panels(to_host(weight).T[None])
        return schedule.weights(packed, np.int8 if stored else np.float32)

    if stored:
        kernel, block = "recur_int8", 1
        weights = [*map(panels, stored.integers.values()), *map(vector, stored.scales)]
    else:
        kernel, block = "recur", _COMPACT_BLOCK if schedule.compact else _BLOCK
        weights = [panels(stage.weight_ih), panels(stage.weight_hh)]
    weights += [vector(stage.bias_ih), vector(stage.bias_hh)]
    peephole = stage.peephole
    if peephole is not None:
        peephole = np.pad(to_host(peephole).ravel(), (0, PANEL))
    options = Word(stage.cell.upper()), stage.reverse, stage.activation == "relu", stage.sequence
    layer = Struct("recurrent_layer", [*options, steps, features, hidden, columns, *x.steps, block])
    memory = schedule.new((3 * round_up(hidden, PANEL) + (block + 1) * columns + PANEL,))
    arguments = layer, x, state, *weights, schedule.weights(peephole), out, memory
    schedule.call("inference/recurrent.h", kernel, *arguments)
    return out


@emit.register
def embed(stage: Embedding, schedule: Schedule, x: View, int8: Int8Weights | None = None) -> View:
    """A table that a dense layer uses too is read from that layer's panels."""
    x, out = schedule.arranged(x, range(len(x.shape))), schedule.new(stage.output_shape(x.shape))
    in_panels = schedule.sharing.varies and not int8
    how = Struct("embedding", [x.size, *stage.weight.shape, PANEL if in_panels else 1])
    if int8:
        table, scales = schedule.weights(int8.integers["weight"], np.int8), int8.scales[0]
        kernel = f"{LOST} |= embed_int8"
        schedule.call(_EMBEDDING, kernel, how, x, table, schedule.weights(scales), out)
    else:
        weight = to_host(stage.weight)
        table = schedule.weights(windows.panels(weight.T[None]) if in_panels else weight)
        schedule.call(_EMBEDDING, f"{LOST} |= embed", how, x, table, out)
    return out


@emit.register
def _matmul(stage: MatMul, schedule: Schedule, a: View, b: View) -> View:
    """Both are read where they lie."""
    a, b = schedule.viewed(a), schedule.viewed(b)
    shape = stage.output_shape(a.shape, b.shape)
    *stack, rows, columns = shape
    axes = [
        [size, *(each.steps[axis] * (each.sizes[axis] > 1) for each in (a, b))]
        for axis, size in reversed(list(enumerate(stack)))
        if size > 1
    ]
    if len(axes) > MOST_AXES:
        raise ValueError(f"C cannot multiply matrices to shape {shape}: it has too many axes")
    sizes, then = [rows, a.shape[-1], columns, *a.steps[-2:], *b.steps[-2:]], no_activation()
    how = Struct("matrix_product", [*sizes, len(axes), axes or [[1, 0, 0]], then])
    out, packed = schedule.new(shape), schedule.new((a.shape[-1], round_up(columns, PANEL)))
    schedule.call(
        "inference/matmul.h", "matmul", how, a, b, out, packed, result=out, activation=then
    )
    return out


@emit.register
def _spectrogram(
    stage: Spectrogram, schedule: Schedule, x: View, gain: float = 1.0, bias: float = 0.0
) -> View:
    """That of `gain`·x + `bias`, where x is floats or int16."""
    x = schedule.arranged(x, range(len(x.shape)))
    out = schedule.new(stage.output_shape(x.shape))
    how = Struct("framing", c_framing(x.shape[-1], stage.frames, stage.bands, gain, bias))
    tables, spans = (schedule.weights(a, a.dtype) for a in c_tables(stage.frames, stage.bands))
    if schedule.compact:
        schedule.headers["inference/one_frame.h"] = None
    # Two arrays of complex numbers, of which a frame of even length takes half as many.
    floats = 2 * stage.n_fft * (1 + stage.n_fft % 2)
    scratch = schedule.new((floats, 1 if schedule.compact else PANEL))
    signals = x, int(x.dtype == np.int16), 0, math.prod(x.shape[:-1])
    schedule.call("spectra.h", "spectrogram", how, tables, spans, *signals, scratch, out)
    return out

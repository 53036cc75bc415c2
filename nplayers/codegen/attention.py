"""What attention is made of, as calls: embeddings, and products of two values."""

import numpy as np

from nplayers.autograd.backend import to_host
from nplayers.native.geometry import MOST_AXES, PANEL, round_up
from nplayers.runtime import Embedding, Int8Weights, MatMul

from . import windows
from .schedule import LOST, Schedule, Struct, View, no_activation

_EMBEDDING = "inference/embedding.h"


def matmul(stage: MatMul, schedule: Schedule, a: View, b: View) -> View:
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

"""PyTorch's GRU and LSTM in C. The cells that only ONNX has are left to NumPy."""

import ctypes
from typing import Any

from nplayers.autograd.backend import Array
from nplayers.native.geometry import PANEL, Size, round_up

from .. import recurrent
from ..buffers import empty
from ..layout import contiguous
from ..recurrent import Cell, Forward, Weights
from .calling import pointer, replaces, require, run, steps, strided_pointer

_Arrays = ctypes.c_void_p * 7


@replaces(recurrent.recur)
def _recur(
    x: Array,
    h: Array | None,
    c: Array | None,
    weights: Weights,
    cell: Cell,
    sequence: bool = True,
    saves: bool = False,
) -> tuple[Array, Array | None]:
    (count, length, _), hidden = x.shape, weights.weight_hh.shape[1]
    y = empty((count, (length if sequence else 1) + cell.states - 1, hidden), x)
    shape = length, count, cell.gates + 1, round_up(hidden, PANEL)
    saved = empty(shape, x).transpose(2, 0, 1, 3) if saves else None
    _run("recur_forward", Forward(x, h, c, y, saved), weights, cell, sequence)
    return y, saved


@replaces(recurrent.gradients)
def _gradients(
    g: Array, done: Forward, weights: Weights, cell: Cell, to_x: bool
) -> list[Array | None]:
    wanted = done.x if to_x else None, done.h, done.c, *weights[:4]
    found = [None if each is None else empty(each.shape, g) for each in wanted]
    outputs = _Arrays(*(None if each is None else pointer(each, each.shape) for each in found))
    _run("recur_backward", done, weights, cell, True, pointer(contiguous(g), done.y.shape), outputs)
    return [*found, None]


def _run(
    name: str, done: Forward, weights: Weights, cell: Cell, sequence: bool, *others: Any
) -> None:
    """Call one of recurrent.c's two functions, whose first arguments are the same."""
    require(cell.kind != "gru_reset_first" and cell.activation == "tanh")
    require(weights.peephole is None and (weights.bias_ih is None) == (weights.bias_hh is None))
    (count, length, features), hidden = done.x.shape, weights.weight_hh.shape[1]
    rows, saved = cell.gates * hidden, None
    shapes = (count, hidden), (count, hidden), (rows, features), (rows, hidden), (rows,), (rows,)
    inputs = [strided_pointer(done.x, done.x.shape)] + [
        None if each is None else pointer(contiguous(each), shape)
        for each, shape in zip((done.h, done.c, *weights[:4]), shapes, strict=True)
    ]
    y = pointer(done.y, (count, (length if sequence else 1) + cell.states - 1, hidden))
    if done.saved is not None:
        padded = length, count, cell.gates + 1, round_up(hidden, PANEL)
        saved = pointer(done.saved.transpose(1, 2, 0, 3), padded)
    sizes = count, length, features, hidden, cell.gates, cell.reverse, sequence, *steps(done.x)
    run(name, (Size * len(sizes))(*sizes), _Arrays(*inputs), y, saved, *others)

"""A ReSPro block's denominator in ONNX.

As in the runtime, the numbers of which a sample has one are float64, in columns of shape (N, 1):
the squares of a deep block are out of float32's range.
"""

import itertools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import banded
from nplayers.runtime import Collapsed

from .nodes import OnnxGraph, integers


def squared_norms(graph: OnnxGraph, x: str) -> str:
    """‖x‖² for each sample."""
    return graph.add("ReduceSumSquare", _double_rows(graph, x), integers([1]))


def norms(graph: OnnxGraph, x: str) -> str:
    """‖x‖ for each sample."""
    return graph.add("Sqrt", squared_norms(graph, x))


def add_term(graph: OnnxGraph, o: str, weight: float, term: str) -> str:
    """o + weight · term."""
    return graph.add("Add", o, graph.add("Mul", term, np.float64(weight)))


def divide(graph: OnnxGraph, z: str, scale: float, o: str) -> str:
    """scale · z / o, and 0 where o is 0, with each sample flattened."""
    zero = np.float64(0)
    factors = graph.add("Div", np.float64(scale), o)
    factors = graph.add("Where", graph.add("Equal", o, zero), zero, factors)
    return graph.cast(graph.add("Mul", _double_rows(graph, z), factors), np.float32)


def collapsed(graph: OnnxGraph, stage: Collapsed, x: str, shape: Shape, start: str) -> str:
    """A collapsed block's output, where `start` is the first term of its denominator."""
    flat = graph.add("Flatten", x)
    o = graph.add("Add", start, np.float64(stage.constant))
    o = add_term(graph, o, stage.form_scale, _quadratic(graph, flat, stage, shape))
    if stage.form_bias is not None:
        linear = graph.cast(graph.add("MatMul", flat, stage.form_bias[:, None]), np.float64)
        o = add_term(graph, o, stage.form_scale, linear)
    z = graph.shift(graph.add("MatMul", flat, stage.numerator.T), stage.numerator_bias)
    return graph.reshape(graph.shift(divide(graph, z, stage.scale, o), stage.bias), stage.shape)


def _quadratic(graph: OnnxGraph, flat: str, stage: Collapsed, shape: Shape) -> str:
    """xᵀQx for each flattened sample of `shape`: Σ tileᵀ · block · window, as in `banded`."""
    tiles, windows = _places(stage.layout(shape), shape)
    # With the batch last, gathering copies runs of numbers, and a block multiplies all samples.
    columns = graph.transpose(graph.add("Pad", flat, integers([0, 0, 0, 1])), (1, 0))
    (across, down), (first, second) = tiles.shape[:2], stage.middle
    sums = []
    for (a, stored_a), (d, stored_d) in itertools.product(
        banded.runs(range(across), across, stage.form.shape[0], first),
        banded.runs(range(down), down, stage.form.shape[1], second),
    ):
        blocks = stage.form[stored_a, stored_d]
        products = graph.add("MatMul", blocks, graph.add("Gather", columns, windows[a, d]))
        terms = graph.add("Mul", products, graph.add("Gather", columns, tiles[a, d]))
        terms = graph.cast(terms, np.float64)
        sums.append(graph.add("ReduceSum", terms, integers([0, 1, 2]), keepdims=0))
    return graph.reshape(graph.total(sums), [1])


def _places(layout: banded.Layout, shape: Shape) -> tuple[Array, Array]:
    """The indices of each tile and each window in a flattened sample with a zero appended."""
    (rows, depth, columns), (tall, wide), (below, beside) = layout
    across, down = layout.blocks[:2]
    size = math.prod(shape)
    grid = np.full((down * tall + below, depth, across * wide + 2 * beside), size, np.int32)
    grid[:rows, :, beside : beside + columns] = banded.to_grid(np.arange(size).reshape(1, *shape))
    windows = sliding_window_view(grid, (layout.window[0], depth, layout.window[1]))
    windows = windows[::tall, 0, ::wide].swapaxes(0, 1)
    tiles = windows[:, :, :tall, :, beside : beside + wide]
    return tiles.reshape(across, down, -1), windows.reshape(across, down, -1)


def _double_rows(graph: OnnxGraph, x: str) -> str:
    return graph.cast(graph.add("Flatten", x), np.float64)

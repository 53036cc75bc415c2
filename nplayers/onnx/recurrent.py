"""The primitive `Recurrent` as ONNX's GRU or LSTM, whose gates lie in another order."""

import itertools
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.runtime import Recurrent

from .nodes import OnnxGraph, integers
from .primitives import convert

ONNX_GATES = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2], "peephole": [0, 2, 1]}
"""For each of ONNX's gates, its place among PyTorch's."""


def reordered(array: Array, order: Any) -> Array:
    """An array whose first axis holds one gate after another, with the gates in this order."""
    return array.reshape(len(order), -1)[order].reshape(array.shape)


@convert.register
def _recurrent(stage: Recurrent, graph: OnnxGraph, x: str, shape: Shape) -> str:
    """Add the node, with time as its first axis, since ONNX Runtime knows no other layout."""
    operator, hidden = "LSTM" if stage.cell == "lstm" else "GRU", stage.hidden
    order, states = ONNX_GATES[operator], [""] * stage.states
    if stage.reads_state:
        steps = stage.steps(shape)
        ends = [0, *(steps * stage.features + hidden * n for n in range(stage.states + 1))]
        x, *states = (
            graph.add("Slice", x, integers([start]), integers([end]), integers([1]))
            for start, end in itertools.pairwise(ends)
        )
        x, states = graph.reshape(x, (steps, stage.features)), [_led(graph, h) for h in states]
    weights = [_led(graph, reordered(each, order)) for each in (stage.weight_ih, stage.weight_hh)]
    biases = [reordered(each, order) for each in (stage.bias_ih, stage.bias_hh) if each is not None]
    inputs = [*weights, _led(graph, np.concatenate(biases)) if biases else "", "", *states]
    if stage.peephole is not None:
        inputs.append(_led(graph, stage.peephole[ONNX_GATES["peephole"]].ravel()))
    options: dict[str, Any] = {"direction": "reverse" if stage.reverse else "forward"}
    if stage.cell == "gru":
        options["linear_before_reset"] = 1
    if stage.activation == "relu":
        options["activations"] = ["Sigmoid", *["Relu"] * stage.states]
    y = graph.add(operator, graph.transpose(x, (1, 0, 2)), *inputs, hidden_size=hidden, **options)
    h, *c = (f"{y}_{name}" for name in "hc"[: stage.states])
    graph.nodes[-1].output[:] = [y if stage.sequence else "", h, *c]
    rows = graph.add("Squeeze", y, integers([1])) if stage.sequence else h
    return graph.transpose(graph.add("Concat", rows, *c, axis=0) if c else rows, (1, 0, 2))


def _led(graph: OnnxGraph, value: str | Array) -> str:
    """With a first axis for the one direction. Only without it can a matrix be stored as int8."""
    return graph.add("Unsqueeze", value, integers([0]))

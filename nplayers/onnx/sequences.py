"""The ONNX nodes for a GRU, an LSTM, spectrograms and log-mel features."""

import itertools
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.spectra import mel_filters, window
from nplayers.runtime import Recurrent, Spectrogram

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


@convert.register
def _spectrogram(stage: Spectrogram, graph: OnnxGraph, x: str, shape: Shape) -> str:
    """The Fourier transform is a strided convolution, since few runtimes have STFT."""
    frames, bands, signals = stage.frames, stage.bands, math.prod(shape[:-1])
    x = graph.reshape(x, (1, signals, shape[-1]))
    if frames.padding:
        x = graph.add("Pad", x, integers([0, 0, 0, frames.padding] * 2), mode=frames.pad_mode)
    parts = graph.add("Conv", x, _fourier_filters(stage, graph), strides=[1, frames.hop_length])
    parts = graph.reshape(parts, (2, frames.bins, signals, frames.count_in(shape[-1])))
    y = graph.add("ReduceSumSquare", parts, integers([1]), keepdims=0)
    if frames.power == 1:
        y = graph.add("Sqrt", y)
    if bands:
        y = graph.add("Conv", y, mel_filters(bands, frames.n_fft, np.float32)[..., None, None])
        y = graph.add("Log", graph.add("Add", y, np.float32(bands.eps)))
    return graph.reshape(graph.transpose(y, (0, 2, 1, 3)), stage.output_shape(shape))


def _fourier_filters(stage: Spectrogram, graph: OnnxGraph) -> str:
    """The windowed cosine of each bin, and then its sine, as (2·bins, 1, 1, n_fft).

    They are a constant expression, so the file holds one period of a sine, and no square matrix.
    """
    n_fft, times = stage.n_fft, np.arange(stage.n_fft, dtype=np.int32)
    angles = 2 * np.pi * times / n_fft
    phases = graph.add("Mul", times[: stage.frames.bins, None], times)
    phases = graph.add("Mod", phases, np.int32(n_fft))
    circle = np.array([np.cos(angles), np.sin(angles)], np.float32)
    waves = graph.add("Gather", circle, phases, axis=1)
    return graph.reshape(graph.add("Mul", waves, window(stage.frames, np.float32)), (1, 1, n_fft))

"""Spectrograms and log-mel features as ONNX nodes.

The Fourier transform is a strided convolution, since few runtimes have STFT. Its filters are a
constant expression, so the file holds one period of a sine where it would hold a square matrix.
"""

import math

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.kernels.spectra import mel_filters, window
from nplayers.runtime import Spectrogram

from .nodes import OnnxGraph, integers
from .primitives import convert


@convert.register
def _spectrogram(stage: Spectrogram, graph: OnnxGraph, x: str, shape: Shape) -> str:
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
    """The windowed cosine of each bin, and then its sine, as (2·bins, 1, 1, n_fft)."""
    n_fft, times = stage.n_fft, np.arange(stage.n_fft, dtype=np.int32)
    angles = 2 * np.pi * times / n_fft
    phases = graph.add("Mul", times[: stage.frames.bins, None], times)
    phases = graph.add("Mod", phases, np.int32(n_fft))
    circle = np.array([np.cos(angles), np.sin(angles)], np.float32)
    waves = graph.add("Gather", circle, phases, axis=1)
    return graph.reshape(graph.add("Mul", waves, window(stage.frames, np.float32)), (1, 1, n_fft))

"""Spectrograms and log-mel features as calls, and the way in for a sound's int16 samples."""

import math

import numpy as np

from nplayers.autograd.backend import to_host
from nplayers.kernels.spectra import c_framing, c_tables
from nplayers.native.geometry import PANEL
from nplayers.runtime import Affine, Graph, Quantize, Reshape, ScaleShift, Spectrogram

from .primitives import emit
from .schedule import Schedule, Struct, View

_FULL_SCALE = 32768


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


def read_sound(graph: Graph, schedule: Schedule, samples: View) -> tuple[Graph, View]:
    """Add the calls that read int16 or float samples. Gives the rest of `graph`, and its input.

    A spectrogram or a `Quantize` reads them as they are, also after reshapes and a normalization.
    Any other first step needs a copy in floats.
    """
    are_int16 = samples.dtype == np.int16
    x, gain, bias = samples, 1 / _FULL_SCALE if are_int16 else 1.0, 0.0
    for place, (stage, _) in enumerate(graph.nodes):
        if tuple(graph.last_uses[place]) != (place,):
            break
        if isinstance(stage, Reshape):
            x = x.reshaped(stage.shape)
        elif isinstance(stage, ScaleShift | Affine) and stage.scale.size == 1:
            scale, shift = (
                to_host(0 if a is None else a).item() for a in (stage.scale, stage.bias)
            )
            gain, bias = gain * scale, bias * scale + shift
        elif isinstance(stage, Spectrogram):
            return graph.after(place), emit(stage, schedule, x, gain, bias)
        elif isinstance(stage, Quantize):
            y = schedule.new(x.shape, dtype=np.uint8)
            kernel = "quantize_int16" if are_int16 else "normalize_and_quantize"
            schedule.each(kernel, [x], y, gain, bias, stage.scale, stage.zero)
            return graph.after(place), y
        else:
            break
    if not are_int16:
        return graph, samples
    floats = schedule.new(samples.shape)
    schedule.each("int16_to_floats", [samples], floats)
    return graph, floats

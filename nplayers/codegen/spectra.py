"""Spectrograms and log-mel features as calls."""

import math

import numpy as np

from nplayers.kernels.spectra import c_framing, c_tables
from nplayers.native.geometry import PANEL
from nplayers.runtime import Spectrogram

from .primitives import emit
from .schedule import Schedule, Struct, View


@emit.register
def _spectrogram(stage: Spectrogram, schedule: Schedule, x: View) -> View:
    """`x` is floats, or the int16 of a raw sound."""
    x = schedule.arranged(x, range(len(x.shape)))
    out = schedule.new(stage.output_shape(x.shape))
    how = Struct("framing", c_framing(x.shape[-1], stage.frames, stage.bands))
    tables, spans = (schedule.weights(a, a.dtype) for a in c_tables(stage.frames, stage.bands))
    if schedule.compact:
        schedule.headers["inference/one_frame.h"] = None
    # Two arrays of complex numbers, of which a frame of even length takes half as many.
    floats = 2 * stage.n_fft * (1 + stage.n_fft % 2)
    scratch = schedule.new((floats, 1 if schedule.compact else PANEL))
    signals = x, int(x.dtype == np.int16), 0, math.prod(x.shape[:-1])
    schedule.call("spectra.h", "spectrogram", how, tables, spans, *signals, scratch, out)
    return out

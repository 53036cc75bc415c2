"""Spectrograms in C."""

import ctypes
import functools
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size, struct

from .. import spectra
from ..buffers import empty
from ..layout import contiguous
from ..spectra import Bands, Frames
from .calling import pointer, replaces, run

_Framing = struct(
    "framing",
    **dict.fromkeys(["steps", "count", "length", "hop", "padding", "reflect", "squared"], Size),
    bands=Size,
    eps=ctypes.c_float,
)


@replaces(spectra.spectrogram)
def _spectrogram(x: Array, frames: Frames, bands: Bands | None) -> Array:
    *others, steps = x.shape
    how, tables, spans = _constants(steps, frames, bands)
    out = empty((*others, bands.n_mels if bands else frames.bins, frames.count_in(steps)), x)
    arrays = pointer(contiguous(x), x.shape), pointer(out, out.shape)
    run("spectrograms", how, Size(x.size // steps), tables, spans, *arrays)
    return out


@functools.lru_cache(16)
def _constants(steps: int, frames: Frames, bands: Bands | None) -> tuple[Any, ...]:
    tables, spans = spectra.c_tables(frames, bands)
    how = ctypes.byref(_Framing(*spectra.c_framing(steps, frames, bands)))
    return how, pointer(tables, tables.shape), pointer(spans, spans.shape, np.int32)

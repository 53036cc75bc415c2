"""Spectrograms and the augmentation of sounds in C."""

import ctypes
import functools

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size, struct

from .. import sound, spectra
from ..buffers import empty
from ..layout import contiguous
from ..spectra import Bands, Frames
from .calling import DOUBLE, numbers, pointer, replaces, require, run

_Framing = struct(
    "framing",
    **dict.fromkeys(["steps", "count", "length", "hop", "padding", "reflect", "squared"], Size),
    bands=Size,
    **dict.fromkeys(["eps", "gain", "bias"], ctypes.c_float),
)
_tables = functools.lru_cache(16)(spectra.c_tables)


@replaces(spectra.spectrogram)
def _spectrogram(x: Array, frames: Frames, bands: Bands | None) -> Array:
    *others, steps = x.shape
    how = _Framing(*spectra.c_framing(steps, frames, bands))
    tables, spans = _tables(frames, bands)
    out = empty((*others, bands.n_mels if bands else frames.bins, frames.count_in(steps)), x)
    constants = pointer(tables, tables.shape), pointer(spans, spans.shape, np.int32)
    arrays = pointer(contiguous(x), x.shape), pointer(out, out.shape)
    run("spectrograms", ctypes.byref(how), Size(x.size // steps), *constants, *arrays)
    return out


@replaces(sound.augment)
def _augment(x: Array, limits: sound.Changes, first: int, keys: Array) -> Array:
    require(x.shape[2] < 2**30)
    out, draws = empty(x.shape, x), (numbers(limits, DOUBLE), pointer(keys, (2,), np.uint32))
    arrays = pointer(contiguous(x), x.shape), pointer(out, x.shape)
    run("augment_sounds", *map(Size, (*x.shape, first)), *draws, *arrays)
    return out

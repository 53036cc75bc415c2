"""Spectrograms and log-mel features along the last axis, and their gradient."""

import math
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, array_module, device_cache, replaceable

from .sliding import window_view
from .threads import serial_blas

# Signals go through the FFT this many numbers at a time. More would leave the processor's cache.
_CHUNK = 1 << 17

# Slaney's scale is linear up to 1,000 Hz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


class Frames(NamedTuple):
    """How a signal is cut into frames, and the power to which their magnitudes are raised."""

    n_fft: int
    win_length: int
    hop_length: int
    power: float
    center: bool
    pad_mode: str

    @property
    def padding(self) -> int:
        """The steps that are added at each end of a signal."""
        return self.n_fft // 2 if self.center else 0

    @property
    def bins(self) -> int:
        """The frequencies of one frame."""
        return self.n_fft // 2 + 1

    def count_in(self, steps: int) -> int:
        """How many frames a signal has."""
        return (steps + 2 * self.padding - self.n_fft) // self.hop_length + 1


class Bands(NamedTuple):
    """Triangular filters on the mel scale, and what is added before the logarithm."""

    sample_rate: float
    n_mels: int
    f_min: float
    f_max: float
    unit_area: bool
    mel_scale: str
    eps: float


@device_cache(16)
def window(frames: Frames, dtype: Any = np.float64, xp: Any = np) -> Array:
    """A periodic Hann window of `win_length`, in the middle of `n_fft` zeros."""
    hann = np.hanning(frames.win_length + 1)[:-1]
    before = (frames.n_fft - frames.win_length) // 2
    return xp.asarray(np.pad(hann, (before, frames.n_fft - len(hann) - before)).astype(dtype))


@device_cache(16)
def mel_filters(bands: Bands, n_fft: int, dtype: Any = np.float64, xp: Any = np) -> Array:
    """The weight of each bin in each band, as (n_mels, bins)."""
    low, high = (_mels(hz, bands.mel_scale) for hz in (bands.f_min, bands.f_max))
    corners = _hertz(np.linspace(low, high, bands.n_mels + 2), bands.mel_scale)[:, None]
    start, peak, end = corners[:-2], corners[1:-1], corners[2:]
    hz = np.arange(n_fft // 2 + 1) * bands.sample_rate / n_fft
    filters = np.minimum((hz - start) / (peak - start), (end - hz) / (end - peak)).clip(0)
    heights = 2 / (end - start) if bands.unit_area else 1
    return xp.asarray((filters * heights).astype(dtype))


@replaceable
def spectrogram(x: Array, frames: Frames, bands: Bands | None) -> Array:
    """(..., steps) as (..., bins, frames), or with `bands` as (..., n_mels, frames)."""
    xp, signals = array_module(x), x.reshape(-1, x.shape[-1])
    shape = bands.n_mels if bands else frames.bins, frames.count_in(x.shape[-1])
    out = xp.empty((len(signals), *shape), x.dtype)
    step = max(_CHUNK // (shape[1] * frames.n_fft) if xp is np else len(signals), 1)
    for first in range(0, len(signals), step):
        y = _powers(_spectra(signals[first : first + step], frames), frames)
        if bands:
            y = xp.log(_energies(y, frames, bands))
        out[first : first + step] = y.swapaxes(1, 2)
    return out.reshape(*x.shape[:-1], *shape)


@replaceable
def spectrogram_gradient(x: Array, g: Array, frames: Frames, bands: Bands | None) -> Array:
    """The gradient of `spectrogram` at x. That of a magnitude of 0 is taken to be 0."""
    xp, n_fft = array_module(x), frames.n_fft
    spectra = _spectra(x.reshape(-1, x.shape[-1]), frames)
    powers, g = _powers(spectra, frames), g.reshape(-1, *g.shape[-2:]).swapaxes(1, 2)
    if bands:
        with serial_blas:
            g = g / _energies(powers, frames, bands) @ mel_filters(bands, n_fft, x.dtype, xp)
    spectra = spectra * (2 * g if frames.power == 2 else g / (powers + (powers == 0)))
    # The inverse transform counts each bin twice, unless that is its own mirror image.
    spectra[..., 1 : (n_fft + 1) // 2] *= 0.5
    pieces = xp.fft.irfft(spectra, n_fft) * (n_fft * window(frames, x.dtype, xp))
    return _overlap_add(pieces, frames, x.shape[-1]).reshape(x.shape)


def c_framing(
    steps: int, frames: Frames, bands: Bands | None, gain: float = 1.0, bias: float = 0.0
) -> list[Any]:
    """The fields of the `framing` in native/spectra.h."""
    sizes = steps, frames.count_in(steps), frames.n_fft, frames.hop_length, frames.padding
    mel = (bands.n_mels, bands.eps) if bands else (0, 0.0)
    return [*sizes, frames.pad_mode == "reflect", frames.power == 2, *mel, gain, bias]


def c_tables(frames: Frames, bands: Bands | None) -> tuple[Array, Array]:
    """The `tables` and the `spans` of that file, which leave out the filters' zeros."""
    roots = np.exp(-2j * np.pi * np.arange(frames.n_fft) / frames.n_fft).view(np.float64)
    filters = mel_filters(bands, frames.n_fft) if bands else np.zeros((1, 1))
    spans = np.stack([(filters > 0).argmax(axis=1), (filters > 0).sum(axis=1)], axis=1)
    tables = np.concatenate([window(frames), roots, filters[filters > 0]])
    return tables.astype(np.float32), spans.astype(np.int32)


def _spectra(signals: Array, frames: Frames) -> Array:
    """The complex (signals, frames, bins)."""
    xp = array_module(signals)
    if frames.padding:
        signals = xp.pad(signals, ((0, 0), (frames.padding,) * 2), frames.pad_mode)
    pieces = window_view(signals, 1, frames.n_fft, frames.hop_length)
    return xp.fft.rfft(pieces * window(frames, signals.dtype, xp))


def _powers(spectra: Array, frames: Frames) -> Array:
    magnitudes = array_module(spectra).abs(spectra)
    return magnitudes * magnitudes if frames.power == 2 else magnitudes


def _energies(powers: Array, frames: Frames, bands: Bands) -> Array:
    filters = mel_filters(bands, frames.n_fft, powers.dtype, array_module(powers))
    with serial_blas:
        return powers @ filters.T + bands.eps


def _overlap_add(pieces: Array, frames: Frames, steps: int) -> Array:
    """The transpose of padding signals and cutting them into (signals, frames, n_fft)."""
    (signals, count, n_fft), hop, padding = pieces.shape, frames.hop_length, frames.padding
    hops = array_module(pieces).zeros((signals, (steps + 2 * n_fft) // hop + 1, hop), pieces.dtype)
    for index, start in enumerate(range(0, n_fft, hop)):
        part = pieces[..., start : start + hop]
        hops[:, index : index + count, : part.shape[2]] += part
    padded = hops.reshape(signals, hops.shape[1] * hop)
    total = padded[:, padding : padding + steps].copy()
    if padding and frames.pad_mode == "reflect":
        total[:, 1 : padding + 1] += padded[:, :padding][:, ::-1]
        total[:, -padding - 1 : -1] += padded[:, padding + steps :][:, :padding][:, ::-1]
    return total


def _mels(hz: float, scale: str) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hz / 700)
    if hz < _KNEE_HZ:
        return hz * _KNEE_MELS / _KNEE_HZ
    return _KNEE_MELS + math.log(hz / _KNEE_HZ) / _LOG_STEP


def _hertz(mels: Array, scale: str) -> Array:
    if scale == "htk":
        return 700 * (10 ** (mels / 2595) - 1)
    above = _KNEE_HZ * np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    return np.where(mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, above)

"""Spectrograms and log-mel features. They hold no arrays: the window and the filters follow."""

import dataclasses
import math
from typing import Any

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.spectra import Bands, Frames, spectrogram

from .primitive import Primitive, ShapeError, as_number, as_shape, as_whole

# Together these bound the filters that a file can ask for.
MOST_FFT, MOST_MELS = 16384, 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Spectrogram(Primitive):
    """(..., steps) as (..., n_fft // 2 + 1, frames), as the layer of that name defines it."""

    kind, version = "spectrogram", 3
    n_fft: int
    win_length: int
    hop_length: int
    power: float
    center: bool
    pad_mode: str

    def __post_init__(self) -> None:
        n_fft = as_whole(self.n_fft, "n_fft", 2, MOST_FFT)
        self._set(
            n_fft=n_fft,
            win_length=as_whole(self.win_length, "win_length", 2, n_fft),
            hop_length=as_shape([self.hop_length], "hop_length")[0],
            power=float(one_of(self.power, "power", 1, 2)),
            center=bool(self.center),
            pad_mode=one_of(self.pad_mode, "pad_mode", "reflect", "constant"),
        )

    @property
    def frames(self) -> Frames:
        """The fields that its kernels cut a signal by."""
        return Frames(*(getattr(self, name) for name in Frames._fields))

    @property
    def bands(self) -> Bands | None:
        """The fields of its mel filters, if it has any."""
        return None

    def output_shape(self, shape: Shape) -> Shape:
        frames, bands, least = self.frames, self.bands, self.n_fft
        if self.center:
            least = frames.padding + 1 if self.pad_mode == "reflect" else 1
        if not shape or shape[-1] < least:
            raise ShapeError(self.kind, shape, f"(N, ..., steps) with at least {least} steps")
        return *shape[:-1], bands.n_mels if bands else frames.bins, frames.count_in(shape[-1])

    def run(self, x: Array) -> Array:
        return spectrogram(x, self.frames, self.bands)

    def multiply_adds(self, shape: Shape) -> int:
        return round(self._framed(shape) * (1 + math.log2(self.n_fft)))

    def workspace(self, shape: Shape) -> int:
        return max(super().workspace(shape), self._framed(shape))

    def _framed(self, shape: Shape) -> int:
        """The numbers in all the frames of a sample."""
        return math.prod(shape[:-1]) * self.frames.count_in(shape[-1]) * self.n_fft


@dataclasses.dataclass(frozen=True, eq=False)
class LogMel(Spectrogram):
    """(..., steps) as (..., n_mels, frames), as the layer of that name defines it."""

    kind = "log_mel"
    sample_rate: float
    n_mels: int
    f_min: float
    f_max: float
    unit_area: bool
    mel_scale: str
    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        numbers = "sample_rate", "f_min", "f_max", "eps"
        self._set(
            **{name: as_number(getattr(self, name), name) for name in numbers},
            n_mels=as_whole(self.n_mels, "n_mels", 1, MOST_MELS),
            unit_area=bool(self.unit_area),
            mel_scale=one_of(self.mel_scale, "mel_scale", "htk", "slaney"),
        )
        if not 0 <= self.f_min < self.f_max <= self.sample_rate / 2:
            raise ValueError(
                f"f_min and f_max must rise from 0 or more to at most half of sample_rate, "
                f"{self.sample_rate / 2:g} Hz, not from {self.f_min:g} to {self.f_max:g}"
            )
        if self.eps <= 0:
            raise ValueError(f"eps must be above 0, as silence has no logarithm, not {self.eps}")

    @property
    def bands(self) -> Bands:
        return Bands(*(getattr(self, name) for name in Bands._fields))


def one_of(value: Any, name: str, *choices: Any) -> Any:
    """`value`, if it is among `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value

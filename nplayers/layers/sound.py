"""Layers for sound and vibration: spectrograms, log-mel features and augmentation."""

from typing import NoReturn

from nplayers import runtime
from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.sound import Changes, augment
from nplayers.kernels.spectra import spectrogram_gradient
from nplayers.runtime.primitive import as_number, check_image
from nplayers.runtime.spectra import one_of
from nplayers.tracing import traced_as

from .arguments import count
from .module import Module
from .step import current_step

_LARGEST_CHANGES = Changes(shift=1, speed=1, volume=100, tone=1, noise=100)


@traced_as(lambda x, transform: x.then(transform))
def _apply(x: Tensor, transform: runtime.Spectrogram) -> Tensor:
    transform.output_shape(x.shape[1:])
    signals, how = x.data, (transform.frames, transform.bands)
    return record(transform.run(signals), [x], lambda g: [spectrogram_gradient(signals, g, *how)])


class Spectrogram(Module):
    """Signals (N, ..., steps) as (N, ..., n_fft // 2 + 1, frames), as torchaudio computes it.

    In C it is a mixed-radix FFT, which in a compact export takes 8·`n_fft` bytes of RAM, or twice
    that for an odd length. In ONNX it is a strided convolution, and needs no STFT operator.

    Args:
        n_fft: The steps in a frame. Any number will do, and one with small factors is quickest.
        win_length: The length of the Hann window, in the middle of the frame; by default `n_fft`.
        hop_length: The steps from one frame to the next; by default half of `win_length`.
        power: 2 for the power of each frequency, or 1 for its magnitude.
        center: Pad each end by `n_fft // 2`, so that frame i has its center at i·`hop_length`.
        pad_mode: That padding is the signal's mirror image, "reflect", or zeros, "constant".
    """

    def __init__(
        self,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        *,
        power: float = 2.0,
        center: bool = True,
        pad_mode: str = "reflect",
    ) -> None:
        self.n_fft, self.win_length, self.hop_length = n_fft, win_length, hop_length
        self.power, self.center, self.pad_mode = power, center, pad_mode
        window = count(n_fft, "n_fft") if win_length is None else count(win_length, "win_length")
        hop = window // 2 if hop_length is None else hop_length
        self._transform = runtime.Spectrogram(n_fft, window, hop, power, center, pad_mode)

    def forward(self, x: Tensor) -> Tensor:
        return _apply(x, self._transform)

    def lower(self, input_shape: Shape) -> list[runtime.Primitive]:
        return [self._transform]


class LogMel(Spectrogram):
    """Signals (N, ..., steps) as (N, ..., n_mels, frames): log(mel spectrogram + `eps`).

    The mel spectrogram is torchaudio's `MelSpectrogram`, and the logarithm is the natural one.
    `Spectrogram` describes the arguments for the frames. For librosa's defaults, set `mel_scale`
    and `norm` to "slaney", and `pad_mode` to "constant".

    Args:
        sample_rate: The steps per second.
        f_min, f_max: The span of the bands in Hz; by default up to half of `sample_rate`.
        n_mels: The number of triangular bands, evenly spaced on the mel scale.
        norm: None for triangles of height 1, or "slaney" for an area of 1.
        mel_scale: "htk", or "slaney" as in librosa.
    """

    def __init__(
        self,
        sample_rate: float = 16000,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        *,
        n_mels: int = 64,
        power: float = 2.0,
        center: bool = True,
        pad_mode: str = "reflect",
        norm: str | None = None,
        mel_scale: str = "htk",
        eps: float = 1e-6,
    ) -> None:
        frames = Spectrogram(
            n_fft, win_length, hop_length, power=power, center=center, pad_mode=pad_mode
        )._transform.frames
        self.sample_rate, self.n_fft, self.n_mels = sample_rate, n_fft, n_mels
        self.win_length, self.hop_length = win_length, hop_length
        self.power, self.center, self.pad_mode = power, center, pad_mode
        self.f_min, self.f_max = f_min, f_max
        self.norm, self.mel_scale, self.eps = norm, mel_scale, eps
        top = as_number(sample_rate, "sample_rate") / 2 if f_max is None else f_max
        unit_area = one_of(norm, "norm", None, "slaney") is not None
        self._transform = runtime.LogMel(
            *frames, sample_rate, n_mels, f_min, top, unit_area, mel_scale, eps
        )


class SoundAugmentation(Module):
    """In training, change each sound (N, channels, steps) at random. Otherwise it does nothing.

    Each argument is the limit of one change, and 0 turns that off. Each change is skipped for a
    quarter of the sounds, so classes that differ only in pitch or in level stay apart.

    Args:
        shift: The sound moves anywhere in the zeros after it, and past either end of the sample by
            up to this fraction of its length.
        speed: Its speed, and so its pitch, is multiplied by exp(-`speed`) to exp(`speed`).
        volume: It gets louder or quieter by up to this many decibels.
        tone: Up to this fraction of each step is added to the next one or taken from it, which
            makes it duller or brighter, as another microphone would.
        noise: White noise is added, from this fraction of the sound's level down to 40 dB less.
    """

    def __init__(
        self,
        shift: float = 0.1,
        speed: float = 0.2,
        volume: float = 20.0,
        tone: float = 0.9,
        noise: float = 0.3,
    ) -> None:
        limits = Changes(shift, speed, volume, tone, noise)
        for name, limit, largest in zip(Changes._fields, limits, _LARGEST_CHANGES, strict=True):
            if not 0 <= as_number(limit, name) <= largest:
                raise ValueError(f"{name} must be from 0 to {largest}, not {limit}")
        self.shift, self.speed, self.volume, self.tone, self.noise = map(float, limits)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        check_image(type(self).__name__, x.shape[1:], 1, None)
        limits = Changes(self.shift, self.speed, self.volume, self.tone, self.noise)
        step = current_step()
        return record(augment(x.data, limits, step.offset, step.draw()), [x], _no_gradient)


def _no_gradient(g: Array) -> NoReturn:
    raise ValueError(
        "SoundAugmentation has no gradient in training mode: put it before every layer that "
        "learns, or for the gradient of the input, call model.eval()"
    )

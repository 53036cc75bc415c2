"""A network for sound, small enough for a microcontroller, and its recipe."""

import math

from nplayers.autograd.backend import Shape
from nplayers.layers import (
    AdaptiveMaxPool2d,
    BatchNorm2d,
    Conv2d,
    Dropout,
    Flatten,
    Linear,
    LogMel,
    Module,
    ReLU,
    SoundAugmentation,
)
from nplayers.layers.arguments import count

from .recipe import Recipe

RECIPE = Recipe(
    epochs=40,
    min_steps=1500,
    batch_size=32,
    optimizer="adamw",
    lr=0.005,
    weight_decay=0.05,
    schedule="one-cycle",
    label_smoothing=0.1,
    normalize=False,
)

FOR_REGRESSION = {"speed": 0.0, "volume": 0.0, "tone": 0.0}
"""The options that a run on numbers starts from: those may depend on the pitch and the level."""

# Longer frames tell pitches apart better, and shorter ones consonants.
_FRAME_SECONDS = 0.032
# At a low rate a frame is longer, so that there are more frequencies than bands.
_LEAST_FFT = 128
# The first convolution strides further over a long sound, so that the others cost no more.
_MOST_COLUMNS = 64


def cnn_audio(
    shape: Shape,
    classes: int,
    sample_rate: int = 16000,
    width: int = 16,
    n_mels: int = 32,
    shift: float = 0.1,
    speed: float = 0.2,
    volume: float = 20.0,
    tone: float = 0.9,
    noise: float = 0.3,
) -> list[Module]:
    """Four convolutions over the log-mel features of sounds (channels, steps).

    The head takes each feature's largest value over time, so a word may lie anywhere. The last five
    options are those of `SoundAugmentation`.
    """
    rate, width = count(sample_rate, "sample_rate"), count(width, "width")
    n_fft = max(2 ** round(math.log2(_FRAME_SECONDS * rate)), _LEAST_FFT)
    if len(shape) != 2 or shape[1] < n_fft:
        raise ValueError(
            f"cnn-audio takes sounds (channels, steps), of {n_fft} steps or more at {rate} Hz, not "
            f"samples of shape {shape}: cnn-1d takes shorter signals"
        )
    # The bands start above the bins into which the window spreads a microphone's constant offset.
    features = LogMel(rate, n_fft, f_min=rate / n_fft, n_mels=n_mels)
    channels, bands, frames = features.output_shape(shape)
    layers: list[Module] = [
        SoundAugmentation(shift, speed, volume, tone, noise),
        features,
        BatchNorm2d(channels, momentum=None, affine=False),
    ]
    pace = max(2, math.ceil(frames / _MOST_COLUMNS))
    stages = [((5, 2 * pace + 1), (2, pace)), ((3, 3), (2, 1)), ((3, 3), (2, 2)), ((3, 3), (1, 1))]
    for number, (kernel, stride) in enumerate(stages, 1):
        padding = [side // 2 for side in kernel]
        convolution = Conv2d(channels, number * width, kernel, stride, padding, bias=False)
        channels, bands = number * width, math.ceil(bands / stride[0])
        layers += [convolution, BatchNorm2d(channels), ReLU()]
    head = AdaptiveMaxPool2d((bands, 1)), Flatten(), Dropout(0.1), Linear(channels * bands, classes)
    return [*layers, *head]

"""Networks that are only timed, and so are no presets. `width` scales their channels."""

import itertools

from nplayers.autograd.backend import Shape
from nplayers.layers import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    BatchNorm,
    BatchNorm1d,
    Conv1d,
    Conv2d,
    Linear,
    MaxPool1d,
    MaxPool2d,
    Module,
    ReLU,
    Rescale,
    ReSPro,
)
from nplayers.models import Preset
from nplayers.models.conformal import classifier


def pooled_cnn(shape: Shape, classes: int, *, width: float = 1) -> list[Module]:
    """Three stages of 32, 64 and 128 channels: two 3×3 convolutions, then a max pool."""
    features: list[Module] = []
    for before, after in itertools.pairwise([shape[0], *_scaled([32, 64, 128], width)]):
        features += [*_unit(before, after, 3), *_unit(after, after, 3), MaxPool2d(2)]
    return classifier(features, shape, [classes])


def deep_chain(shape: Shape, classes: int, *, width: float = 1) -> list[Module]:
    """Nineteen 3×3 convolutions of 16, 32 and 64 channels, with a stride of 2 where they widen."""
    channels = _scaled([16] * 7 + [32] * 6 + [64] * 6, width)
    features = _unit(shape[0], channels[0], 3)
    for place, (before, after) in enumerate(itertools.pairwise(channels), 1):
        features += _unit(before, after, 3, stride=2 if place in (7, 13) else 1)
    return classifier([*features, AdaptiveAvgPool2d(1)], shape, [classes])


def separable(shape: Shape, classes: int, *, width: float = 1) -> list[Module]:
    """Five depthwise-separable blocks of 32 to 256 channels, two of them strided."""
    channels = _scaled([32, 64, 128, 128, 256, 256], width)
    features = _unit(shape[0], channels[0], 3)
    for (before, after), stride in zip(itertools.pairwise(channels), (1, 2, 1, 2, 1), strict=True):
        features += [*_unit(before, before, 3, stride, groups=before), *_unit(before, after, 1)]
    return classifier([*features, AdaptiveAvgPool2d(1)], shape, [classes])


def dk_cl_1d(shape: Shape, classes: int, *, depth: int = 4) -> list[Module]:
    """`dk-cl` for signals."""
    block: list[Module] = []
    for inputs in [shape[0], *[32] * (depth - 1)]:
        block += [Conv1d(inputs, 32, 3, padding=1, bias=False), ReSPro()]
    return classifier([*block, Rescale()], shape, [classes])


def small_mlp(shape: Shape, classes: int, *, units: int = 128, depth: int = 2) -> list[Module]:
    """`depth` hidden layers of `units`."""
    layers: list[Module] = []
    for inputs in [shape[0], *[units] * (depth - 1)]:
        layers += [Linear(inputs, units), ReLU()]
    return [*layers, Linear(units, classes)]


def small_cnn(
    shape: Shape, classes: int, *, width: float = 1, kernel: int = 5, pools: bool = False
) -> list[Module]:
    """Three convolutions over a signal, of 16, 32 and 32 channels, and a global mean."""
    layers: list[Module] = []
    for before, after in itertools.pairwise([shape[0], *_scaled([16, 32, 32], width)]):
        layers += [MaxPool1d(2)] if pools and layers else []
        layers += [Conv1d(before, after, kernel, padding=kernel // 2), BatchNorm1d(after), ReLU()]
    return classifier([*layers, AdaptiveAvgPool1d(1)], shape, [classes])


NETWORKS = {
    "small-mlp": Preset(small_mlp, input_shape=(20,), num_classes=6),
    "small-cnn": Preset(small_cnn, input_shape=(6, 128), num_classes=6),
    "pooled-cnn": Preset(pooled_cnn),
    "deep-chain": Preset(deep_chain),
    "separable": Preset(separable),
    "dk-cl-1d": Preset(dk_cl_1d, input_shape=(3, 1000)),
}


def _unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[Module]:
    convolution = Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, BatchNorm(outputs), ReLU()]


def _scaled(channels: list[int], width: float) -> list[int]:
    if not isinstance(width, int | float) or not 0 < width < float("inf"):
        raise ValueError(f"width must be a positive number, not {width!r}")
    return [max(round(count * width), 1) for count in channels]

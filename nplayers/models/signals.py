"""Networks for signals and for rows of numbers."""

import math

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.layers import (
    AvgPool1d,
    BatchNorm1d,
    Conv1d,
    DenseEnsemble,
    Flatten,
    Linear,
    MaxPool1d,
    Module,
    ReLU,
    TableEncoder,
    Unflatten,
)
from nplayers.layers.arguments import count

from .recipe import Recipe

CNN_1D = Recipe(
    min_steps=1000,
    batch_size=32,
    optimizer="adamw",
    lr=0.005,
    weight_decay=0.05,
    schedule="one-cycle",
)
MLP = Recipe(
    epochs=40,
    min_steps=250,
    batch_size=None,
    optimizer="adamw",
    lr=0.015,
    weight_decay=0.05,
    schedule="one-cycle",
    normalize=False,
)

# The most for one column, and for all together, so that a wide sample costs about its own size.
_FEATURES, _BINS = (8, 320), (48, 4096)

# A signal's value, its slope and its curvature.
_DIFFERENCES = np.array([[0, 1, 0], [0, -1, 1], [1, -2, 1]], np.float32)
# The first convolution strides over longer signals, so that a step's time stays bounded.
_MAX_STEPS = 256
# The head sees the mean of each of this many stretches. Fewer tolerate shifts, and more tell where
# a peak lies.
_STRETCHES = 4


def cnn_1d(shape: Shape, classes: int, width: int = 16) -> list[Module]:
    """Three convolutions over (channels, steps), or over a row of numbers as one channel.

    It has no spectrum: a `LogMel` branch gains little, and takes half as long again to train.
    """
    if len(shape) > 2 or shape[-1] < 3:
        raise ValueError(
            f"cnn-1d takes signals (channels, steps) of 3 steps or more, not samples of shape "
            f"{shape}: mlp takes any"
        )
    layers: list[Module] = [Unflatten(1, (1, *shape))] if len(shape) == 1 else []
    channels, steps = (1, *shape)[-2:]
    layers += _differences(channels)
    channels, steps, width = 3 * channels, steps - 2, count(width, "width")
    stride = math.ceil(steps / _MAX_STEPS)
    stages = [(width, max(7, 2 * stride + 1), stride), (2 * width, 5, 1), (2 * width, 3, 1)]
    for number, (outputs, kernel, stride) in enumerate(stages):
        if number and steps >= 2 * _STRETCHES:
            layers.append(MaxPool1d(2, ceil_mode=True))
            steps = math.ceil(steps / 2)
        convolution = Conv1d(channels, outputs, kernel, stride, kernel // 2, bias=False)
        layers += [convolution, BatchNorm1d(outputs), ReLU()]
        channels, steps = outputs, math.ceil(steps / stride)
    stretch = math.ceil(steps / _STRETCHES)
    features = channels * math.ceil(steps / stretch)
    return [*layers, AvgPool1d(stretch, ceil_mode=True), Flatten(), Linear(features, classes)]


def mlp(
    shape: Shape, classes: int, width: int = 64, depth: int = 2, members: int = 4
) -> list[Module]:
    """An encoding of each number of a sample, then `members` networks of `depth` hidden layers."""
    columns = math.prod(shape)
    features, bins = (max(1, min(most, total // columns)) for most, total in (_FEATURES, _BINS))
    return [
        *([Flatten()] if len(shape) > 1 else []),
        TableEncoder(columns, features, bins),
        DenseEnsemble(columns * features, classes, width, depth, members),
    ]


def plain_mlp(shape: Shape, classes: int, width: int = 128, depth: int = 2) -> list[Module]:
    """What `mlp` was in earlier releases, whose stopped runs and sweeps go on with it."""
    features = math.prod(shape)
    # Normalize gives a whole channel one scale, and a table with no header is one channel.
    layers: list[Module] = [Flatten(), _standardizer(features)] if len(shape) > 1 else []
    for _ in range(count(depth, "depth")):
        layers += [Linear(features, count(width, "width")), ReLU()]
        features = width
    return [*layers, Linear(features, classes)]


def _differences(channels: int) -> list[Module]:
    """Each channel beside its first and second differences, all on one scale.

    In a smooth signal such as a spectrum they are hundreds of times smaller than the level, and
    gradient descent would take very long to find them.
    """
    filters = Conv1d(channels, 3 * channels, 3, groups=channels, bias=False)
    filters.weight.data = np.tile(_DIFFERENCES, (channels, 1))[:, None]
    filters.requires_grad_(False)
    return [filters, _standardizer(3 * channels)]


def _standardizer(channels: int) -> Module:
    # What it sees never changes, so the plain mean over all batches is its best estimate.
    return BatchNorm1d(channels, eps=1e-8, momentum=None, affine=False)

"""The networks of the ConformalLayers paper, as lists of layers.

Each takes a sample's shape and the number of classes; its keywords are the preset's options.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from nplayers.autograd.backend import Shape
from nplayers.layers import (
    AvgPool2d,
    BinaryConv2d,
    BinaryLinear,
    Conv2d,
    Flatten,
    Hardtanh,
    Linear,
    MaskedConv2d,
    MaskedLinear,
    Module,
    ReLU,
    Rescale,
    ReSPro,
    Sequential,
    Sign,
)
from nplayers.layers.arguments import count


def lenet(shape: Shape, classes: int) -> list[Module]:
    """LeNet-5 with ReLU and average pooling."""
    return _lenet(shape, classes, Conv2d, Linear, lambda: [ReLU()])


def lenet_binary(shape: Shape, classes: int) -> list[Module]:
    """LeNet with binarized weights and activations."""
    return _lenet(shape, classes, BinaryConv2d, BinaryLinear, lambda: [Hardtanh(), Sign()])


def lenet_masked(shape: Shape, classes: int) -> list[Module]:
    """LeNet whose weights can be pruned."""
    return _lenet(shape, classes, MaskedConv2d, MaskedLinear, lambda: [ReLU()])


def lenet_cl(
    shape: Shape, classes: int, *, rescale: bool = True, alpha: float | None = None
) -> list[Module]:
    """LeNet whose convolutions form one ReSPro block."""
    block = [
        *(Conv2d(shape[0], 6, 5, bias=False), ReSPro(alpha), AvgPool2d(2)),
        *(Conv2d(6, 16, 5, bias=False), ReSPro(alpha), AvgPool2d(2)),
    ]
    return classifier(_ended(block, rescale), shape, [120, 84, classes])


def base_relu(shape: Shape, classes: int) -> list[Module]:
    """One convolution with ReLU, and a linear head."""
    return classifier([Conv2d(shape[0], 32, 3), ReLU(), AvgPool2d(2)], shape, [classes])


def base_respro(
    shape: Shape, classes: int, *, rescale: bool = True, alpha: float | None = None
) -> list[Module]:
    """One convolution with ReSPro, and a linear head."""
    block = [Conv2d(shape[0], 32, 3, bias=False), ReSPro(alpha), AvgPool2d(2)]
    return classifier(_ended(block, rescale), shape, [classes])


def dk(shape: Shape, classes: int, *, depth: int = 4) -> list[Module]:
    """`depth` convolutions of 32 channels with ReLU, and a linear head."""
    return classifier(_deep(shape, depth, True, ReLU), shape, [classes])


def dk_cl(
    shape: Shape, classes: int, *, depth: int = 4, rescale: bool = True, alpha: float | None = None
) -> list[Module]:
    """`depth` convolutions of 32 channels in one ReSPro block, and a linear head."""
    block = _deep(shape, depth, False, lambda: ReSPro(alpha))
    return classifier(_ended(block, rescale), shape, [classes])


def _lenet(
    shape: Shape,
    classes: int,
    conv: type[Conv2d],
    dense: type[Linear],
    activation: Callable[[], list[Module]],
) -> list[Module]:
    features = [
        *(conv(shape[0], 6, 5), *activation(), AvgPool2d(2)),
        *(conv(6, 16, 5), *activation(), AvgPool2d(2)),
    ]
    return classifier(features, shape, [120, 84, classes], dense, activation)


def _deep(shape: Shape, depth: int, bias: bool, activation: Callable[[], Module]) -> list[Module]:
    layers: list[Module] = []
    for _ in range(count(depth, "depth")):
        layers += [Conv2d(32 if layers else shape[0], 32, 3, padding=1, bias=bias), activation()]
    return layers


def _ended(block: list[Module], rescale: bool) -> list[Module]:
    if not isinstance(rescale, bool):
        raise ValueError(f"rescale must be true or false, not {rescale!r}")
    return [*block, Rescale()] if rescale else block


def classifier(
    features: Sequence[Module],
    shape: Shape,
    widths: Sequence[int],
    dense: type[Linear] = Linear,
    activation: Callable[[], list[Module]] = lambda: [ReLU()],
) -> list[Module]:
    """`features`, then Flatten and dense layers of `widths`, with activations between them."""
    inputs = math.prod(Sequential(*features).output_shape(shape))
    head: list[Module] = []
    for before, after in itertools.pairwise([inputs, *widths]):
        head += [*(activation() if head else []), dense(before, after)]
    return [*features, Flatten(), *head]

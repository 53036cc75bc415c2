"""The networks of the tensor-neuron paper, as lists of layers, and its two residual blocks.

Each network takes a sample's shape and the number of classes; its keywords are its options.
"""

from collections.abc import Sequence

from nplayers.autograd.backend import Shape
from nplayers.layers import (
    BatchNorm,
    Conv2d,
    Flatten,
    MaxPool2d,
    Module,
    PReLU,
    ReLU,
    Residual,
    Sequential,
    TensorConv2d,
    ToNeurons,
)
from nplayers.layers.arguments import count
from nplayers.runtime.primitive import as_number, as_shape

from .conformal import classifier


def triple_skip_block(modes: Sequence[int], channels: int = 1) -> Residual:
    """The paper's Block #1: a skip over three 3×3 tensor convolutions, T B P T B P T B.

    B is BatchNorm and P is PReLU. Each T contracts and produces `modes`, a neuron's last axes.
    """
    return Residual(*_chain([_same(modes, channels) for _ in range(3)]))


def quadruple_skip_block(modes: Sequence[int], channels: int = 1) -> Residual:
    """The paper's Block #2: as `triple_skip_block`, over four tensor convolutions."""
    return Residual(*_chain([_same(modes, channels) for _ in range(4)]))


def tcnn(
    shape: Shape,
    classes: int,
    *,
    neuron: Sequence[int] = (6, 6, 6, 6),
    block_length: int = 3,
    stages: int = 3,
) -> list[Module]:
    """`stages` times a block that halves the image and a residual one, then a layer to scalars.

    Every layer has one channel, and contracts the last half of the `neuron`'s axes.
    """
    neuron = as_shape(neuron, "neuron")
    modes = neuron[len(neuron) // 2 :]
    layers: list[Module] = [ToNeurons()]
    for stage in range(count(stages, "stages")):
        contract, produce = (modes, modes) if stage else ((shape[0], 1), neuron)
        rest = [_same(modes) for _ in range(count(block_length, "block_length") - 1)]
        layers += _chain([TensorConv2d(1, 1, 3, contract, produce, stride=2), *rest])
        layers.append(Residual(*_chain([_same(modes) for _ in range(block_length)])))
    return [*layers, *_to_scalars(layers, shape, classes), PReLU(), Flatten()]


def tcnn_mnist(shape: Shape, classes: int, *, width: float = 1) -> list[Module]:
    """Four tensor convolutions with 2×2×2×2 neurons, no residuals; `width` scales the channels."""
    first, second, third = _scaled((4, 8, 6), width)
    neuron, modes = (2, 2, 2, 2), (2, 2)
    convolutions = [
        TensorConv2d(1, first, 5, (shape[0], 1), neuron, stride=2, padding=2),
        TensorConv2d(first, second, 3, modes, modes, stride=2, padding=1),
        TensorConv2d(second, third, 3, modes, modes, stride=2),
    ]
    layers = [ToNeurons(), *_chain(convolutions), PReLU()]
    return [*layers, *_to_scalars(layers, shape, classes), Flatten()]


def cnn_mnist(shape: Shape, classes: int, *, width: float = 1) -> list[Module]:
    """Two convolutions and two dense layers.

    `width` scales the hidden units, and its square root the channels, which cost far more time.
    """
    (hidden,), (first, second) = _scaled([48], width), _scaled((10, 20), width**0.5)
    features = [
        *(Conv2d(shape[0], first, 5, bias=False), BatchNorm(first), ReLU(), MaxPool2d(2)),
        *(Conv2d(first, second, 5, bias=False), BatchNorm(second), ReLU(), MaxPool2d(2)),
    ]
    return classifier(features, shape, [hidden, classes])


def _same(modes: Sequence[int], channels: int = 1) -> TensorConv2d:
    return TensorConv2d(channels, channels, 3, modes, modes, padding=1)


def _chain(convolutions: Sequence[TensorConv2d]) -> list[Module]:
    """Each convolution with its BatchNorm, and a PReLU between each two."""
    layers: list[Module] = []
    for convolution in convolutions:
        layers += [convolution, BatchNorm(convolution.out_channels), PReLU()]
    return layers[:-1]


def _to_scalars(layers: Sequence[Module], shape: Shape, classes: int) -> list[Module]:
    """One window over all that `layers` leave, contracted to one number for each class."""
    channels, height, width, *neuron = Sequential(*layers).output_shape(shape)
    return [TensorConv2d(channels, classes, (height, width), neuron, ()), BatchNorm(classes)]


def _scaled(sizes: Sequence[int], width: float) -> list[int]:
    if as_number(width, "width") <= 0:
        raise ValueError(f"width must be positive, not {width}")
    return [max(1, round(size * width)) for size in sizes]

"""A small network of MobileNetV3's blocks (Howard et al., 2019), for images of about 32×32."""

from nplayers import functional as F
from nplayers.autograd import Tensor
from nplayers.autograd.backend import Shape
from nplayers.layers import (
    AdaptiveAvgPool2d,
    BatchNorm2d,
    Conv2d,
    Flatten,
    Hardswish,
    Identity,
    Linear,
    Module,
    ReLU,
    Sequential,
)


class SqueezeExcite(Module):
    """Each channel times a gate, which is computed from the means of all channels."""

    def __init__(self, channels: int, hidden: int) -> None:
        self.channels, self.hidden = channels, hidden
        self.fc1, self.fc2 = Conv2d(channels, hidden, 1), Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdims=True)
        return x * F.hardsigmoid(self.fc2(F.relu(self.fc1(means))))


class InvertedResidual(Module):
    """Widen, filter each channel alone, perhaps gate, and narrow; plus x where the shapes allow."""

    def __init__(
        self, in_channels: int, hidden: int, out_channels: int, stride: int = 1, gate: bool = False
    ) -> None:
        self.in_channels, self.hidden, self.out_channels = in_channels, hidden, out_channels
        self.stride, self.gate = stride, gate
        self.block = Sequential(
            *(*_convolution(in_channels, hidden, 1), ReLU()),
            *(*_convolution(hidden, hidden, 3, stride, groups=hidden), ReLU()),
            SqueezeExcite(hidden, hidden // 4) if gate else Identity(),
            *_convolution(hidden, out_channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        keeps_shape = self.stride == 1 and self.in_channels == self.out_channels
        return x + self.block(x) if keeps_shape else self.block(x)


def mobilenet_tiny(shape: Shape, classes: int) -> list[Module]:
    """Five inverted residual blocks, of which two halve the image, and a pooled head."""
    return [
        *(*_convolution(shape[0], 16, 3), ReLU()),
        InvertedResidual(16, 32, 32, stride=2),
        InvertedResidual(32, 96, 32),
        InvertedResidual(32, 96, 64, stride=2, gate=True),
        InvertedResidual(64, 192, 64, gate=True),
        InvertedResidual(64, 192, 64, gate=True),
        *(*_convolution(64, 192, 1), Hardswish()),
        *(AdaptiveAvgPool2d(1), Flatten(), Linear(192, classes)),
    ]


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[Module]:
    conv = Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [conv, BatchNorm2d(outputs)]

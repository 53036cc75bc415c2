"""MobileNetV3 (Howard et al., 2019): a network for 32×32 images, and Small, with timm's keys."""

from collections.abc import Sequence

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

from .pretrained import Backbone

# The paper's table 2, a stage to a line, after its first block. Each block has its kernel, its
# hidden and output channels, its gate's channels (0 for none), and whether it uses hardswish.
_STAGES = (
    (2, ((3, 72, 24, 0, False), (3, 88, 24, 0, False))),
    (2, ((5, 96, 40, 24, True), (5, 240, 40, 64, True), (5, 240, 40, 64, True))),
    (1, ((5, 120, 48, 32, True), (5, 144, 48, 40, True))),
    (2, ((5, 288, 96, 72, True), (5, 576, 96, 144, True), (5, 576, 96, 144, True))),
)
_STEM, _LAST, _FEATURES = 16, 576, 1024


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


class ChannelGate(Module):
    """Squeeze-and-excitation: each channel times a gate, computed from all channels' means."""

    def __init__(self, channels: int, hidden: int) -> None:
        self.channels, self.hidden = channels, hidden
        self.conv_reduce = Conv2d(channels, hidden, 1)
        self.conv_expand = Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdims=True)
        return x * F.hardsigmoid(self.conv_expand(F.relu(self.conv_reduce(means))))


class SeparableBlock(Module):
    """The first block, which halves the image and does not widen it."""

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self.conv_dw = Conv2d(channels, channels, 3, 2, 1, groups=channels, bias=False)
        self.bn1 = BatchNorm2d(channels)
        self.se = ChannelGate(channels, channels // 2)
        self.conv_pw = Conv2d(channels, channels, 1, bias=False)
        self.bn2 = BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv_pw(self.se(F.relu(self.bn1(self.conv_dw(x))))))


class MobileBlock(Module):
    """Widen, filter each channel alone, perhaps gate, and narrow; plus x where the shapes allow."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: int,
        hidden: int,
        out_channels: int,
        gate: int,
        hardswish: bool,
        stride: int = 1,
    ) -> None:
        self.in_channels, self.hidden, self.out_channels = in_channels, hidden, out_channels
        self.kernel_size, self.stride = kernel_size, stride
        self.gate, self.hardswish = gate, hardswish
        self.conv_pw = Conv2d(in_channels, hidden, 1, bias=False)
        self.bn1 = BatchNorm2d(hidden)
        self.conv_dw = Conv2d(
            hidden, hidden, kernel_size, stride, kernel_size // 2, groups=hidden, bias=False
        )
        self.bn2 = BatchNorm2d(hidden)
        self.se = ChannelGate(hidden, gate) if gate else Identity()
        self.conv_pwl = Conv2d(hidden, out_channels, 1, bias=False)
        self.bn3 = BatchNorm2d(out_channels)
        self.act = Hardswish() if hardswish else ReLU()

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv_pw(x)))
        y = self.se(self.act(self.bn2(self.conv_dw(y))))
        y = self.bn3(self.conv_pwl(y))
        return x + y if self.stride == 1 and self.in_channels == self.out_channels else y


class PointwiseBlock(Module):
    """A 1×1 convolution, with BatchNorm and hardswish."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.conv = Conv2d(in_channels, out_channels, 1, bias=False)
        self.bn1 = BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(self.bn1(self.conv(x)))


class MobileNetV3(Backbone):
    """The small MobileNetV3. `normalize=(mean, std)` changes none of its keys."""

    head_name = "classifier"

    def __init__(
        self,
        in_channels: int = 3,
        num_classes: int = 1000,
        normalize: Sequence[Sequence[float]] | None = None,
    ) -> None:
        self.in_channels, self.num_classes = in_channels, num_classes
        self.normalizing(normalize)
        self.conv_stem = Conv2d(in_channels, _STEM, 3, 2, 1, bias=False)
        self.bn1 = BatchNorm2d(_STEM)
        stages, channels = [Sequential(SeparableBlock(_STEM))], _STEM
        for stride, rows in _STAGES:
            blocks: list[Module] = []
            for row in rows:
                blocks.append(MobileBlock(channels, *row, stride=1 if blocks else stride))
                channels = row[2]
            stages.append(Sequential(*blocks))
        self.blocks = Sequential(*stages, Sequential(PointwiseBlock(channels, _LAST)))
        self.conv_head = Conv2d(_LAST, _FEATURES, 1)
        self.classifier = Linear(_FEATURES, num_classes)

    def features(self, x: Tensor) -> Tensor:
        x = self.blocks(F.hardswish(self.bn1(self.conv_stem(self.prepare(x)))))
        return F.hardswish(self.conv_head(x.mean((2, 3), keepdims=True))).flatten(1)


def mobilenet_v3_small(shape: Shape, classes: int) -> list[Module]:
    """A `MobileNetV3`."""
    return [MobileNetV3(shape[0], classes)]

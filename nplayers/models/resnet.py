"""Residual networks (He et al., 2016), with the attribute names that torchvision and timm use."""

from collections.abc import Sequence

from nplayers import functional as F
from nplayers.autograd import Tensor
from nplayers.autograd.backend import Shape
from nplayers.layers import (
    AdaptiveAvgPool2d,
    BatchNorm2d,
    Conv2d,
    Flatten,
    Identity,
    Linear,
    MaxPool2d,
    Module,
    ReLU,
    Sequential,
)

from .pretrained import Backbone


class BasicBlock(Module):
    """Two 3×3 convolutions beside a shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        self.in_channels, self.out_channels, self.stride = in_channels, out_channels, stride
        self.conv1 = Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = BatchNorm2d(out_channels)
        self.conv2 = Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = BatchNorm2d(out_channels)
        self.downsample = _shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(Module):
    """A 3×3 convolution on a quarter of the channels, between two 1×1, beside a shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        self.in_channels, self.out_channels, self.stride = in_channels, out_channels, stride
        narrow = out_channels // 4
        self.conv1 = Conv2d(in_channels, narrow, 1, bias=False)
        self.bn1 = BatchNorm2d(narrow)
        self.conv2 = Conv2d(narrow, narrow, 3, stride, 1, bias=False)
        self.bn2 = BatchNorm2d(narrow)
        self.conv3 = Conv2d(narrow, out_channels, 1, bias=False)
        self.bn3 = BatchNorm2d(out_channels)
        self.downsample = _shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


# For each depth: the block, the first stage's channels, and the blocks in each stage.
_LAYOUTS: dict[int, tuple[type[BasicBlock | Bottleneck], int, Shape]] = {
    18: (BasicBlock, 64, (2, 2, 2, 2)),
    50: (Bottleneck, 256, (3, 4, 6, 3)),
}


class ResNet(Backbone):
    """ImageNet's ResNet of `depth` 18 or 50. `normalize=(mean, std)` changes none of its keys."""

    head_name = "fc"

    def __init__(
        self,
        depth: int,
        in_channels: int = 3,
        num_classes: int = 1000,
        normalize: Sequence[Sequence[float]] | None = None,
    ) -> None:
        if depth not in _LAYOUTS:
            raise ValueError(f"a ResNet's depth is one of {list(_LAYOUTS)}, not {depth}")
        self.depth, self.in_channels, self.num_classes = depth, in_channels, num_classes
        self.normalizing(normalize)
        block, width, lengths = _LAYOUTS[depth]
        self.conv1 = Conv2d(in_channels, 64, 7, 2, 3, bias=False)
        self.bn1 = BatchNorm2d(64)
        self.maxpool = MaxPool2d(3, 2, 1)
        self.layer1 = _stage(block, 64, width, 1, lengths[0])
        self.layer2 = _stage(block, width, 2 * width, 2, lengths[1])
        self.layer3 = _stage(block, 2 * width, 4 * width, 2, lengths[2])
        self.layer4 = _stage(block, 4 * width, 8 * width, 2, lengths[3])
        self.fc = Linear(8 * width, num_classes)

    def features(self, x: Tensor) -> Tensor:
        x = self.maxpool(F.relu(self.bn1(self.conv1(self.prepare(x)))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return x.mean((2, 3))


def imagenet_resnet(depth: int, shape: Shape, classes: int) -> list[Module]:
    """A `ResNet`."""
    return [ResNet(depth, shape[0], classes)]


def cifar_resnet(length: int, shape: Shape, classes: int) -> list[Module]:
    """Three stages of `length` blocks, with 16, 32 and 64 channels: 6·length + 2 layers deep."""
    return [
        *(Conv2d(shape[0], 16, 3, 1, 1, bias=False), BatchNorm2d(16), ReLU()),
        _stage(BasicBlock, 16, 16, 1, length),
        _stage(BasicBlock, 16, 32, 2, length),
        _stage(BasicBlock, 32, 64, 2, length),
        *(AdaptiveAvgPool2d(1), Flatten(), Linear(64, classes)),
    ]


def _stage(
    block: type[BasicBlock | Bottleneck], inputs: int, outputs: int, stride: int, length: int
) -> Sequential:
    rest = (block(outputs, outputs) for _ in range(length - 1))
    return Sequential(block(inputs, outputs, stride), *rest)


def _shortcut(inputs: int, outputs: int, stride: int) -> Module:
    if stride == 1 and inputs == outputs:
        return Identity()
    return Sequential(Conv2d(inputs, outputs, 1, stride, bias=False), BatchNorm2d(outputs))

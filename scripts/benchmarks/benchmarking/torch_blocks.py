"""The blocks of the ResNet and MobileNet presets in eager PyTorch, with the same state keys."""

from torch import Tensor, nn
from torch.nn import functional


class BasicBlock(nn.Module):
    """Two 3×3 convolutions beside a shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalized(in_channels, out_channels, 3, stride)
        self.conv2, self.bn2 = _normalized(out_channels, out_channels, 3)
        projects = stride != 1 or in_channels != out_channels
        projection = _normalized(in_channels, out_channels, 1, stride) if projects else ()
        self.downsample = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class SqueezeExcite(nn.Module):
    """Each channel times a gate, which is computed from the means of all channels."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(channels, hidden, 1), nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = functional.adaptive_avg_pool2d(x, 1)
        return x * functional.hardsigmoid(self.fc2(self.fc1(means).relu_()))


class InvertedResidual(nn.Module):
    """Widen, filter each channel alone, perhaps gate, and narrow; plus x where the shapes allow."""

    def __init__(
        self, in_channels: int, hidden: int, out_channels: int, stride: int, gate: bool
    ) -> None:
        super().__init__()
        self.adds_input = stride == 1 and in_channels == out_channels
        self.block = nn.Sequential(
            *(*_normalized(in_channels, hidden, 1), nn.ReLU(inplace=True)),
            *(*_normalized(hidden, hidden, 3, stride, groups=hidden), nn.ReLU(inplace=True)),
            SqueezeExcite(hidden, hidden // 4) if gate else nn.Identity(),
            *_normalized(hidden, out_channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.block(x)
        return y.add_(x) if self.adds_input else y


def _normalized(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> tuple[nn.Module, nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return convolution, nn.BatchNorm2d(outputs)

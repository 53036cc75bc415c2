"""Networks that learn in few epochs, after Keller Jordan's (arXiv 2404.00498), and their recipe."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nplayers.autograd.backend import Shape
from nplayers.layers import (
    AdaptiveMaxPool2d,
    BatchNorm,
    Conv2d,
    Flatten,
    Linear,
    MaxPool2d,
    Module,
    ReLU,
    Residual,
    Sequential,
    TensorConv2d,
    TensorMaxPool2d,
    ToNeurons,
    Whitening2d,
    init_identity,
)
from nplayers.layers.arguments import count
from nplayers.layers.linear import Weighted
from nplayers.runtime.primitive import as_number, as_shape

from .recipe import Recipe

# The recipe and the default options were chosen on a validation split of CIFAR-10.
RECIPE = Recipe(
    epochs=10,
    min_steps=300,
    batch_size=250,
    # A short last batch would get a whole step of Muon, and skew BatchNorm's running statistics.
    full_batches=True,
    optimizer="muon",
    lr=0.1,
    weight_decay=0.03,
    optimizer_options={"head_rate": 13.0, "bias_rate": 30.0},
    schedule="linear",
    label_smoothing=0.2,
    crop=2,
    reflect=True,
    flip=True,
    alternate=True,
    scales=[0.75, 1.0],
)

# Whitening brings larger images down to about this side, for which the stages are made.
_SIDE = 32
# Components past these hold little but noise, and each costs two input channels of a large layer.
_MOST_COMPONENTS = 16
# The C kernels work on this many channels at a time, so fewer would save no time.
_VECTOR = 16

PerStage = int | Sequence[int]


def cnn_fast(
    shape: Shape,
    classes: int,
    *,
    width: float = 1,
    widths: Sequence[int] = (32, 64, 128),
    depth: PerStage = 3,
    pools: PerStage = 2,
    strides: PerStage = 1,
    patch: int | None = None,
    patch_stride: int | None = None,
    components: int | None = None,
) -> list[Module]:
    """Whitening, stages of 3×3 convolutions, a global maximum and a linear head.

    Stage i has about `width`·`widths[i]` channels and `depth[i]` convolutions, of which the first
    has the stride `strides[i]` and a pool of `pools[i]`; one number serves all stages. The last
    three options are the whitening's. There are no RepVGG branches, since they gain no accuracy.
    """
    layers = _whitening(shape, patch, patch_stride, components)
    channels, *sides = Sequential(*layers).output_shape(shape)

    def convolution(inputs: int, outputs: int, stride: int) -> Conv2d:
        return Conv2d(inputs, outputs, 3, stride, 1, bias=False)

    for stage in _stages(min(sides), width, widths, depth, pools, strides):
        entry = convolution(channels, stage.channels, stage.stride)
        layers += stage.layers(entry, convolution, MaxPool2d)
        channels = stage.channels
    return [*layers, AdaptiveMaxPool2d(1), Flatten(), _quiet(Linear(channels, classes, False))]


def tcnn_fast(
    shape: Shape,
    classes: int,
    *,
    width: float = 1,
    widths: Sequence[int] = (32, 64, 128),
    depth: PerStage = 3,
    pools: PerStage = 2,
    strides: PerStage = 1,
    patch: int | None = None,
    patch_stride: int | None = None,
    components: int | None = None,
    neuron: Sequence[int] = (2, 2),
) -> list[Module]:
    """`cnn_fast` with tensor neurons, whose layers contract the last half of the `neuron`'s axes.

    The widths count channels times contracted entries, so the hidden layers have as many weights as
    `cnn_fast`'s, and take the size of the other half times its arithmetic.
    """
    if not (neuron := as_shape(neuron, "neuron")):
        raise ValueError("neuron needs at least one axis")
    modes = neuron[len(neuron) // 2 :]
    layers = _whitening(shape, patch, patch_stride, components)
    whitened, *sides = Sequential(*layers).output_shape(shape)
    layers.append(ToNeurons())

    def convolution(inputs: int, outputs: int, stride: int) -> TensorConv2d:
        return TensorConv2d(inputs, outputs, 3, modes, modes, stride, 1)

    channels = 0
    for stage in _stages(min(sides), width, widths, depth, pools, strides, math.prod(modes)):
        if channels:
            entry = convolution(channels, stage.channels, stage.stride)
        else:
            entry = TensorConv2d(1, stage.channels, 3, (whitened, 1), neuron, stage.stride, 1)
        layers += stage.layers(entry, convolution, TensorMaxPool2d)
        channels = stage.channels
    head = TensorConv2d(channels, classes, 1, neuron, ())
    return [*layers, TensorMaxPool2d(), _quiet(head), Flatten()]


@dataclass(frozen=True)
class _Stage:
    channels: int
    depth: int
    pool: int
    stride: int

    def layers(
        self,
        entry: Conv2d | TensorConv2d,
        convolution: Callable[[int, int, int], Conv2d | TensorConv2d],
        pool: Callable[[int], Module],
    ) -> list[Module]:
        """`entry` and the pool, then the other convolutions: with a skip over them, if several."""
        first = [init_identity(entry), *([pool(self.pool)] if self.pool > 1 else [])]
        rest: list[Module] = []
        for _ in range(self.depth - 1):
            rest += [init_identity(convolution(self.channels, self.channels, 1)), *self._finish()]
        return [*first, *self._finish(), *([Residual(*rest)] if self.depth > 2 else rest)]

    def _finish(self) -> list[Module]:
        norm = BatchNorm(self.channels, momentum=0.4)
        assert norm.weight is not None
        norm.weight.requires_grad = False  # The next layer can scale a channel as well.
        return [norm, ReLU()]


def _stages(
    side: int,
    width: float,
    widths: Sequence[int],
    depth: PerStage,
    pools: PerStage,
    strides: PerStage,
    entries: int = 1,
) -> list[_Stage]:
    """The stages for an image of `side`. A pool that would leave under two pixels is left out."""
    if as_number(width, "width") <= 0:
        raise ValueError(f"width must be positive, not {width}")
    if not (widths := as_shape(widths, "widths")):
        raise ValueError("widths needs at least one stage")

    def each(value: PerStage, name: str) -> list[int]:
        values = value if isinstance(value, list | tuple) else [value] * len(widths)
        if len(values) != len(widths):
            raise ValueError(f"{name} needs one number, or {len(widths)} like widths, not {value}")
        return [count(number, name) for number in values]

    stages = []
    columns = each(depth, "depth"), each(pools, "pools"), each(strides, "strides")
    for size, length, pool, stride in zip(widths, *columns, strict=True):
        unit = _VECTOR if size * width >= _VECTOR else 1
        channels = math.ceil(unit * max(1, round(size * width / unit)) / entries)
        side = math.ceil(side / stride)
        stages.append(_Stage(channels, length, pool if side >= 2 * pool else 1, stride))
        side //= stages[-1].pool
    return stages


def _whitening(
    shape: Shape, patch: int | None, stride: int | None, components: int | None
) -> list[Module]:
    """The frozen front, padded to keep the sides even, as Winograd's tiles and the pools like."""
    stride = max(1, min(shape[1:]) // _SIDE) if stride is None else count(stride, "patch_stride")
    patch = min(max(2, stride), *shape[1:]) if patch is None else count(patch, "patch")
    padding = "same" if stride == 1 else max(0, patch - stride + 1) // 2
    if components is None:
        components = min(shape[0] * patch**2, _MOST_COMPONENTS)
    return [Whitening2d(shape[0], patch, stride, padding, components), ReLU()]


def _quiet(head: Weighted) -> Weighted:
    """A head with small weights: its inputs are maxima, and would give large first logits."""
    weight = head.weight.data
    head.weight.data = weight * float(len(weight) / weight.size / abs(weight).mean())
    return head

"""The papers' networks by name."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nplayers.autograd.backend import Shape
from nplayers.layers import Module, Normalize, Sequential
from nplayers.layers.arguments import count
from nplayers.runtime.checks import as_shape

from . import conformal, tensor
from .recipe import Recipe


@dataclass(frozen=True)
class Preset:
    """A network's `layers(shape, classes, **options)`, its paper's data, and how to train it."""

    layers: Callable[..., list[Module]]
    recipe: Recipe = field(default_factory=Recipe)
    dataset: str = "cifar10"
    input_shape: Shape = (3, 32, 32)
    num_classes: int = 10

    @property
    def options(self) -> dict[str, Any]:
        """The options that `build` takes for it, with their defaults."""
        parameters = list(inspect.signature(self.layers).parameters.values())[2:]
        return {parameter.name: parameter.default for parameter in parameters}


_LENET = Recipe(optimizer="adamw", weight_decay=0.15, lr=0.004, schedule="one-cycle")
_WIDE_HEAD = Recipe(lr=0.0001)
_PAPER = Recipe(epochs=13, lr=0.001, schedule="constant", normalize=False)
_MINI = Recipe(epochs=8, optimizer="adamw", weight_decay=0.1, lr=0.01, schedule="one-cycle")
_MNIST = Recipe(
    epochs=20,
    optimizer="adamw",
    weight_decay=0.05,
    lr=0.01,
    schedule="one-cycle",
    normalize=False,
    crop=2,
)
_tcnn2 = functools.partial(tensor.tcnn, neuron=(3,) * 6, stages=4)
_mini = functools.partial(tensor.tcnn, neuron=(2, 6, 6))

PRESETS: dict[str, Preset] = {
    "lenet": Preset(conformal.lenet, _LENET),
    "lenet-cl": Preset(conformal.lenet_cl),
    "lenet-binary": Preset(conformal.lenet_binary, Recipe(lr=0.003)),
    "lenet-masked": Preset(conformal.lenet_masked, Recipe(lr=0.002, keep=0.2)),
    "base-relu": Preset(conformal.base_relu),
    "base-respro": Preset(conformal.base_respro, _WIDE_HEAD),
    "dk": Preset(conformal.dk),
    "dk-cl": Preset(conformal.dk_cl, _WIDE_HEAD),
    "tcnn0": Preset(tensor.tcnn, _PAPER),
    "tcnn1": Preset(tensor.tcnn, _PAPER, "cifar100", num_classes=100),
    "tcnn2": Preset(_tcnn2, _PAPER, "tiny-imagenet", (3, 64, 64), 200),
    "tcnn-mini": Preset(_mini, _MINI),
    "tcnn-mnist": Preset(tensor.tcnn_mnist, _MNIST, "mnist", (1, 28, 28)),
    "cnn-mnist": Preset(tensor.cnn_mnist, _MNIST, "mnist", (1, 28, 28)),
}


def build(
    name: str,
    num_classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    normalize: tuple[Any, Any] | None = None,
    **options: Any,
) -> Sequential:
    """The preset `name` with fresh weights, sized for samples of `input_shape`, (C, H, W).

    Classes and shape default to its paper's. `normalize=(mean, std)` puts a `Normalize` first.
    `PRESETS[name].options` lists the other options.
    """
    if name not in PRESETS:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(PRESETS)}")
    preset = PRESETS[name]
    for option in options:
        if option not in preset.options:
            known = ", ".join(preset.options) or "none"
            raise ValueError(f"{name} has no option {option!r}; its options: {known}")
    shape = as_shape(preset.input_shape if input_shape is None else input_shape, "input_shape")
    takes_images = len(preset.input_shape) == 3
    if takes_images and len(shape) != 3:
        raise ValueError(f"{name} takes images (C, H, W), not samples of shape {shape}")
    classes = count(preset.num_classes if num_classes is None else num_classes, "num_classes")

    def layers(size: Shape) -> list[Module]:
        return preset.layers((shape[0], *size), classes, **options)

    try:
        body = layers(shape[1:])
    except (ValueError, TypeError) as error:
        side = _least_side(layers, min(shape[1:])) if takes_images else None
        if side is None:
            raise ValueError(f"cannot build {name} with options {options}: {error}") from error
        raise ValueError(
            f"{name} needs images of at least {side}×{side}, not {shape[1]}×{shape[2]}: "
            f"--image-size {max(side, preset.input_shape[1])} would do"
        ) from error
    return Sequential(*([] if normalize is None else [Normalize(*normalize)]), *body)


def _least_side(layers: Callable[[Shape], list[Module]], failed: int) -> int | None:
    """The smallest larger square for which a network can be built, if size was the trouble."""
    for side in range(failed + 1, 129):
        try:
            layers((side, side))
        except (ValueError, TypeError):
            continue
        return side
    return None

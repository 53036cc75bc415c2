"""The networks by name, also with pretrained weights and a new head."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.layers import Module, Normalize, Sequential, TableEncoder
from nplayers.layers.arguments import count
from nplayers.runtime.primitive import as_shape

from . import conformal, fast, mobilenet, resnet, signals, sound, tensor
from .pretrained import (
    Backbone,
    Pretrained,
    Weights,
    load_weights,
    misfits,
    read_weights,
    with_own_parts,
)
from .recipe import Recipe


@dataclass(frozen=True)
class Preset:
    """A network's `layers(shape, classes, **options)`, its paper's data, and how to train it."""

    layers: Callable[..., list[Module]]
    recipe: Recipe = field(default_factory=Recipe)
    dataset: str = "cifar10"
    input_shape: Shape = (3, 32, 32)
    num_classes: int = 10
    weights: Weights | None = None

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
_RESNET = Recipe(
    epochs=30,
    batch_size=128,
    optimizer="sgd",
    lr=0.2,
    schedule="one-cycle",
    weight_decay=0.0005,
    crop=4,
    flip=True,
)
# Muon reaches in a dozen epochs most of what the published recipes take hundreds for.
_SHORT = replace(
    fast.RECIPE,
    epochs=12,
    batch_size=125,
    lr=0.06,
    optimizer_options={},
    label_smoothing=0.1,
)
_RESNET8 = replace(_SHORT, epochs=24, optimizer_options={"bias_rate": 10.0})
_RESNET20 = replace(_RESNET8, epochs=14, lr=0.07)
_NEW_HEAD = Recipe(epochs=4, batch_size=8, lr=0.01, schedule="cosine", min_steps=100)
_UNFROZEN = replace(_NEW_HEAD, optimizer="adam-tune", batch_size=16, flip=True, min_steps=50)
_RESNET18 = Weights(
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    0.95,
    _NEW_HEAD,
    _UNFROZEN,
)
_RESNET50 = Weights(
    "timm/resnet50.a1_in1k",
    "767268603ca0cb0bfe326fa87277f19c419566ef",
    "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    0.95,
    _NEW_HEAD,
    _UNFROZEN,
)
# The default. Over five folds and four seeds of the ants and bees, with learning rates chosen on
# those folds, it averages 95.2% and resnet18 94.5%. resnet50 has 97.6% on uncropped images.
_MOBILENET = Weights(
    "timm/mobilenetv3_small_100.lamb_in1k",
    "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697",
    0.875,
    # Its features are three times as large as the ResNets'. The body's learning rate is theirs.
    replace(_NEW_HEAD, lr=0.002),
    replace(_UNFROZEN, lr=0.002, optimizer_options={"body_fraction": 0.05}),
)
_HEADS = ("fc.weight", "classifier.weight")
_tcnn2 = functools.partial(tensor.tcnn, neuron=(3,) * 6, stages=4)
_mini = functools.partial(tensor.tcnn, neuron=(2, 6, 6))


def _imagenet(layers: Callable[..., list[Module]], weights: Weights) -> Preset:
    return Preset(layers, replace(_RESNET, lr=0.1), "folder", (3, 224, 224), 1000, weights)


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
    "cnn-fast": Preset(fast.cnn_fast, fast.RECIPE),
    "tcnn-fast": Preset(fast.tcnn_fast, fast.RECIPE),
    "resnet8": Preset(functools.partial(resnet.cifar_resnet, 1), _RESNET8),
    "resnet20": Preset(functools.partial(resnet.cifar_resnet, 3), _RESNET20),
    "mobilenet-tiny": Preset(mobilenet.mobilenet_tiny, replace(_SHORT, epochs=6)),
    "resnet18": _imagenet(functools.partial(resnet.imagenet_resnet, 18), _RESNET18),
    "resnet50": _imagenet(functools.partial(resnet.imagenet_resnet, 50), _RESNET50),
    "mobilenetv3-small": _imagenet(mobilenet.mobilenet_v3_small, _MOBILENET),
    "cnn-1d": Preset(signals.cnn_1d, signals.CNN_1D, "table", (3, 128)),
    "cnn-audio": Preset(sound.cnn_audio, sound.RECIPE, "audio", (1, 16000)),
    "mlp": Preset(signals.mlp, signals.MLP, "table", (16,)),
}


def build(
    name: str,
    num_classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    normalize: tuple[Any, Any] | None = None,
    *,
    pretrained: Pretrained = False,
    **options: Any,
) -> Module:
    """The preset `name` with fresh weights, sized for samples of `input_shape`, (C, H, W).

    Classes and shape default to its paper's. `normalize=(mean, std)` puts a `Normalize` first,
    except in `mlp`, which scales its own inputs.
    `PRESETS[name].options` lists the other options. The result is a `Sequential`, or for
    mobilenetv3-small, resnet18 and resnet50 a `Backbone`.

    Those take `pretrained=True` for ImageNet's weights, or the path of a .safetensors file.
    The head is new if `num_classes` differs from the file's. See also `for_fine_tuning`.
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
    state = None if pretrained in (False, None) else pretrained_weights(name).read(pretrained)
    heads = [state[key] for key in _HEADS if key in state] if state else []
    stored = len(heads[0]) if heads else None
    num_classes = stored if num_classes is None else num_classes
    classes = count(preset.num_classes if num_classes is None else num_classes, "num_classes")
    if preset.weights is not None:
        model = cast(Backbone, preset.layers(shape, classes)[0]).normalizing(normalize)
        if state is not None:
            load_weights(model, name, state, head=classes == stored)
        return model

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
    if any(isinstance(layer, TableEncoder) for layer in body):
        normalize = None  # It scales the numbers itself, and needs the categories as they are.
    return Sequential(*([] if normalize is None else [Normalize(*normalize)]), *body)


def pretrained_weights(name: str) -> Weights:
    """The published weights of the preset `name`."""
    known = {key: preset.weights for key, preset in PRESETS.items() if preset.weights}
    if name not in known:
        raise ValueError(f"{name} has no pretrained weights: choose from {', '.join(known)}")
    return known[name]


def preset_of_file(file: str) -> str:
    """The pretrained preset whose keys and shapes a .safetensors file comes nearest to."""
    state = read_weights(file)

    def distance(name: str) -> int:
        model = cast(Backbone, build(name, 1))
        return len(misfits(model, with_own_parts(model, state, head=False)))

    return min((name for name, preset in PRESETS.items() if preset.weights), key=distance)


def _least_side(layers: Callable[[Shape], list[Module]], failed: int) -> int | None:
    """The smallest larger square for which a network can be built, if size was the trouble."""
    for side in range(failed + 1, 129):
        try:
            layers((side, side))
        except (ValueError, TypeError):
            continue
        return side
    return None


def for_fine_tuning(
    name: str,
    num_classes: int,
    input_shape: Sequence[int] = (3, 224, 224),
    weights: Pretrained = True,
    unfreeze: bool = False,
) -> Module:
    """The preset `name` with pretrained weights, their normalization, and a new head.

    It takes pixels from 0 to 1. All but the head is frozen, BatchNorm's statistics too, unless
    `unfreeze`. With `weights=False` nothing is read: the model is then for a checkpoint to fill.
    """
    published = pretrained_weights(name)
    model = build(name, num_classes, input_shape, published.normalize)
    assert isinstance(model, Backbone)
    if weights is not False:
        load_weights(model, name, published.read(weights), head=False)
    # A random head would have to be unlearnt, and would send noise into the layers before it.
    model.head.load_state_dict(
        {key: np.zeros_like(a) for key, a in model.head.state_dict().items()}
    )
    if not unfreeze:
        model.requires_grad_(False).freeze_statistics()
        model.head.requires_grad_(True)
    return model

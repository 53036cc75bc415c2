"""An nplayers preset rebuilt in PyTorch from its `config()` and `state_dict()`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nplayers.autograd.backend import Array

from .torch_blocks import BasicBlock, InvertedResidual
from .torch_layers import (
    BatchNorm,
    Rescale,
    ReSPro,
    TensorConv2d,
    ToNeurons,
    Whitening2d,
    run_block,
)

_LINEAR: dict[str, type[nn.Module]] = {
    "AdaptiveAvgPool2d": nn.AdaptiveAvgPool2d,
    "AvgPool2d": nn.AvgPool2d,
    "BatchNorm": BatchNorm,
    "BatchNorm2d": nn.BatchNorm2d,
    "Conv2d": nn.Conv2d,
    "Dropout": nn.Dropout,
    "Flatten": nn.Flatten,
    "Linear": nn.Linear,
    "TensorConv2d": TensorConv2d,
    "ToNeurons": ToNeurons,
    "Whitening2d": Whitening2d,
}
_LAYERS: dict[str, Callable[..., nn.Module]] = {
    **_LINEAR,
    "AdaptiveMaxPool2d": nn.AdaptiveMaxPool2d,
    "BasicBlock": BasicBlock,
    "Hardswish": nn.Hardswish,
    "InvertedResidual": InvertedResidual,
    "MaxPool2d": nn.MaxPool2d,
    "PReLU": nn.PReLU,
    # In the presets a ReLU follows a layer whose backward pass does not need its output.
    "ReLU": functools.partial(nn.ReLU, inplace=True),
    "Rescale": Rescale,
    "ReSPro": ReSPro,
}


def build(config: dict[str, Any], state: dict[str, Array]) -> nn.Module:
    """The same network with the same weights, channels-last, on the CPU and in training mode."""
    model = _layer(config)
    model.load_state_dict({key: torch.tensor(array) for key, array in state.items()}, assign=True)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return model


def _layer(config: dict[str, Any]) -> nn.Module:
    kind = config["type"]
    if kind in ("Sequential", "Residual"):
        return (_Residual if kind == "Residual" else _Sequential)(*map(_layer, config["layers"]))
    if kind not in _LAYERS:
        raise ValueError(f"the PyTorch peer has no {kind} layer")
    return _LAYERS[kind](**{k: v for k, v in config.items() if k not in ("type", "algorithm")})


class _Sequential(nn.Sequential):
    """Runs its layers in turn, and those of a ReSPro block together."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.steps = list(_steps(layers))

    def forward(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x


class _Residual(_Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _steps(layers: tuple[nn.Module, ...]) -> Iterator[Callable[[Tensor], Tensor]]:
    """In an unbroken run of associative layers, the block ends at the last ReSPro or Rescale."""
    associative = (*_LINEAR.values(), ReSPro, Rescale)
    for _, group in itertools.groupby(layers, lambda layer: isinstance(layer, associative)):
        run = list(group)
        ends = (i for i, layer in enumerate(run, 1) if isinstance(layer, ReSPro | Rescale))
        if end := max(ends, default=0):
            yield functools.partial(run_block, run[:end])
        yield from run[end:]

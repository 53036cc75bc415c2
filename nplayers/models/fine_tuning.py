"""A pretrained network, made ready to learn new classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.optim import Adam
from nplayers.layers import Module

from .presets import build, pretrained_weights
from .resnet import ResNet
from .weights import Pretrained, load_weights


def for_fine_tuning(
    name: str,
    num_classes: int,
    input_shape: Sequence[int] = (3, 224, 224),
    weights: Pretrained = True,
    unfreeze: bool = False,
) -> Module:
    """The preset `name` with pretrained weights, their normalisation, and a new head.

    It takes pixels from 0 to 1. All but the head is frozen, BatchNorm's statistics too, unless
    `unfreeze`. With `weights=False` nothing is read: the model is then for a checkpoint to fill.
    """
    published = pretrained_weights(name)
    model = build(name, num_classes, input_shape, published.normalize)
    assert isinstance(model, ResNet)
    if weights is not False:
        load_weights(model, published.read(weights), head=False)
    # A random head would have to be unlearnt, and would send noise into the layers before it.
    model.fc.load_state_dict({key: np.zeros_like(a) for key, a in model.fc.state_dict().items()})
    if not unfreeze:
        model.requires_grad_(False).freeze_statistics()
        model.fc.requires_grad_(True)
    return model


def fine_tuning_adam(
    model: Module, lr: float = 0.01, weight_decay: float = 0.0, body_share: float = 0.01
) -> Adam:
    """Adam at `lr` on the last layer with parameters, and at `body_share` of that on the rest.

    A rate at which a new head learns in a few dozen steps would undo what the body has learnt.
    """
    head = next(each for each in reversed(model.modules()) if each.parameters()).parameters()
    body = [each for each in model.parameters() if not any(each is own for own in head)]
    groups: list[dict[str, Any]] = [{"params": head}, {"params": body, "lr": lr * body_share}]
    return Adam([group for group in groups if group["params"]], lr=lr, weight_decay=weight_decay)

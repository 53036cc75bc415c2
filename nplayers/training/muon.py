"""What `optimizer="muon"` means for a whole model: which parameters get which rule and rate."""

import itertools
import math
from typing import Any

from nplayers.autograd.muon import Muon
from nplayers.layers import BatchNorm, Module, TensorConv2d
from nplayers.layers.weighted import Weighted

# Without a BatchNorm behind it a weight's scale matters, and the full rate would swamp it.
_UNNORMALISED_SHARE = 0.2
_SGD = {"orthogonalize": False, "momentum": 0.85}


def muon_for(
    model: Module,
    lr: float = 0.1,
    weight_decay: float = 0.0,
    momentum: float = 0.6,
    ns_steps: int = 3,
    head_rate: float = 32.0,
    bias_rate: float = 1.0,
) -> Muon:
    """Muon on the weights of the hidden layers, and SGD on the last layer's and on the rest.

    A weight that is followed by a BatchNorm is held at a fixed norm. Any other parameter shrinks by
    lr·weight_decay a step. The last layer's rate is lr·head_rate over its number of inputs, and
    that of biases, scales and all else is lr·bias_rate.
    """
    if not (head_rate > 0 and bias_rate > 0):
        raise ValueError(f"head_rate and bias_rate must be above 0; got {head_rate}, {bias_rate}")
    groups: list[dict[str, Any]] = []
    remaining = {id(each): each for each in model.parameters()}

    def add(parameters: list[Any], share: float, **options: Any) -> None:
        # A weight that two layers share goes with the first.
        if own := [remaining.pop(id(each)) for each in parameters if id(each) in remaining]:
            rates = {"lr": lr * share, "weight_decay": weight_decay / share}
            groups.append({"params": own, **rates, **options})

    layers = [each for each in model.modules() if isinstance(each, Weighted | BatchNorm)]
    head = next((each for each in reversed(layers) if isinstance(each, Weighted)), None)
    for layer, following in itertools.pairwise(layers):
        if isinstance(layer, Weighted) and layer is not head:
            held = isinstance(following, BatchNorm) and not following.statistics_frozen
            share = 1.0 if held else _UNNORMALISED_SHARE
            add([layer.weight], share, hold_norm=held, row_axes=_row_axes(layer))
    if head is not None:
        shape = head.weight.shape
        inputs = math.prod(shape) / math.prod(shape[axis] for axis in _row_axes(head))
        add([head.weight], min(1.0, head_rate / inputs), **_SGD)
    add(list(remaining.values()), bias_rate, **_SGD)
    return Muon(groups, lr, weight_decay, momentum, ns_steps=ns_steps)


def _row_axes(layer: Weighted) -> tuple[int, ...]:
    produced = len(layer.produce) if isinstance(layer, TensorConv2d) else 0
    return (0, *range(-produced, 0))

"""Starting weights other than a layer's own."""

from typing import TypeVar

import numpy as np

from nplayers.autograd.backend import Array, to_device
from nplayers.kernels.neurons import image_weight

from .convolution import Conv1d, Conv2d, Conv3d
from .neurons import TensorConv2d
from .state import snapshot

_Convolution = TypeVar("_Convolution", bound=Conv1d | Conv2d | Conv3d | TensorConv2d)


def init_identity(layer: _Convolution) -> _Convolution:
    """Make a convolution's first filters copy its input channels, and return it.

    Each of them gets a 1 at its centre, in each group. Any further filters and the bias stay as
    they are. A deep stack then starts out shallow, and learns sooner (Jordan, arXiv 2404.00498).
    """
    if not isinstance(layer, Conv1d | Conv2d | Conv3d | TensorConv2d):
        raise TypeError(f"init_identity takes a convolution, not a {type(layer).__name__}")
    weight = snapshot(layer.weight).reshape(-1)
    places: Array = np.arange(weight.size).reshape(layer.weight.shape)
    if isinstance(layer, TensorConv2d):
        places = image_weight(places, len(layer.contract))[None]
    else:
        places = places.reshape(layer.groups, -1, *places.shape[1:])
    shared = np.arange(min(places.shape[1:3]))
    weight[places[:, shared]] = 0
    weight[places[:, shared, shared, *(size // 2 for size in layer.kernel_size)]] = 1
    layer.weight.data = to_device(weight.reshape(layer.weight.shape), layer.weight.device)
    return layer

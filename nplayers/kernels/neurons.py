"""A tensor convolution as an ordinary one, over separate images for each kept index."""

import math
from typing import Any

from nplayers.autograd.backend import Array, Shape

from .layout import channels_first, channels_last, contiguous


def to_images(x: Array, modes: int) -> Array:
    """(N, C, H, W, *kept, *tail) as (N·Π kept, C·Π tail, H, W), where the tail has `modes` axes."""
    split = x.ndim - modes
    moved = contiguous(x.transpose(0, *range(4, split), 2, 3, 1, *range(split, x.ndim)))
    images, channels = len(x) * math.prod(x.shape[4:split]), math.prod(moved.shape[split - 1 :])
    return channels_first(moved.reshape(images, *x.shape[2:4], channels))


def from_images(y: Array, shape: Shape, modes: int) -> Array:
    """The inverse of `to_images` for a result of `shape`, and so also its transpose."""
    split = len(shape) - modes
    moved = channels_last(y).reshape(
        shape[0], *shape[4:split], *shape[2:4], shape[1], *shape[split:]
    )
    kept = range(1, split - 3)
    return moved.transpose(0, split - 1, split - 3, split - 2, *kept, *range(split, len(shape)))


def image_weight(weight: Any, modes: int) -> Any:
    """(O, C, kh, kw, *reversed(contract), *produce) as (O·Π produce, C·Π contract, kh, kw).

    `modes` is the length of `contract`. The weight may be an array or a Tensor.
    """
    split = 4 + modes
    # The one copy goes straight to the order in which a matrix product takes the weight.
    moved = weight.transpose(2, 3, 1, *reversed(range(4, split)), 0, *range(split, weight.ndim))
    outputs = weight.shape[0] * math.prod(weight.shape[split:])
    return moved.reshape(*weight.shape[2:4], -1, outputs).transpose(3, 2, 0, 1)

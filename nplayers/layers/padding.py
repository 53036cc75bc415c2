"""Borders around a sample."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.tensor import unshared
from nplayers.runtime import Pad, ShapeError, Take

from .arguments import apply_linear, floats
from .arguments_layers import Size, per_axis
from .module import Module

# PyTorch's name for each way to extend an axis, NumPy's, and how far past an axis it may reach.
_EXTENSIONS = {"reflect": ("reflect", -1), "replicate": ("edge", None), "circular": ("wrap", 0)}

_LEAST = -(2**31)


def pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """x with borders: `pad` has a width before and after the last axis, then the one before it.

    A negative width crops. `mode` is "constant", for `value` or 0, "reflect", "replicate" or
    "circular".
    """
    x, widths = floats(x, "pad"), per_axis(pad, len(pad), "pad", _LEAST)
    if mode != "constant" and (mode not in _EXTENSIONS or value):
        raise ValueError(f'mode must be "constant", or without a value one of {[*_EXTENSIONS]}')
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ValueError(f"pad needs two widths each for at most {x.ndim} axes, not {widths}")
    unpadded = (0,) * (x.ndim - len(widths) // 2)
    before, after = unpadded + widths[-2::-2], unpadded + widths[::-2]
    if min(n + b + a for n, b, a in zip(x.shape, before, after, strict=True)) < min(1, x.size):
        raise ShapeError("pad", x.shape[1:], f"a size larger than its padding {widths} removes")
    if any(before[:1] + after[:1]):  # Primitives leave the first axis alone.
        return unshared(_pad(x[None], (0, *before), (0, *after), mode, value or 0.0)[0])
    y = _pad(x, before, after, mode, value or 0.0)
    return y if min(widths, default=0) >= 0 and any(widths) else unshared(y)


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str, value: float) -> Tensor:
    front, back = (tuple(max(width, 0) for width in side[1:]) for side in (before, after))
    if mode == "circular":  # In PyTorch, only this mode repeats what is left after cropping.
        x = _crop(x, before, after)
    if mode != "constant":
        for axis, widths in enumerate(zip(front, back, strict=True)):
            x = _extend(x, axis, widths, mode) if any(widths) else x
    elif any(front + back):
        x = apply_linear(Pad(front, back, value), x)
    return x if mode == "circular" else _crop(x, before, after)


def _crop(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    if min(*before, *after, 0) == 0:
        return x
    return x[
        tuple(slice(max(-b, 0), min(a, 0) or None) for b, a in zip(before, after, strict=True))
    ]


def _extend(x: Tensor, axis: int, widths: tuple[int, int], mode: str) -> Tensor:
    (name, reach), size = _EXTENSIONS[mode], x.shape[axis + 1]
    if reach is not None and max(widths) > size + reach:
        raise ShapeError("pad", x.shape[1:], f"an axis long enough to {mode} by {max(widths)}")
    sources: Any = np.pad(np.arange(size), widths, name)  # type: ignore[call-overload]
    return apply_linear(Take(axis, tuple(sources.tolist())), x)


class _ZeroPad(Module):
    linear = True
    rank: ClassVar[int]

    def __init__(self, padding: Size) -> None:
        self.padding = per_axis(padding, 2 * self.rank, "padding", _LEAST)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim <= self.rank:
            raise ShapeError("ZeroPad", x.shape[1:], f"at least {self.rank} axes after the batch")
        return pad(x, self.padding)


class ZeroPad1d(_ZeroPad):
    """Zeros around (N, C, L): one width, or (left, right)."""

    rank = 1


class ZeroPad2d(_ZeroPad):
    """Zeros around (N, C, H, W): one width, or (left, right, top, bottom). A negative one crops."""

    rank = 2


class ZeroPad3d(_ZeroPad):
    """Zeros around (N, C, D, H, W): one width, or (left, right, top, bottom, front, back)."""

    rank = 3

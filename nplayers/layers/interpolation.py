"""Images at another size, from the nearest neighbors or from straight lines between them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array, device_cache
from nplayers.autograd.tensor import unshared
from nplayers.runtime import Take

from .arguments import Size, apply_linear, floats, module_for_constants, per_axis
from .module import Module

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}
_MODES = '"nearest", and "linear", "bilinear" and "trilinear" for 1, 2 and 3 axes'
# Up to this height plus width of its output, PyTorch's CPU takes another kernel for "nearest".
_SMALL_IMAGE = 128


def interpolate(
    x: Any,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """(N, C, ...) at another `size`, or larger by `scale_factor`.

    `mode` is "nearest", or for 1, 2 and 3 axes "linear", "bilinear" and "trilinear". With those,
    `align_corners` makes the first and last pixels' centers coincide, and not their outer edges.
    """
    y = floats(x, "interpolate")
    before = np.array(y.shape[2:])
    if (size is None) == (scale_factor is None) or y.ndim < 3:
        raise ValueError("interpolate takes (N, C, ...), and either size or scale_factor")
    if mode != "nearest" and _LINEAR_RANKS.get(mode) != len(before):
        raise ValueError(
            f"interpolate has no mode {mode!r} for {len(before)} spatial axes: it has {_MODES}"
        )
    if mode == "nearest" and align_corners is not None:
        raise ValueError('align_corners is for the linear modes, not for "nearest"')
    if scale_factor is None:
        after = per_axis(size, len(before), "size")
        steps = before / after
    else:
        steps = 1 / np.broadcast_to(scale_factor, before.shape)
        after = per_axis([math.floor(n) for n in before * scale_factor], len(before), "the size")
    is_small = len(after) == 2 and sum(after) <= _SMALL_IMAGE
    for axis, (old, new, step) in enumerate(zip(before, after, steps, strict=True), 2):
        if mode == "nearest" and is_small and new in (old, 2 * old):
            step = old / new  # That kernel then ignores the fraction that `scale_factor` has over.
        if new == old and (step == 1 or mode != "nearest"):
            continue
        if mode == "nearest":  # PyTorch finds the neighbors in float32.
            places = np.floor(np.arange(new, dtype=np.float32) * np.float32(step))
        elif align_corners:
            places = np.linspace(0, old - 1, new)
        else:
            places = (np.arange(new) + 0.5) * step - 0.5
        y = sample_at(y, places, axis)
    return unshared(y)


class Upsample(Module):
    """`interpolate` as a layer: (N, C, ...) at another `size`, or larger by `scale_factor`."""

    linear = True

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError("Upsample takes either size or scale_factor")
        if mode != "nearest" and mode not in _LINEAR_RANKS:
            raise ValueError(f"Upsample has no mode {mode!r}: it has {_MODES}")
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, x: Tensor) -> Tensor:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


def sample_at(x: Tensor, places: Array, axis: int) -> Tensor:
    """x at places along an axis, which may lie between its entries or beyond its ends."""
    clipped = tuple(places.clip(0, x.shape[axis] - 1).tolist())
    takes, weights = _neighbors(module_for_constants(x), x.dtype, axis, clipped)
    if len(takes) == 1:
        return apply_linear(x, takes[0])
    below, above = (
        apply_linear(x, take) * Tensor(weight.reshape(-1, *(1,) * (x.ndim - 1 - axis)))
        for take, weight in zip(takes, weights, strict=True)
    )
    return below + above


@device_cache(64)  # So that they go to a GPU once.
def _neighbors(
    xp: Any, dtype: Any, axis: int, places: tuple[float, ...]
) -> tuple[list[Take], list[Array]]:
    """The entries below the places and, if any place lies between two, above; and their weights."""
    fractions = np.mod(places, 1)
    ends = [np.floor(places), np.ceil(places)] if fractions.any() else [np.floor(places)]
    takes = [Take(axis - 1, tuple(each.astype(int).tolist())) for each in ends]
    return takes, [xp.asarray(each.astype(dtype)) for each in (1 - fractions, fractions)]

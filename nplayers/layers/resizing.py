"""Adaptive pooling, which brings images to a given size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array, Shape, array_module, device_cache
from nplayers.runtime import AveragePool, MaxPool, Take
from nplayers.runtime.checks import check_image

from .arguments import apply_linear, floats
from .arguments_layers import PerAxis, count
from .module import Module
from .pooling import max_pool

OutputSize: TypeAlias = int | Sequence[int | None]
"""One size for all spatial axes, or one for each. None keeps an axis as it is."""


def _adaptive_pool(rank: int, average: bool, x: Any, output_size: OutputSize) -> Tensor:
    """Output i of m covers the inputs from ⌊i·n/m⌋ to before ⌈(i + 1)·n/m⌉.

    Where those windows are uneven or overlap, they are first laid out side by side, at one length.
    """
    x, kernel = floats(x, "adaptive pooling"), []
    check_image("adaptive pooling", x.shape[1:], rank, None)
    for axis, wanted in enumerate(_output_size(output_size, rank), 1):
        size = x.shape[axis + 1]
        if size % (wanted or size) == 0:
            kernel.append(size // (wanted or size))
            continue
        windows, shares = _uneven_windows(axis, size, wanted)
        kernel.append(len(shares) // (wanted or size))
        x = apply_linear(windows, x)
        if average and (shares != 1).any():
            xp = np if x.symbolic else array_module(x.data)
            factors = _shares_on(xp, x.dtype, axis, size, wanted or size)
            x = x * Tensor(factors.reshape(-1, *(1,) * (rank - axis)))
    pool = _pool(average, tuple(kernel))
    return apply_linear(pool, x) if isinstance(pool, AveragePool) else max_pool(x, pool)


@device_cache(64)  # So that they go to a GPU once.
def _shares_on(xp: Any, dtype: Any, axis: int, size: int, outputs: int) -> Array:
    return xp.asarray(_uneven_windows(axis, size, outputs)[1].astype(dtype))


@functools.lru_cache(maxsize=64)
def _uneven_windows(axis: int, size: int, outputs: int) -> tuple[Take, Array]:
    """The windows, a short one with its last input twice, and each entry's weight in the mean."""
    places = np.arange(outputs)[:, None]
    start, stop = places * size // outputs, -(-(places + 1) * size // outputs)
    sources = start + np.arange((stop - start).max())
    shares = (sources < stop) * sources.shape[1] / (stop - start)
    return Take(axis, tuple(np.minimum(sources, stop - 1).ravel().tolist())), shares.ravel()


@functools.lru_cache(maxsize=64)
def _pool(average: bool, kernel: Shape) -> AveragePool | MaxPool:
    return AveragePool(kernel) if average else MaxPool(kernel)


def _output_size(value: Any, rank: int) -> tuple[int | None, ...]:
    sizes = list(value) if isinstance(value, Sequence) else [value] * rank
    if len(sizes) != rank:
        raise ValueError(f"output_size must be one number or {rank}, not {value}")
    return PerAxis(None if size is None else count(size, "output_size") for size in sizes)


def _function(rank: int, average: bool) -> Callable[[Any, OutputSize], Tensor]:
    def pool(x: Any, output_size: OutputSize) -> Tensor:
        """The mean or the maximum of each of the windows that cut an image to `output_size`."""
        return _adaptive_pool(rank, average, x, output_size)

    return pool


adaptive_avg_pool1d, adaptive_max_pool1d = _function(1, True), _function(1, False)
adaptive_avg_pool2d, adaptive_max_pool2d = _function(2, True), _function(2, False)
adaptive_avg_pool3d, adaptive_max_pool3d = _function(3, True), _function(3, False)


class _AdaptivePool(Module):
    rank: ClassVar[int]
    _average: ClassVar[bool] = False

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = _output_size(output_size, self.rank)

    def forward(self, x: Tensor) -> Tensor:
        return _adaptive_pool(self.rank, self._average, x, self.output_size)


class _AdaptiveAvgPool(_AdaptivePool):
    linear = _average = True


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """As `AdaptiveAvgPool2d`, over (N, C, L)."""

    rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """The means of the windows that cut (N, C, H, W) to `output_size`. None keeps an axis."""

    rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """As `AdaptiveAvgPool2d`, over (N, C, D, H, W)."""

    rank = 3


class AdaptiveMaxPool1d(_AdaptivePool):
    """As `AdaptiveMaxPool2d`, over (N, C, L)."""

    rank = 1


class AdaptiveMaxPool2d(_AdaptivePool):
    """The maxima of the windows that cut (N, C, H, W) to `output_size`. None keeps an axis."""

    rank = 2


class AdaptiveMaxPool3d(_AdaptivePool):
    """As `AdaptiveMaxPool2d`, over (N, C, D, H, W)."""

    rank = 3

"""Average and maximum pooling, also adaptive, in one, two and three dimensions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape, device_cache
from nplayers.kernels import pooling, toeplitz
from nplayers.runtime import AveragePool, MaxPool, Take
from nplayers.runtime.primitive import check_image
from nplayers.tracing import traced_as

from .arguments import (
    PerAxis,
    Size,
    algorithm_name,
    apply_linear,
    count,
    floats,
    module_for_constants,
    per_axis,
)
from .module import Module

OutputSize: TypeAlias = int | Sequence[int | None]
"""One size for all spatial axes, or one for each. None keeps an axis as it is."""

_average_pool = functools.lru_cache(maxsize=256)(AveragePool)
_maximum_pool = functools.lru_cache(maxsize=256)(MaxPool)


@traced_as(lambda x, pool: x.then(pool))
def _toeplitz_average(x: Tensor, pool: AveragePool) -> Tensor:
    window = pool.axes(x.shape[1:]), pool.count_include_pad
    y = toeplitz.average(x.data, *window)
    return record(y, [x], lambda g: [toeplitz.average_transpose(g, *window)])


@traced_as(lambda x, pool: x.then(pool))
def _maximum(x: Tensor, pool: MaxPool) -> Tensor:
    images, axes = x.data, pool.axes(x.shape[1:])
    y = pooling.maximum(images, axes)
    return record(y, [x], lambda g: [pooling.maximum_gradient(images, y, g, axes)])


class _Pool(Module):
    """A pooling has no weights, so its fields are those of a primitive."""

    rank: ClassVar[int]

    def _configure(
        self, kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool
    ) -> None:
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        self.stride = per_axis(kernel_size if stride is None else stride, self.rank, "stride")
        self.padding, self.ceil_mode = per_axis(padding, self.rank, "padding", 0), bool(ceil_mode)

    def _window(self) -> tuple[Shape, Shape, Shape, bool]:
        return self.kernel_size, self.stride, self.padding, self.ceil_mode


class _AvgPool(_Pool):
    linear = True

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        algorithm: str = "auto",
    ) -> None:
        self._configure(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.algorithm = bool(count_include_pad), algorithm_name(algorithm)
        self._primitive()  # It checks the fields against each other.

    def _primitive(self) -> AveragePool:
        return _average_pool(*self._window(), self.count_include_pad)

    def forward(self, x: Tensor) -> Tensor:
        average = apply_linear if self.algorithm == "auto" else _toeplitz_average
        return average(x, self._primitive())


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._configure(kernel_size, stride, padding, ceil_mode)
        self.dilation = per_axis(dilation, self.rank, "dilation")
        self._primitive()  # It checks the fields against each other.

    def _primitive(self) -> MaxPool:
        return _maximum_pool(*self._window(), self.dilation)

    def forward(self, x: Tensor) -> Tensor:
        return _maximum(x, self._primitive())


class AvgPool1d(_AvgPool):
    """As `AvgPool2d`, over (N, C, L)."""

    rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of (N, C, H, W). The stride defaults to the kernel's size.

    Padding counts as zeros, unless `count_include_pad` is False. `ceil_mode` keeps a last window
    that overhangs. `algorithm="toeplitz"` runs both passes through the sparse matrix.
    """

    rank = 2


class AvgPool3d(_AvgPool):
    """As `AvgPool2d`, over (N, C, D, H, W)."""

    rank = 3


class MaxPool1d(_MaxPool):
    """As `MaxPool2d`, over (N, C, L)."""

    rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window of (N, C, H, W). The stride defaults to the kernel's size."""

    rank = 2


class MaxPool3d(_MaxPool):
    """As `MaxPool2d`, over (N, C, D, H, W)."""

    rank = 3


def _avg_pool(layer: type[_AvgPool]) -> Callable[..., Tensor]:
    def avg_pool(
        x: Any,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        """What `AvgPool2d` and its kin compute."""
        return layer(kernel_size, stride, padding, ceil_mode, count_include_pad)(x)

    return avg_pool


def _max_pool(layer: type[_MaxPool]) -> Callable[..., Tensor]:
    def max_pool(
        x: Any,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        """What `MaxPool2d` and its kin compute."""
        return layer(kernel_size, stride, padding, dilation, ceil_mode=ceil_mode)(x)

    return max_pool


avg_pool1d, max_pool1d = _avg_pool(AvgPool1d), _max_pool(MaxPool1d)
avg_pool2d, max_pool2d = _avg_pool(AvgPool2d), _max_pool(MaxPool2d)
avg_pool3d, max_pool3d = _avg_pool(AvgPool3d), _max_pool(MaxPool3d)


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
        windows, weights = _uneven_windows(axis, size, wanted)
        kernel.append(len(weights) // (wanted or size))
        x = apply_linear(x, windows)
        if average and (weights != 1).any():
            factors = _weights_on(module_for_constants(x), x.dtype, axis, size, wanted or size)
            x = x * Tensor(factors.reshape(-1, *(1,) * (rank - axis)))
    if average:
        return apply_linear(x, _average_pool(tuple(kernel)))
    return _maximum(x, _maximum_pool(tuple(kernel)))


@device_cache(64)  # So that they go to a GPU once.
def _weights_on(xp: Any, dtype: Any, axis: int, size: int, outputs: int) -> Array:
    return xp.asarray(_uneven_windows(axis, size, outputs)[1].astype(dtype))


@functools.lru_cache(maxsize=64)
def _uneven_windows(axis: int, size: int, outputs: int) -> tuple[Take, Array]:
    """The windows, a short one with its last input twice, and each entry's weight in the mean."""
    places = np.arange(outputs)[:, None]
    start, stop = places * size // outputs, -(-(places + 1) * size // outputs)
    sources = start + np.arange((stop - start).max())
    weights = (sources < stop) * sources.shape[1] / (stop - start)
    return Take(axis, tuple(np.minimum(sources, stop - 1).ravel().tolist())), weights.ravel()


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

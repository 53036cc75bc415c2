"""Average and maximum pooling in one, two and three dimensions."""

from collections.abc import Callable
from typing import Any, ClassVar

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Shape
from nplayers.kernels import pooling, toeplitz
from nplayers.runtime import AveragePool, MaxPool
from nplayers.tracing import Symbol

from .arguments import apply_linear
from .arguments_layers import Size, algorithm_name, per_axis
from .module import Module


def max_pool(x: Tensor, pool: MaxPool) -> Tensor:
    """The maximum pooling op."""
    if isinstance(x, Symbol):
        return x.then(pool)
    images, axes = x.data, pool.axes(x.shape[1:])
    y = pooling.maximum(images, axes)
    return record(y, [x], lambda g: [pooling.maximum_gradient(images, y, g, axes)])


class _Pool(Module):
    """A pooling has no weights, so it keeps the primitive that it is."""

    rank: ClassVar[int]

    def _configure(
        self, kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool
    ) -> tuple[Shape, Shape, Shape, bool]:
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        self.stride = per_axis(kernel_size if stride is None else stride, self.rank, "stride")
        self.padding, self.ceil_mode = per_axis(padding, self.rank, "padding", 0), bool(ceil_mode)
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
        geometry = self._configure(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.algorithm = bool(count_include_pad), algorithm_name(algorithm)
        self._primitive = AveragePool(*geometry, self.count_include_pad)

    def forward(self, x: Tensor) -> Tensor:
        pool, shape = self._primitive, x.shape[1:]
        if self.algorithm == "auto" or x.symbolic:
            return apply_linear(pool, x)
        window = pool.axes(shape), self.count_include_pad
        y = toeplitz.average(x.data, *window)
        return record(y, [x], lambda g: [toeplitz.average_transpose(g, *window)])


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
        geometry = self._configure(kernel_size, stride, padding, ceil_mode)
        self.dilation = per_axis(dilation, self.rank, "dilation")
        self._primitive = MaxPool(*geometry, self.dilation)

    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x, self._primitive)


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

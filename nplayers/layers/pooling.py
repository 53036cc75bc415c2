"""Average and maximum pooling in one, two and three dimensions."""

from typing import ClassVar

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Shape
from nplayers.kernels import pooling, toeplitz
from nplayers.runtime import AveragePool, MaxPool, Primitive

from .arguments import Size, algorithm_name, per_axis
from .module import Module


class _Pool(Module):
    """A pooling has no weights, so it keeps the primitive that it lowers to."""

    rank: ClassVar[int]
    _primitive: AveragePool | MaxPool

    def _configure(
        self, kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool
    ) -> tuple[Shape, Shape, Shape, bool]:
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        self.stride = per_axis(kernel_size if stride is None else stride, self.rank, "stride")
        self.padding, self.ceil_mode = per_axis(padding, self.rank, "padding", 0), bool(ceil_mode)
        return self.kernel_size, self.stride, self.padding, self.ceil_mode

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [self._primitive]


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
        if self.algorithm == "auto":
            return record(pool.run(x.data), [x], lambda g: [pool.transpose(g, shape)])
        matrix = toeplitz.pooling_matrix(pool.axes(shape), shape[0], self.count_include_pad, x.data)
        y = toeplitz.multiply(matrix, x.data, pool.output_shape(shape))
        return record(y, [x], lambda g: [toeplitz.multiply(matrix.T, g, shape)])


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
        images, axes = x.data, self._primitive.axes(x.shape[1:])
        y = pooling.maximum(images, axes)
        return record(y, [x], lambda g: [pooling.maximum_gradient(images, y, g, axes)])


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

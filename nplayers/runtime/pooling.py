"""Average and maximum pooling."""

import dataclasses
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import pooling, toeplitz
from nplayers.kernels.window import Axes, Window, counts

from .caching import cached
from .checks import as_shape
from .primitive import Field, LinearPrimitive, Primitive
from .windows import image_axes, window_field


@dataclasses.dataclass(frozen=True, eq=False)
class _Pool(Primitive):
    """What both poolings share. A stride left out is the kernel's size, a padding 0."""

    kernel_size: Shape
    stride: Shape = ()
    padding: Shape = ()
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        kernel = as_shape(self.kernel_size, "kernel_size")
        self._set(
            kernel_size=kernel,
            ceil_mode=bool(self.ceil_mode),
            stride=as_shape(self.stride or kernel, "stride"),
            padding=as_shape(self.padding or (0,) * len(kernel), "padding", 0),
        )
        if any(2 * p > k for p, k in zip(self.window.padding, kernel, strict=True)):
            raise ValueError(f"padding {self.padding} is more than half of the kernel {kernel}")

    @cached
    def window(self) -> Window:
        """The geometry of the sliding window."""
        dilation = getattr(self, "dilation", ()) or (1,) * len(self.kernel_size)
        return Window(self.kernel_size, self.stride, self.padding, dilation, self.ceil_mode)

    def axes(self, shape: Shape) -> Axes:
        """The window placed over an input."""
        return image_axes(self.kind, shape, self.window.rank, None, self.window.axes)

    def output_shape(self, shape: Shape) -> Shape:
        size = counts(self.axes(shape))
        return (shape[0], *size)

    def field(self, shape: Shape, axis: int) -> Field:
        return window_field(self.axes(shape)[axis - 1])

    def workspace(self, shape: Shape) -> int:
        return shape[0] * math.prod(max(axis.extent, axis.size) for axis in self.axes(shape))


@dataclasses.dataclass(frozen=True, eq=False)
class AveragePool(_Pool, LinearPrimitive):
    """PyTorch's average pooling over any number of axes."""

    kind = "average_pool"
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(count_include_pad=bool(self.count_include_pad))

    def run(self, x: Array) -> Array:
        return pooling.average(x, self.axes(x.shape[1:]), self.count_include_pad)

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * math.prod(self.kernel_size)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return pooling.average_transpose(g, self.axes(shape), self.count_include_pad)

    def matrix(self, shape: Shape) -> Any:
        return toeplitz.pooling_matrix(
            self.axes(shape), shape[0], self.count_include_pad, np.empty(0)
        )

    def norm(self, shape: Shape) -> float:
        # ‖U‖₂² is at most the largest row sum, which is 1, times the largest column sum.
        ones = np.ones((1, 1, *self.output_shape(shape)[1:]))
        return math.sqrt(self.transpose(ones, shape).max())


@dataclasses.dataclass(frozen=True, eq=False)
class MaxPool(_Pool):
    """PyTorch's maximum pooling over any number of axes."""

    kind = "max_pool"
    dilation: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(dilation=self.window.dilation)

    def run(self, x: Array) -> Array:
        return pooling.maximum(x, self.axes(x.shape[1:]))

"""Convolutions and transposed convolutions in one, two and three dimensions."""

import functools
from typing import Any, ClassVar

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import channels, convolution, layout, toeplitz
from nplayers.kernels.window import Axes, Window
from nplayers.runtime import Convolution, Primitive, TransposedConvolution
from nplayers.runtime.convolution import image_axes

from .arguments import Size, algorithm_name, count, per_axis
from .weighted import Weighted

_KERNELS: dict[str, Any] = {"auto": convolution, "toeplitz": toeplitz}


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, axes: Axes, groups: int, algorithm: str
) -> Tensor:
    """The convolution op."""
    kernels, w = _KERNELS[algorithm], weight.data
    images = layout.channels_first(layout.channels_last(x.data))  # Reordered once, for both passes.
    to_images, to_weight = x.requires_grad, weight.requires_grad

    def backward(g: Array) -> list[Array | None]:
        if to_images and to_weight:
            shares = kernels.gradients(images, g, w, axes, groups)
        elif to_images:
            shares = [kernels.transpose(g, w, axes, groups), None]
        else:
            shares = [None, kernels.weight_gradient(images, g, w, axes, groups)]
        return [*shares, None if bias is None else channels.sums(g)]

    y = kernels.convolve(images, w, axes, groups, None if bias is None else bias.data)
    return record(y, [x, weight, bias], backward)


class _Filter(Weighted):
    """The arguments that a convolution and its transpose share."""

    rank: ClassVar[int]

    def _configure(
        self, inputs: int, outputs: int, window: tuple[Any, ...], groups: int, algorithm: str
    ) -> None:
        kernel_size, stride, padding, dilation = window
        self.in_channels = count(inputs, "in_channels")
        self.out_channels = count(outputs, "out_channels")
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        self.stride = per_axis(stride, self.rank, "stride")
        self.dilation = per_axis(dilation, self.rank, "dilation")
        named = self._named_padding(padding) if isinstance(padding, str) else padding
        self.padding = per_axis(named, self.rank, "padding", 0)
        self.groups, self.algorithm = count(groups, "groups"), algorithm_name(algorithm)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"groups={groups} must divide in_channels={inputs} and out_channels={outputs}"
            )
        self._window = Window(self.kernel_size, self.stride, self.padding, self.dilation)

    def _named_padding(self, name: str) -> Size:
        margins = [d * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        if name == "same" and max(self.stride) == 1 and not any(n % 2 for n in margins):
            return [margin // 2 for margin in margins]
        if name == "valid":
            return 0
        raise ValueError(
            f'padding must be numbers, "valid", or "same" with stride 1 and an odd kernel; '
            f"got {name!r} with stride {self.stride} and kernel {self.kernel_size}"
        )


class _Conv(_Filter):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        algorithm: str = "auto",
    ) -> None:
        window = kernel_size, stride, padding, dilation
        self._configure(in_channels, out_channels, window, groups, algorithm)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._initialise(shape, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        axes = image_axes("Conv", x.shape[1:], self.rank, self.in_channels, self._window.axes)
        return convolve(x, self.effective_weight(), self.bias, axes, self.groups, self.algorithm)

    def lower(self, input_shape: Shape) -> list[Primitive]:
        geometry = self.stride, self.padding, self.dilation, self.groups
        weight, bias = self._snapshot()
        return [Convolution(weight, bias, *geometry)]


class _ConvTranspose(_Filter):
    _input_axis = 0

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        *,
        algorithm: str = "auto",
    ) -> None:
        window = kernel_size, stride, padding, dilation
        self._configure(in_channels, out_channels, window, groups, algorithm)
        self.output_padding = per_axis(output_padding, self.rank, "output_padding", 0)
        self._window.check_output_padding(self.output_padding)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._initialise(shape, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        place = functools.partial(self._window.transposed_axes, output_padding=self.output_padding)
        axes = image_axes("ConvTranspose", x.shape[1:], self.rank, self.in_channels, place)
        kernels, weight, bias = _KERNELS[self.algorithm], self.effective_weight(), self.bias
        images, w, groups, wanted = x.data, weight.data, self.groups, x.requires_grad

        def backward(g: Array) -> list[Array | None]:
            return [
                kernels.convolve(g, w, axes, groups) if wanted else None,
                kernels.weight_gradient(g, images, w, axes, groups),
                None if bias is None else channels.sums(g),
            ]

        y = kernels.transpose(images, w, axes, groups)
        y = channels.shift(y, None if bias is None else bias.data)
        return record(y, [x, weight, bias], backward)

    def lower(self, input_shape: Shape) -> list[Primitive]:
        geometry = self.stride, self.padding, self.dilation, self.groups, self.output_padding
        weight, bias = self._snapshot()
        return [TransposedConvolution(weight, bias, *geometry)]


class Conv1d(_Conv):
    """As `Conv2d`, over (N, C, L)."""

    rank = 1


class Conv2d(_Conv):
    """Cross-correlation from (N, in_channels, H, W) to (N, out_channels, H', W').

    y[o, i] = b[o] + Σ W[o, c, k] · x[c, i·stride + k·dilation − padding], with zeros outside x.
    The weight is (out_channels, in_channels / groups, *kernel_size). It and the bias start uniform
    in ±1/√fan_in. `algorithm="toeplitz"` runs both passes through the sparse matrix.
    """

    rank = 2


class Conv3d(_Conv):
    """As `Conv2d`, over (N, C, D, H, W)."""

    rank = 3


class ConvTranspose1d(_ConvTranspose):
    """As `ConvTranspose2d`, over (N, C, L)."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of a `Conv2d`, from (N, in_channels, H, W) to (N, out_channels, H', W').

    H' = (H − 1)·stride − 2·padding + dilation·(kernel_size − 1) + output_padding + 1. The weight is
    (in_channels, out_channels / groups, *kernel_size), and starts as PyTorch's does.
    """

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, over (N, C, D, H, W)."""

    rank = 3

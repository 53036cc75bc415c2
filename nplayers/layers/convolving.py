"""Convolutions and transposed convolutions, as functions of their weights."""

import functools
from collections.abc import Callable
from typing import Any

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import channels, convolution, toeplitz
from nplayers.kernels.window import Axes, Window
from nplayers.runtime import Convolution, TransposedConvolution
from nplayers.runtime.checks import check_image
from nplayers.runtime.windows import image_axes
from nplayers.tracing import Symbol

from .arguments import floats, weight_for
from .arguments_layers import Size, count, per_axis
from .padding import pad
from .state import snapshot

_KERNELS: dict[str, Any] = {"auto": convolution, "toeplitz": toeplitz}
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, axes: Axes, groups: int, algorithm: str
) -> Tensor:
    """The convolution op, for a window that is already placed."""
    kernels, w = _KERNELS[algorithm], weight.data
    to_images, to_weight = x.requires_grad, weight.requires_grad
    images = convolution.held(x.data) if to_weight else x.data
    to_bias = bias is not None and bias.requires_grad

    def backward(g: Array) -> list[Array | None]:
        if to_images and to_weight:
            shares = kernels.gradients(images, g, w, axes, groups)
        else:
            shares = [
                kernels.transpose(g, w, axes, groups) if to_images else None,
                kernels.weight_gradient(images, g, w, axes, groups) if to_weight else None,
            ]
        return [*shares, channels.sums(g) if to_bias else None]

    y = kernels.convolve(images, w, axes, groups, None if bias is None else bias.data)
    return record(y, [x, weight, bias], backward)


class Geometry:
    """A convolution's arguments but for its weights, checked, and the two ops that they define."""

    def __init__(
        self,
        kernel_size: Shape,
        stride: Size,
        padding: Size | str,
        dilation: Size,
        groups: int,
        padding_mode: str = "zeros",
    ) -> None:
        rank = len(kernel_size)
        self.stride = per_axis(stride, rank, "stride")
        self.dilation = per_axis(dilation, rank, "dilation")
        self.groups, self.mode = count(groups, "groups"), padding_mode
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, not {padding_mode!r}")
        if not isinstance(padding, str) or padding == "valid":
            before = after = per_axis(0 if padding == "valid" else padding, rank, "padding", 0)
        elif padding == "same" and max(self.stride) == 1:
            margins = [d * (k - 1) for k, d in zip(kernel_size, self.dilation, strict=True)]
            before = per_axis([n // 2 for n in margins], rank, "padding", 0)
            after = tuple(n - n // 2 for n in margins)
        else:
            raise ValueError(
                'padding must be numbers, "valid", or "same" with stride 1; '
                f"got {padding!r} with stride {self.stride}"
            )
        self.padding = before if before == after else "same"
        # A window pads with zeros, alike on both sides. Any other padding is added beforehand.
        own = before if padding_mode == "zeros" else (0,) * rank
        self.window = Window(kernel_size, self.stride, own, self.dilation)
        sides = zip(before, after, own, strict=True)
        self.border = [n for b, a, p in reversed([*sides]) for n in (b - p, a - p)]

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: str = "auto"
    ) -> Tensor:
        window, depth = self.window, weight.shape[1] * self.groups
        if any(self.border):
            check_image("convolution", x.shape[1:], window.rank, depth)
            x = pad(x, self.border, "constant" if self.mode == "zeros" else self.mode)
        if isinstance(x, Symbol):
            return x.then(Convolution(snapshot(weight), snapshot(bias), *self._fields()))
        axes = image_axes("convolution", x.shape[1:], window.rank, depth, window.axes)
        return convolve(x, weight, bias, axes, self.groups, algorithm)

    def convolve_transposed(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, extra: Shape, algorithm: str = "auto"
    ) -> Tensor:
        if isinstance(x, Symbol):
            fields = snapshot(weight), snapshot(bias), *self._fields()
            return x.then(TransposedConvolution(*fields, extra))
        place = functools.partial(self.window.transposed_axes, output_padding=extra)
        axes = image_axes("convolution", x.shape[1:], self.window.rank, len(weight), place)
        kernels, images, w, groups = _KERNELS[algorithm], x.data, weight.data, self.groups
        to_images, to_weight = x.requires_grad, weight.requires_grad
        to_bias = bias is not None and bias.requires_grad

        def backward(g: Array) -> list[Array | None]:
            return [
                kernels.convolve(g, w, axes, groups) if to_images else None,
                kernels.weight_gradient(g, images, w, axes, groups) if to_weight else None,
                channels.sums(g) if to_bias else None,
            ]

        y = kernels.transpose(images, w, axes, groups)
        y = channels.shift(y, None if bias is None else bias.data)
        return record(y, [x, weight, bias], backward)

    def output_padding(self, value: Size) -> Shape:
        """A transposed convolution's `output_padding`, checked."""
        if any(self.border):
            raise ValueError('a transposed convolution takes no uneven padding="same"')
        extra = per_axis(value, self.window.rank, "output_padding", 0)
        self.window.check_output_padding(extra)
        return extra

    def _fields(self) -> tuple[Shape, Shape, Shape, int]:
        return self.window.stride, self.window.padding, self.window.dilation, self.groups


def _weights(x: Tensor, weight: Any, bias: Any, rank: int, groups: int, outputs: int) -> Any:
    """A function's weight and bias, checked. `outputs` is the axis of the output channels."""
    weight, bias = weight_for(x, weight), weight_for(x, bias)
    if weight.ndim != rank + 2 or len(weight) % count(groups, "groups"):
        raise ValueError(
            f"the weight must have {rank + 2} axes, and groups={groups} must divide the first; "
            f"its shape is {weight.shape}"
        )
    wanted = (weight.shape[outputs] * (groups if outputs else 1),)
    if bias is not None and bias.shape != wanted:
        raise ValueError(f"the bias has shape {bias.shape}, expected {wanted}")
    return weight, bias


def _conv(rank: int) -> Callable[..., Tensor]:
    def conv(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> Tensor:
        """What `Conv2d` and its kin compute, for the given weight and bias."""
        weight, bias = _weights(x := floats(x, "convolution"), weight, bias, rank, groups, 0)
        geometry = Geometry(weight.shape[2:], stride, padding, dilation, groups)
        return geometry.convolve(x, weight, bias)

    return conv


def _conv_transpose(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        dilation: Size = 1,
    ) -> Tensor:
        """What `ConvTranspose2d` and its kin compute, for the given weight and bias."""
        weight, bias = _weights(x := floats(x, "convolution"), weight, bias, rank, groups, 1)
        geometry = Geometry(weight.shape[2:], stride, padding, dilation, groups)
        extra = geometry.output_padding(output_padding)
        return geometry.convolve_transposed(x, weight, bias, extra)

    return conv_transpose


conv1d, conv_transpose1d = _conv(1), _conv_transpose(1)
conv2d, conv_transpose2d = _conv(2), _conv_transpose(2)
conv3d, conv_transpose3d = _conv(3), _conv_transpose(3)

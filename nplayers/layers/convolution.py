"""Convolutions and transposed convolutions in one, two and three dimensions."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import channels, convolution, toeplitz
from nplayers.kernels.window import Axes, Window
from nplayers.runtime import Convolution, TransposedConvolution
from nplayers.runtime.convolution import image_axes
from nplayers.runtime.primitive import check_image
from nplayers.tracing import Symbol, traced_as

from .arguments import Size, algorithm_name, count, floats, per_axis, weight_for
from .config import Configured
from .linear import Weighted
from .shaping import pad
from .state import snapshot

_KERNELS: dict[str, Any] = {"auto": convolution, "toeplitz": toeplitz}
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Geometry:
    """A convolution's arguments but for its weights, checked."""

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

    def output_padding(self, value: Size) -> Shape:
        """A transposed convolution's `output_padding`, checked."""
        if any(self.border):
            raise ValueError('a transposed convolution takes no uneven padding="same"')
        extra = per_axis(value, self.window.rank, "output_padding", 0)
        self.window.check_output_padding(extra)
        return extra

    def fields(self) -> tuple[Shape, Shape, Shape, int]:
        """What the primitives take after the weight and the bias."""
        return self.window.stride, self.window.padding, self.window.dilation, self.groups

    def bordered(self, x: Tensor, weight: Tensor) -> Tensor:
        """x with the padding that the window does not add."""
        if not any(self.border):
            return x
        check_image("convolution", x.shape[1:], self.window.rank, weight.shape[1] * self.groups)
        return pad(x, self.border, "constant" if self.mode == "zeros" else self.mode)


geometry_of = functools.lru_cache(maxsize=1024)(Geometry)
"""The geometry of a layer's fields, which are checked already. The layer keeps no copy of them."""


def _trace_convolution(
    x: Symbol, weight: Tensor, bias: Tensor | None, geometry: Geometry, algorithm: str
) -> Tensor:
    x = cast(Symbol, geometry.bordered(x, weight))
    return x.then(Convolution(snapshot(weight), snapshot(bias), *geometry.fields()))


@traced_as(_trace_convolution)
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, algorithm: str
) -> Tensor:
    """The convolution op."""
    x, window, groups = geometry.bordered(x, weight), geometry.window, geometry.groups
    axes = image_axes(
        "convolution", x.shape[1:], window.rank, weight.shape[1] * groups, window.axes
    )
    return convolve_placed(x, weight, bias, axes, groups, algorithm)


def convolve_placed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    axes: Axes,
    groups: int,
    algorithm: str,
    modes: int | None = None,
) -> Tensor:
    """`convolve`, for a window that is already placed. `modes` is as in `convolution.held`."""
    kernels, shape = _KERNELS[algorithm], weight.shape
    to_images, to_weight = x.requires_grad, weight.requires_grad
    to_bias = bias is not None and bias.requires_grad
    images, w = kernels.held(x.data, weight.data, axes, groups, modes)
    y = kernels.convolve(images, w, axes, groups, None if bias is None else bias.data)
    images = images if to_weight else None

    def backward(g: Array) -> list[Array | None]:
        if to_images and to_weight:
            of_x, of_w = kernels.gradients(images, g, w, axes, groups)
        else:
            of_x = kernels.transpose(g, w, axes, groups) if to_images else None
            of_w = kernels.weight_gradient(images, g, w, axes, groups) if to_weight else None
        if to_weight and modes is not None:
            of_w = convolution.from_image_weight(of_w, shape, modes)
        return [of_x, of_w, channels.sums(g) if to_bias else None]

    return record(y, [x, weight, bias], backward)


def _trace_transposed(
    x: Symbol, weight: Tensor, bias: Tensor | None, geometry: Geometry, extra: Shape, algorithm: str
) -> Tensor:
    return x.then(
        TransposedConvolution(snapshot(weight), snapshot(bias), *geometry.fields(), extra)
    )


@traced_as(_trace_transposed)
def _convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, extra: Shape, algorithm: str
) -> Tensor:
    place = functools.partial(geometry.window.transposed_axes, output_padding=extra)
    axes = image_axes("convolution", x.shape[1:], geometry.window.rank, len(weight), place)
    kernels, images, w, groups = _KERNELS[algorithm], x.data, weight.data, geometry.groups
    to_images, to_weight = x.requires_grad, weight.requires_grad
    to_bias = bias is not None and bias.requires_grad

    def backward(g: Array) -> list[Array | None]:
        g, ordered = kernels.held(g, w, axes, groups)
        return [
            kernels.convolve(g, ordered, axes, groups) if to_images else None,
            kernels.weight_gradient(g, images, w, axes, groups) if to_weight else None,
            channels.sums(g) if to_bias else None,
        ]

    y = kernels.transpose(images, w, axes, groups)
    y = channels.shift(y, None if bias is None else bias.data)
    return record(y, [x, weight, bias], backward)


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
        return convolve(x, weight, bias, geometry, "auto")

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
        return _convolve_transposed(x, weight, bias, geometry, extra, "auto")

    return conv_transpose


conv1d, conv_transpose1d = _conv(1), _conv_transpose(1)
conv2d, conv_transpose2d = _conv(2), _conv_transpose(2)
conv3d, conv_transpose3d = _conv(3), _conv_transpose(3)


class _Filter(Weighted):
    """The arguments that a convolution and its transpose share."""

    rank: ClassVar[int]

    def _configure(
        self, inputs: int, outputs: int, kernel_size: Size, window: tuple[Any, ...], algorithm: str
    ) -> None:
        self.in_channels = count(inputs, "in_channels")
        self.out_channels = count(outputs, "out_channels")
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        geometry = Geometry(self.kernel_size, *window)
        self.stride, self.dilation = geometry.stride, geometry.dilation
        self.groups, self.padding = geometry.groups, geometry.padding
        self.algorithm = algorithm_name(algorithm)
        self._keeps_size = isinstance(window[1], str) and window[1] == "same"
        if inputs % self.groups or outputs % self.groups:
            raise ValueError(
                f"groups={self.groups} must divide in_channels={inputs} and out_channels={outputs}"
            )

    def _geometry(self, padding_mode: str = "zeros") -> Geometry:
        window = self.stride, self.padding, self.dilation, self.groups
        return geometry_of(self.kernel_size, *window, padding_mode)

    def _applied_weight(self) -> Tensor:
        """The weight to apply. One that was assigned later may not suit the window."""
        weight = self.effective_weight()
        if weight.shape[2:] != self.kernel_size:
            raise ValueError(
                f"{type(self).__name__} has a weight of shape {weight.shape}, and kernel_size="
                f"{self.kernel_size}: set kernel_size to match"
            )
        return weight

    def _given_arguments(self, kind: type[Configured]) -> dict[str, Any]:
        """`padding` shows "same" as numbers where it can, but must follow a new dilation."""
        return super()._given_arguments(kind) | ({"padding": "same"} if self._keeps_size else {})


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
        padding_mode: str = "zeros",
        *,
        algorithm: str = "auto",
    ) -> None:
        window = stride, padding, dilation, groups, padding_mode
        self._configure(in_channels, out_channels, kernel_size, window, algorithm)
        self.padding_mode = padding_mode
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._initialize(shape, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        geometry = self._geometry(self.padding_mode)
        return convolve(x, self._applied_weight(), self.bias, geometry, self.algorithm)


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
        window = stride, padding, dilation, groups
        self._configure(in_channels, out_channels, kernel_size, window, algorithm)
        self.output_padding = self._geometry().output_padding(output_padding)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._initialize(shape, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        weights = self._applied_weight(), self.bias
        return _convolve_transposed(
            x, *weights, self._geometry(), self.output_padding, self.algorithm
        )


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

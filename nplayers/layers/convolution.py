"""Convolutions and transposed convolutions in one, two and three dimensions."""

from typing import Any, ClassVar

from nplayers.autograd import Tensor

from .arguments_layers import Size, algorithm_name, count, per_axis
from .convolving import Geometry
from .module import Module
from .weighted import Weighted


class _Filter(Weighted):
    """The arguments that a convolution and its transpose share."""

    rank: ClassVar[int]

    def _configure(
        self, inputs: int, outputs: int, kernel_size: Size, window: tuple[Any, ...], algorithm: str
    ) -> None:
        self.in_channels = count(inputs, "in_channels")
        self.out_channels = count(outputs, "out_channels")
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        self._geometry = geometry = Geometry(self.kernel_size, *window)
        self.stride, self.dilation = geometry.stride, geometry.dilation
        self.groups, self.padding = geometry.groups, geometry.padding
        self.algorithm = algorithm_name(algorithm)
        self._keeps_size = isinstance(window[1], str) and window[1] == "same"
        if inputs % self.groups or outputs % self.groups:
            raise ValueError(
                f"groups={self.groups} must divide in_channels={inputs} and out_channels={outputs}"
            )

    def _applied_weight(self) -> Tensor:
        """The weight to apply. One that was assigned later may not suit the window."""
        weight = self.effective_weight()
        if weight.shape[2:] != self.kernel_size:
            raise ValueError(
                f"{type(self).__name__} has a weight of shape {weight.shape}, and kernel_size="
                f"{self.kernel_size}: set kernel_size to match"
            )
        return weight

    def _given_arguments(self, kind: type[Module]) -> dict[str, Any]:
        """`padding` shows "same" as numbers where it can, but must follow a new dilation."""
        return super()._given_arguments(kind) | ({"padding": "same"} if self._keeps_size else {})


class _Conv(_Filter):
    _optional = ("padding_mode",)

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
        self._initialise(shape, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._geometry.convolve(x, self._applied_weight(), self.bias, self.algorithm)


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
        self.output_padding = self._geometry.output_padding(output_padding)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._initialise(shape, out_channels, bias)

    def forward(self, x: Tensor) -> Tensor:
        weights = self._applied_weight(), self.bias
        return self._geometry.convolve_transposed(x, *weights, self.output_padding, self.algorithm)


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

"""The primitives that slide a window: convolutions of all kinds, and pooling."""

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Self

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.kernels import channels, convolution, pooling, toeplitz
from nplayers.kernels.window import Axes, Axis, Window, counts, sizes

from .affine import scale_bias, scale_rows
from .primitive import (
    Field,
    LinearPrimitive,
    Primitive,
    ShapeError,
    as_shape,
    cached,
    check_array,
    check_image,
    host_float64,
)


def image_axes(
    who: str, shape: Shape, rank: int, depth: int | None, place: Callable[[Shape], Axes]
) -> Axes:
    """A window `place`d over an image of `depth` channels, or a ShapeError."""
    check_image(who, shape, rank, depth)
    try:
        return place(shape[1:])
    except ValueError as error:
        raise ShapeError(who, shape, str(error)) from None


def window_field(axis: Axis) -> Field:
    """The receptive field of a sliding window."""
    return Field(Fraction(axis.stride), Fraction(axis.start), Fraction(axis.start + axis.reach))


def window_workspace(axes: Axes, depth: int) -> int:
    """The numbers in a padded image or in all of its windows, whichever is more."""
    padded = math.prod(max(axis.extent, axis.size) for axis in axes)
    return depth * max(padded, math.prod(axis.count * axis.taps for axis in axes))


@dataclasses.dataclass(frozen=True, eq=False)
class _Filter(LinearPrimitive):
    """What a convolution and its transpose share. A stride left out is 1, a padding 0."""

    weight: Array
    bias: Array | None = None
    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()
    groups: int = 1

    def __post_init__(self) -> None:
        rank = max(getattr(self.weight, "ndim", 0) - 2, 1)
        check_array(self.weight, "weight", (None,) * (rank + 2))
        self._set(
            stride=as_shape(self.stride or (1,) * rank, "stride"),
            padding=as_shape(self.padding or (0,) * rank, "padding", 0),
            dilation=as_shape(self.dilation or (1,) * rank, "dilation"),
        )
        if len(self.weight) % as_shape([self.groups], "groups")[0]:
            raise ValueError(f"{self.groups} groups do not divide {len(self.weight)} channels")

    @cached
    def window(self) -> Window:
        """The geometry of the sliding window."""
        return Window(self.weight.shape[2:], self.stride, self.padding, self.dilation)

    def axes(self, shape: Shape) -> Axes:
        """The window placed over the larger of the input and the output."""
        raise NotImplementedError

    def multiply_adds(self, shape: Shape) -> int:
        return int(self.weight.size) * math.prod(counts(self.axes(shape)))

    def workspace(self, shape: Shape) -> int:
        windows = window_workspace(self.axes(shape), self.weight.shape[1] * self.groups)
        return max(windows, super().workspace(shape))

    def norm(self, shape: Shape) -> float:
        # The Fourier transform turns a convolution into one small matrix for each frequency, and
        # strides, dilation and borders only leave parts out. A trigonometric polynomial sampled 16
        # times in its shortest period is at most 1 / cos(π/16) times its largest sample.
        weight = host_float64(self.weight)
        spectrum, margin = weight.reshape(self.groups, -1, *weight.shape[1:]), 1.0
        for axis, taps in enumerate(weight.shape[2:], 3):
            spectrum = np.fft.fft(spectrum, max(8 * (taps - 1), 1), axis)
            margin /= math.cos(math.pi / 16) if taps > 1 else 1
        matrices = np.moveaxis(spectrum, (1, 2), (-2, -1))
        return margin * float(np.linalg.svd(matrices, compute_uv=False).max())


@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(_Filter):
    """PyTorch's convolution over any number of axes; the weight is (O, C / groups, *kernel)."""

    kind = "convolution"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_array(self.bias, "bias", self.weight.shape[:1], optional=True)

    def axes(self, shape: Shape) -> Axes:
        depth = self.weight.shape[1] * self.groups
        return image_axes(self.kind, shape, self.window.rank, depth, self.window.axes)

    def output_shape(self, shape: Shape) -> Shape:
        return (len(self.weight), *counts(self.axes(shape)))

    def run(self, x: Array) -> Array:
        shape = x.shape[1:]
        if shape not in self._convolvers:
            made = convolution.convolver(self.weight, self.bias, self.axes(shape), self.groups)
            self._convolvers[shape] = made
        return self._convolvers[shape](x)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return convolution.transpose(g, self.weight, self.axes(shape), self.groups)

    def matrix(self, shape: Shape) -> Any:
        return toeplitz.convolution_matrix(to_host(self.weight), self.axes(shape), self.groups)

    def field(self, shape: Shape, axis: int) -> Field:
        return window_field(self.axes(shape)[axis - 1])

    def scaled(self, scale: Array, bias: Array, shape: Shape) -> Self:
        return scale_rows(self, scale, bias)

    @cached
    def _convolvers(self) -> dict[Shape, Callable[[Array], Array]]:
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class TransposedConvolution(_Filter):
    """PyTorch's transposed convolution; the weight is (C, O / groups, *kernel)."""

    kind = "transposed_convolution"
    output_padding: Shape = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_array(self.bias, "bias", [self.weight.shape[1] * self.groups], optional=True)
        extra = self.output_padding or (0,) * self.window.rank
        self._set(output_padding=as_shape(extra, "output_padding", 0))
        self.window.check_output_padding(self.output_padding)

    def axes(self, shape: Shape) -> Axes:
        place = functools.partial(self.window.transposed_axes, output_padding=self.output_padding)
        return image_axes(self.kind, shape, self.window.rank, len(self.weight), place)

    def output_shape(self, shape: Shape) -> Shape:
        return (self.weight.shape[1] * self.groups, *sizes(self.axes(shape)))

    def run(self, x: Array) -> Array:
        y = convolution.transpose(x, self.weight, self.axes(x.shape[1:]), self.groups)
        return channels.shift(y, self.bias)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return convolution.convolve(g, self.weight, self.axes(shape), self.groups)

    def matrix(self, shape: Shape) -> Any:
        return toeplitz.convolution_matrix(to_host(self.weight), self.axes(shape), self.groups).T

    def field(self, shape: Shape, axis: int) -> Field:
        step, low, high = window_field(self.axes(shape)[axis - 1])
        return Field(1 / step, -high / step, -low / step)

    def scaled(self, scale: Array, bias: Array, shape: Shape) -> Self:
        grouped = self.weight.reshape(self.groups, -1, *self.weight.shape[1:])
        each = np.broadcast_to(scale, self.output_shape(shape)[:1])
        weight = grouped * each.reshape(self.groups, 1, -1, *(1,) * self.window.rank)
        return dataclasses.replace(
            self, weight=weight.reshape(self.weight.shape), bias=scale_bias(self, each, bias)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class TensorConvolution(LinearPrimitive):
    """From (C, H, W, *kept, *contract) to (O, H', W', *kept, *produce).

    The weight is (O, C, kh, kw, *reversed(contract), *produce), where `contract` has `modes`
    entries. The bias has one number for each of the O channels.
    """

    kind = "tensor_convolution"
    weight: Array
    modes: int
    bias: Array | None = None
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)

    def __post_init__(self) -> None:
        least = 4 + as_shape([self.modes], "modes", 0)[0]
        if getattr(self.weight, "ndim", 0) < least:
            raise ValueError(f"weight must be an array of at least {least} axes")
        check_array(self.weight, "weight", (None,) * self.weight.ndim)
        check_array(self.bias, "bias", self.weight.shape[:1], optional=True)
        self._set(
            stride=as_shape(self.stride, "stride"), padding=as_shape(self.padding, "padding", 0)
        )

    @property
    def contract(self) -> Shape:
        """The last axes of an input neuron, which are summed over."""
        return tuple(reversed(self.weight.shape[4 : 4 + self.modes]))

    @property
    def produce(self) -> Shape:
        """The axes that replace them."""
        return tuple(self.weight.shape[4 + self.modes :])

    @cached
    def plain(self) -> Convolution:
        """The ordinary convolution that does the work, on one image for each kept index."""
        bias = None if self.bias is None else self.bias.repeat(math.prod(self.produce))
        weight = convolution.image_weight(self.weight, self.modes)
        return Convolution(weight, bias, self.stride, self.padding)

    def kept(self, shape: Shape) -> Shape:
        """The axes of an input neuron that pass through."""
        return kept_axes(self.kind, shape, self.weight.shape[1], self.contract)

    def image_shape(self, shape: Shape) -> Shape:
        """The shape of the images that `plain` takes."""
        return (self.plain.weight.shape[1], *shape[1:3])

    def output_shape(self, shape: Shape) -> Shape:
        kept, size = self.kept(shape), counts(neuron_axes(self.kind, shape, self.plain.window))
        return (len(self.weight), *size, *kept, *self.produce)

    def run(self, x: Array) -> Array:
        y = self.plain.run(convolution.to_images(x, self.modes))
        return convolution.from_images(
            y, (len(x), *self.output_shape(x.shape[1:])), len(self.produce)
        )

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(self.kept(shape)) * self.plain.multiply_adds(self.image_shape(shape))

    def workspace(self, shape: Shape) -> int:
        return math.prod(self.kept(shape)) * self.plain.workspace(self.image_shape(shape))

    def transpose(self, g: Array, shape: Shape) -> Array:
        x = self.plain.transpose(
            convolution.to_images(g, len(self.produce)), self.image_shape(shape)
        )
        return convolution.from_images(x, (len(g), *shape), self.modes)

    def matrix(self, shape: Shape) -> Any:
        from scipy import sparse

        def places(sample: Shape, modes: int) -> Array:
            numbered = np.arange(math.prod(sample)).reshape(1, *sample)
            return convolution.to_images(numbered, modes).reshape(-1)

        copies = [self.plain.matrix(self.image_shape(shape))] * math.prod(self.kept(shape))
        entries = sparse.block_diag(copies, "coo")
        rows = places(self.output_shape(shape), len(self.produce))[entries.row]
        columns = places(shape, self.modes)[entries.col]
        return sparse.csr_matrix((entries.data, (rows, columns)), entries.shape)

    def norm(self, shape: Shape) -> float:
        return self.plain.norm(self.image_shape(shape))

    def field(self, shape: Shape, axis: int) -> Field:
        return self.plain.field(self.image_shape(shape), axis)

    def scaled(self, scale: Array, bias: Array, shape: Shape) -> Self:
        return scale_rows(self, scale, bias)


def kept_axes(who: str, shape: Shape, depth: int, contract: Shape) -> Shape:
    """The neuron's axes before `contract`, or a ShapeError that shows both neurons."""
    split = len(shape) - len(contract)
    if split < 3 or shape[0] != depth or shape[split:] != contract:
        layout = ", ".join(map(str, ("N", depth, "H", "W", "*kept", *contract)))
        expected = f"({layout}): neurons that end in {contract}, where these are {shape[3:]}"
        raise ShapeError(who, shape, expected)
    return shape[3:split]


def neuron_axes(who: str, shape: Shape, window: Window) -> Axes:
    """A window placed over an image of tensor neurons, or a ShapeError."""
    try:
        return window.axes(shape[1:3])
    except ValueError as error:
        raise ShapeError(who, shape, str(error)) from None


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
        if x.dtype == np.uint8:  # A window that holds only padding gives 0.
            return self.run(x.astype(np.float32)).clip(0).astype(np.uint8)
        return pooling.maximum(x, self.axes(x.shape[1:]))

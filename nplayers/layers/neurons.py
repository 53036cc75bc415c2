"""Convolutions and pooling whose neurons are small tensors (Chen and Crandall)."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import Shape, array_module, total
from nplayers.autograd.parameter import generator
from nplayers.kernels import convolution
from nplayers.kernels.window import Window
from nplayers.runtime import ShapeError, TensorConvolution
from nplayers.runtime.convolution import kept_axes, neuron_axes
from nplayers.runtime.primitive import as_shape
from nplayers.tracing import Symbol, traced_as

from .arguments import Size, algorithm_name, count, per_axis
from .config import reserve
from .convolution import convolve_placed
from .linear import Weighted
from .module import Module
from .pooling import MaxPool2d, MaxPool3d
from .state import snapshot

_window = functools.lru_cache(maxsize=256)(Window)


class TensorConv2d(Weighted):
    """From (N, in_channels, H, W, *kept, *contract) to (N, out_channels, H', W', *kept, *produce).

    A convolution in which each product of two numbers is a contraction of two tensors. The weight
    is (out_channels, in_channels, kh, kw, *reversed(contract), *produce), and starts He normal.
    The bias, if asked for, has one number for each output channel, and starts at 0.

    It runs as an ordinary convolution from in_channels·Π contract to out_channels·Π produce
    channels, over N·Π kept images.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        contract: Sequence[int],
        produce: Sequence[int],
        stride: Size = 1,
        padding: Size = 0,
        bias: bool = False,
        *,
        algorithm: str = "auto",
    ) -> None:
        self.in_channels = count(in_channels, "in_channels")
        self.out_channels = count(out_channels, "out_channels")
        self.kernel_size = per_axis(kernel_size, 2, "kernel_size")
        self.contract, self.produce = as_shape(contract, "contract"), as_shape(produce, "produce")
        self.stride = per_axis(stride, 2, "stride")
        self.padding = per_axis(padding, 2, "padding", 0)
        self.algorithm = algorithm_name(algorithm)

        summed = (in_channels, *self.kernel_size, *reversed(self.contract))
        std = math.sqrt(2 / math.prod(summed))
        weight = generator().normal(0, std, reserve((out_channels, *summed, *self.produce)))
        self.weight = Parameter(weight.astype(np.float32))
        self.bias = Parameter(np.zeros(out_channels, np.float32)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return _tensor_convolve(x, self)


def _trace_tensor_convolution(x: Symbol, layer: TensorConv2d) -> Tensor:
    weights = snapshot(layer.effective_weight()), len(layer.contract), snapshot(layer.bias)
    return x.then(TensorConvolution(*weights, layer.stride, layer.padding))


@traced_as(_trace_tensor_convolution)
def _tensor_convolve(x: Tensor, layer: TensorConv2d) -> Tensor:
    before, taken, made = x.shape, len(layer.contract), len(layer.produce)
    kept = kept_axes("TensorConv2d", before[1:], layer.in_channels, layer.contract)
    window = _window(layer.kernel_size, layer.stride, layer.padding, (1, 1))
    axes = neuron_axes("TensorConv2d", before[1:], window)
    bias: Tensor | None = layer.bias
    if bias is not None:
        copies = math.prod(layer.produce)
        repeated = array_module(bias.data).broadcast_to(bias.data[:, None], (len(bias), copies))
        bias = record(repeated, [bias], lambda g: [total(g, (1,))[:, 0]]).reshape(-1)

    images = convolution.to_images(x.data, taken)
    x = record(images, [x], lambda g: [convolution.from_images(g, before, taken)])
    y = convolve_placed(x, layer.effective_weight(), bias, axes, 1, layer.algorithm, taken)
    after = (before[0], layer.out_channels, *y.shape[2:], *kept, *layer.produce)
    output = convolution.from_images(y.data, after, made)
    return record(output, [y], lambda g: [convolution.to_images(g, made)])


class ToNeurons(Module):
    """From (N, C, H, W) to (N, 1, H, W, C, 1): each pixel becomes one C×1 neuron."""

    linear = True

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise ShapeError("ToNeurons", x.shape[1:], "(N, C, H, W)")
        return x.transpose(0, 2, 3, 1).reshape(len(x), 1, *x.shape[2:], x.shape[1], 1)


class TensorMaxPool2d(Module):
    """Each entry's maximum over windows of (N, C, H, W, *neuron) that do not overlap.

    With no `kernel_size`, the window is the whole image.
    """

    def __init__(self, kernel_size: Size | None = None) -> None:
        self.kernel_size = None if kernel_size is None else per_axis(kernel_size, 2, "kernel_size")

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 5:
            raise ShapeError("TensorMaxPool2d", x.shape[1:], "(N, C, H, W, *neuron)")
        return _tensor_max_pool(x, self.kernel_size or x.shape[2:4])


def _trace_tensor_max_pool(x: Symbol, window: Shape) -> Tensor:
    neuron = x.shape[4:]
    y = MaxPool3d((*window, 1))(x.reshape(-1, *x.shape[1:4], math.prod(neuron)))
    return y.reshape(-1, *y.shape[1:4], *neuron)


@traced_as(_trace_tensor_max_pool)
def _tensor_max_pool(x: Tensor, window: Shape) -> Tensor:
    before, neuron = x.shape, x.shape[4:]
    # The modes that lie beside the channels in memory pool as channels, and need no copy.
    modes = sum(step < x.data.strides[3] for step in x.data.strides[4:])
    images = convolution.to_images(x.data, modes)
    y = MaxPool2d(window)(
        record(images, [x], lambda g: [convolution.from_images(g, before, modes)])
    )
    output = convolution.from_images(y.data, (*before[:2], *y.shape[2:], *neuron), modes)
    return record(output, [y], lambda g: [convolution.to_images(g, modes)])

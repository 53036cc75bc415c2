"""Maximum pooling of images whose pixels are tensors."""

import math

from nplayers.autograd import Tensor, record
from nplayers.kernels import neurons
from nplayers.runtime import ShapeError

from .arguments_layers import Size, per_axis
from .module import Module
from .pooling import MaxPool2d, MaxPool3d


class TensorMaxPool2d(Module):
    """Each entry's maximum over windows of (N, C, H, W, *neuron) that do not overlap.

    With no `kernel_size`, the window is the whole image.
    """

    def __init__(self, kernel_size: Size | None = None) -> None:
        self.kernel_size = None if kernel_size is None else per_axis(kernel_size, 2, "kernel_size")

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 5:
            raise ShapeError("TensorMaxPool2d", x.shape[1:], "(N, C, H, W, *neuron)")
        before, neuron = x.shape, x.shape[4:]
        window = self.kernel_size or before[2:4]
        if x.symbolic:
            y = MaxPool3d((*window, 1))(x.reshape(-1, *before[1:4], math.prod(neuron)))
            return y.reshape(-1, *y.shape[1:4], *neuron)
        # The modes that lie beside the channels in memory pool as channels, and need no copy.
        modes = sum(step < x.data.strides[3] for step in x.data.strides[4:])
        images = neurons.to_images(x.data, modes)
        y = MaxPool2d(window)(
            record(images, [x], lambda g: [neurons.from_images(g, before, modes)])
        )
        output = neurons.from_images(y.data, (*before[:2], *y.shape[2:], *neuron), modes)
        return record(output, [y], lambda g: [neurons.to_images(g, modes)])

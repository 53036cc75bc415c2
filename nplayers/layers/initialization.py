"""Starting weights: those set from data, the identity, and whitening (Jordan, arXiv 2404.00498)."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array, to_device, to_host
from nplayers.autograd.parameter import generator
from nplayers.kernels.convolution import image_weight
from nplayers.runtime.primitive import check_image

from .arguments import Size, count, per_axis
from .config import reserve
from .convolution import Conv1d, Conv2d, Conv3d, Geometry, convolve, geometry_of
from .module import Module
from .neurons import TensorConv2d
from .state import Buffer, snapshot

_Convolution = TypeVar("_Convolution", bound=Conv1d | Conv2d | Conv3d | TensorConv2d)

# More patches than this hardly change the covariance, and cost memory.
_MOST_PATCHES = 500_000


class Reached(Exception):
    """Ends a forward pass at a layer, with its input."""


class Intercepting:
    """For a layer whose `forward` raises `Reached` while `_intercepting` is set."""

    _intercepting = False

    def input_within(self, forward: Callable[[], object]) -> Array | None:
        """What reaches this layer during `forward`, which is cut short there."""
        self._intercepting = True
        try:
            forward()
        except Reached as reached:
            return reached.args[0]
        finally:
            self._intercepting = False
        return None


def set_values(layer: Module, **values: object) -> None:
    """Set buffers or parameters, which keep their shape, type and device."""
    for name, value in values.items():
        buffer = getattr(layer, name)
        array = np.asarray(value, buffer.dtype).reshape(buffer.shape)
        buffer.data = to_device(array, buffer.device)


def init_identity(layer: _Convolution) -> _Convolution:
    """Make a convolution's first filters copy its input channels, and return it.

    Each of them gets a 1 at its center, in each group. Any further filters and the bias stay as
    they are. A deep stack then starts out shallow, and learns sooner (Jordan, arXiv 2404.00498).
    """
    if not isinstance(layer, Conv1d | Conv2d | Conv3d | TensorConv2d):
        raise TypeError(f"init_identity takes a convolution, not a {type(layer).__name__}")
    weight = snapshot(layer.weight).reshape(-1)
    places: Array = np.arange(weight.size).reshape(layer.weight.shape)
    if isinstance(layer, TensorConv2d):
        places = image_weight(places, len(layer.contract))[None]
    else:
        places = places.reshape(layer.groups, -1, *places.shape[1:])
    copied = np.arange(min(places.shape[1:3]))
    weight[places[:, copied]] = 0
    weight[places[:, copied, copied, *(size // 2 for size in layer.kernel_size)]] = 1
    layer.weight.data = to_device(weight.reshape(layer.weight.shape), layer.weight.device)
    return layer


class Whitening2d(Intercepting, Module):
    """The principal components of each patch, scaled to variance 1, and then their negatives.

    It gives 2·components channels, so a ReLU after it loses nothing. By default it keeps all
    in_channels·kh·kw components, and otherwise those of the largest variance. `eps` is added to
    each variance. Padding repeats the edge, since whitening would magnify a step down to zero.

    The filters are not learned. They are random until `fit`, or `whiten`, sets them from data.
    """

    linear = True

    def __init__(
        self,
        in_channels: int,
        kernel_size: Size = 2,
        stride: Size = 1,
        padding: Size | str = 0,
        components: int | None = None,
        eps: float = 5e-4,
    ) -> None:
        self.in_channels = count(in_channels, "in_channels")
        self.kernel_size = per_axis(kernel_size, 2, "kernel_size")
        geometry = Geometry(self.kernel_size, stride, padding, 1, 1, "replicate")
        self.stride, self.padding = geometry.stride, geometry.padding
        size = in_channels * math.prod(self.kernel_size)
        self.components = size if components is None else count(components, "components")
        if self.components > size:
            raise ValueError(f"a patch has {size} components, not {components}")
        if not 0 < eps < math.inf:
            raise ValueError(f"Whitening2d needs a positive eps, not {eps}")
        self.eps, self.out_channels = float(eps), 2 * self.components
        shape = reserve((self.out_channels, in_channels, *self.kernel_size))
        self.weight = Buffer(generator().normal(0, size**-0.5, shape).astype(np.float32))
        self.bias = Buffer(np.zeros(self.out_channels, np.float32))
        self.fitted = Buffer(np.zeros((), np.int64))

    def forward(self, x: Tensor) -> Tensor:
        if self._intercepting:
            check_image("Whitening2d", x.shape[1:], 2, self.in_channels)
            raise Reached(x.data)
        geometry = geometry_of(self.kernel_size, self.stride, self.padding, 1, 1, "replicate")
        return convolve(x, self.weight, self.bias, geometry, "auto")

    def whiten(self, images: Array) -> None:
        """Set the filters from (N, C, H, W) floats, as they reach this layer."""
        check_image("Whitening2d", images.shape[1:], 2, self.in_channels)
        windows = sliding_window_view(to_host(images), self.weight.shape[1:], (1, 2, 3))
        windows = windows[:, 0, :: self.stride[0], :: self.stride[1]]
        every = math.ceil(math.prod(windows.shape[:3]) / _MOST_PATCHES)
        patches = windows[:: every or 1].reshape(-1, math.prod(windows.shape[3:]))
        if not (len(patches) and np.isfinite(patches).all()):
            raise ValueError("whitening needs at least one image, and no NaN or infinity")
        mean = patches.mean(0, np.float64)
        centered = patches - mean
        variances, vectors = np.linalg.eigh(centered.T @ centered / len(centered))
        # LAPACK's builds differ in the signs, which would give each system another run of a seed.
        vectors *= np.where(np.sqrt(np.arange(2, len(vectors) + 2)) @ vectors < 0, -1, 1)
        filters = (vectors / np.sqrt(variances.clip(0) + self.eps)).T[::-1][: self.components]
        filters = np.concatenate([filters, -filters])
        set_values(self, weight=filters, bias=-filters @ mean, fitted=1)

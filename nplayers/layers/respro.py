"""ReSPro, the associative activation of ConformalLayers (Sousa, Vasconcelos and Fernandes).

A block carries a numerator z and, for each sample, a denominator o. Its equation 5 is

    start          z = x            o = ‖x‖
    linear layer   z = U z + b      o unchanged
    ReSPro         z unchanged      o = (α/2) o + ‖z‖² / (2α)
    end            y = z / o

With c the product of the α/2 so far, a ReSPro only adds ‖z‖² / (2αc) to o / c. So that is what is
carried, in float64: o itself would overflow near depth 60.
"""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Shape
from nplayers.kernels import samples
from nplayers.runtime import Block, Primitive, chains

from . import samplewise
from .module import Module, acts_as, lower
from .rescale import Rescale
from .step import current_step


class ReSPro(Module):
    """Spherical reflection, scaling and projection, with a sphere of radius `alpha`.

    With `alpha=None` the radius is the product of the `gain()` of the linear layers since the
    previous ReSPro, and gradients flow through it. A ReSPro works together with the layers around
    it: see `Sequential`. Called alone it is a block of one, y = x / (α‖x‖/2 + ‖x‖² / (2α)).
    """

    def __init__(self, alpha: float | None = None) -> None:
        if alpha is not None and not 0 <= alpha < math.inf:
            raise ValueError(f"ReSPro's alpha must be a positive number or None, not {alpha}")
        self.alpha = None if alpha is None else float(alpha)

    def forward(self, x: Tensor) -> Tensor:
        return ReSProBlock([self])(x)

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return ReSProBlock([self]).lower(input_shape)


class ReSProBlock:
    """Linear layers and ReSPros, and perhaps a last `Rescale`, that share one denominator."""

    def __init__(self, layers: Sequence[Module]) -> None:
        last = layers[-1] if layers else None
        self.rescale = last if acts_as(last, Rescale) else None
        self.layers = layers if self.rescale is None else layers[:-1]

    def __call__(self, x: Tensor) -> Tensor:
        z, o = x, samplewise.norms(x)
        c: Tensor | float = 1.0
        for layer, alpha in self._alphas():
            if alpha is None:
                z = layer(z)
            else:
                c = c * alpha / 2
                o = o + samplewise.norms(z) ** 2 / (2 * alpha * c)
        if self.rescale is not None:
            return self.rescale.scale(z, samplewise.reciprocal(o))
        factors = samplewise.reciprocal(o) / c
        if z.device == "cpu" or current_step().key is None:  # A step must not wait for a GPU.
            warn_if_vanished(samples.norms(z.data), factors.data, z.shape[1:], z.dtype)
        return samplewise.scale(z, factors)

    def lower(self, shape: Shape) -> list[Primitive]:
        """The block as one primitive."""
        segments: list[list[Primitive]] = [[]]
        weights, c = [], 1.0
        with no_grad():
            for layer, alpha in self._alphas():
                if alpha is None:
                    stages = lower(layer, shape)
                    segments[-1] += stages
                    shape = chains.shapes(stages, shape)[-1]
                else:
                    c *= float(alpha) / 2
                    weights.append(1 / (2 * float(alpha) * c) if c else math.inf)
                    segments.append([])
        divisor = c if self.rescale is None else self.rescale.running_rms.item()
        return [Block(segments, weights, 1 / divisor)]

    def _alphas(self) -> Iterator[tuple[Module, Tensor | float | None]]:
        """Each layer, with its α if it is a ReSPro. An α of 0 counts as 1."""
        since: list[Module] = []
        for layer in self.layers:
            if not isinstance(layer, ReSPro):
                since.append(layer)
                yield layer, None
                continue
            alpha = total_gain(since) if layer.alpha is None else layer.alpha
            yield layer, alpha + ((alpha.data if isinstance(alpha, Tensor) else alpha) == 0)
            since = []


def total_gain(layers: Sequence[Module]) -> Tensor | float:
    """The product of the layers' factors in the automatic α."""
    product: Tensor | float = 1.0
    for layer in layers:
        product = product * layer.gain()
    return product


def warn_if_vanished(norms: np.ndarray, factors: np.ndarray, shape: Shape, dtype: type) -> None:
    """Warn if a block's numerators, times their factors, are too small for `dtype` to hold."""
    if norms.any() and (norms * factors).max() < np.finfo(dtype).tiny * math.sqrt(math.prod(shape)):
        warnings.warn(
            f"this ReSPro block's output underflows {np.dtype(dtype)}, so nothing can be learnt "
            "from it: end the block with Rescale()",
            RuntimeWarning,
            stacklevel=2,
        )

"""ReSPro, the associative activation of ConformalLayers (Sousa, Vasconcelos and Fernandes).

A block carries a numerator z and, for each sample, a denominator o. Its equation 5 is

    start          z = x            o = ‖x‖
    linear layer   z = U z + b      o unchanged
    ReSPro         z unchanged      o = (α/2) o + ‖z‖² / (2α)
    end            y = z / o

With c the product of the α/2 so far, a ReSPro only adds ‖z‖² / (2αc) to o / c. So that is what is
carried, in float64: o itself would overflow near depth 60. Without biases z shrinks with depth,
and would underflow float32 near depth 160, so its size is carried apart from it, in float64 too.
"""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Shape, array_module
from nplayers.kernels import samples
from nplayers.runtime import Block, Primitive, chains

from . import samplewise
from .module import Module, acts_as, lower
from .rescale import Rescale
from .step import current_step

RANGE_DEPTH = 16
"""The ReSPros over which a numerator is trusted to stay within float32's range."""

# Near the ends of float64's range, with room for the squares and sums that these factors meet.
_LEAST_UNIT, _MOST_WEIGHT = 1e-270, 1e280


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
        unit = Tensor(array_module(o.data).ones(len(x)))  # The numerator is unit · z.
        inverse_c: Tensor | float = 1.0
        restarts = self._restarts()
        for place, (layer, alpha) in enumerate(self._alphas()):
            if alpha is None:
                z = layer(z)
                continue
            inverse_c = inverse_c * 2 / alpha
            norms = samplewise.norms(z)
            o = o + (unit * norms) ** 2 * _weight(alpha, inverse_c)
            if place in restarts:
                lengths = norms.data + (norms.data == 0)
                z, unit = samplewise.scale(z, Tensor(1 / lengths)), Tensor(unit.data * lengths)
        factors = unit * samplewise.reciprocal(o)
        may_look = z.device == "cpu" or current_step().key is None  # A step never waits for a GPU.
        if may_look and restarts and len(x) and unit.data.max() < _LEAST_UNIT:
            raise ValueError(
                "this ReSPro block is too deep: its numerator shrinks out of float64's range, "
                "which takes about 1,100 layers. Split it into several blocks"
            )
        if self.rescale is not None:
            return self.rescale.scale(z, factors)
        factors = factors * inverse_c
        if may_look:
            warn_if_vanished(samples.norms(z.data), factors.data, z.shape[1:], z.dtype)
        return samplewise.scale(z, factors)

    def lower(self, shape: Shape) -> list[Primitive]:
        """The block as one primitive."""
        segments: list[list[Primitive]] = [[]]
        weights, inverse_c = [], 1.0
        with no_grad():
            for layer, alpha in self._alphas():
                if alpha is None:
                    stages = lower(layer, shape)
                    segments[-1] += stages
                    shape = chains.shapes(stages, shape)[-1]
                else:
                    inverse_c *= 2 / float(alpha)
                    weights.append(float(_weight(float(alpha), inverse_c)))
                    segments.append([])
        scale = inverse_c if self.rescale is None else 1 / self.rescale.running_rms.item()
        return [Block(segments, weights, scale)]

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

    def _restarts(self) -> list[int]:
        """The ReSPros at which z returns to norm 1. No layer after them may add a constant."""
        places = [place for place, layer in enumerate(self.layers) if isinstance(layer, ReSPro)]
        if len(places) <= RANGE_DEPTH:
            return []
        scalable = list(itertools.takewhile(_homogeneous, reversed(self.layers)))
        first = len(self.layers) - len(scalable)
        return [place for place in places[RANGE_DEPTH::RANGE_DEPTH] if place >= first]


def _weight(alpha: Tensor | float, inverse_c: Tensor | float) -> Tensor | float:
    """1 / (2αc), the factor of ‖z‖² in o / c."""
    weight = inverse_c / (2 * alpha)
    if isinstance(weight, float) and weight > _MOST_WEIGHT:
        raise ValueError(
            f"ReSPro's alpha of {alpha:g} is too small for a block of this depth: its denominator "
            "overflows float64. Use a larger alpha, or None for the automatic one"
        )
    return weight


def _homogeneous(layer: Module) -> bool:
    """Whether f(s·z) = s·f(z) is certain: library layers without a vector, such as a bias."""
    return all(
        type(each).__module__.startswith(f"{__package__}.") for each in layer.modules()
    ) and (all(tensor.ndim > 1 for _, tensor in layer._state()))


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

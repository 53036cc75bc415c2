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

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nplayers.autograd import Tensor, no_grad, record
from nplayers.autograd.backend import (
    Array,
    Shape,
    array_module,
    as_array,
    fused,
    multiply,
    replaceable,
    total,
    ufuncs,
)
from nplayers.kernels import samples
from nplayers.kernels.buffers import constant
from nplayers.runtime import Block, Primitive, ScaleShift
from nplayers.runtime.graph import chain
from nplayers.tracing import traced_as

from .module import Module, acts_as, hook, is_stock, lower
from .state import Buffer
from .step import current_step

RANGE_DEPTH = 16
"""The ReSPros over which a numerator is trusted to stay within float32's range."""

# Near the ends of float64's range, with room for the squares and sums that these factors meet.
_LEAST_UNIT, _MOST_WEIGHT = 1e-270, 1e280


def sample_norms(x: Tensor) -> Tensor:
    """The Euclidean norm of each sample. Its gradient at 0 is 0."""
    data = x.data
    found = samples.norms(data)
    return record(found, [x], lambda g: [samples.scale(data, samples.quotient(g, found))])


def scale(x: Tensor, factors: Tensor) -> Tensor:
    """Each sample times its factor."""
    data, by, wanted = x.data, factors.data, factors.requires_grad

    def backward(g: Array) -> list[Array | None]:
        return [samples.scale(g, by), samples.dots(data, g) if wanted else None]

    return record(samples.scale(data, by), [x, factors], backward)


def divide(values: Array, divisors: Tensor) -> Tensor:
    """Constant `values` over `divisors`; 0, with gradient 0, where a divisor is 0."""
    by = divisors.data
    found = samples.quotient(values, by)
    return record(found, [divisors], lambda g: [_divisor_gradient(g, found, by)])


@fused
def _divisor_gradient(g: Array, quotients: Array, divisors: Array) -> Array:
    return -samples.quotient(g * quotients, divisors)


class Rescale(Module):
    """x / r, where r is the root mean square of the whole batch, or its running average.

    It undoes the shrinking of a ReSPro block's output, about 8 times a layer. In training r is the
    batch's own, and gradients flow through it. In evaluation it is `running_rms`, which is 1 until
    the first batch overwrites it, and then follows with `momentum`. There is no epsilon, since r
    may be as small as 1e-23; an all-zero batch gives zeros and leaves `running_rms` alone.
    """

    def __init__(self, momentum: float = 0.1) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"Rescale's momentum must be from 0 to 1, not {momentum}")
        self.momentum = float(momentum)
        self.running_rms = Buffer(np.ones(()), keeps_dtype=True)
        self.num_batches_tracked = Buffer(np.zeros((), np.int64))

    def forward(self, x: Tensor) -> Tensor:
        return _rescale(x, self)

    def scale(self, z: Tensor, factors: Tensor) -> Tensor:
        """The layer applied to z times a factor for each sample, which float32 need not hold."""
        if not self.training or self.statistics_frozen:
            inverse = samples.reciprocal(self.running_rms.to(z.device).data)
            return scale(z, factors * Tensor(inverse))
        factors, rms = _over_batch_rms(factors, sample_norms(z), math.prod(z.shape[1:]))
        running, seen = self.running_rms, self.num_batches_tracked
        tracked = _track(rms, running.data, seen.data, self.momentum)
        running.data, seen.data = map(as_array, tracked)
        return scale(z, factors)


@traced_as(lambda x, layer: x.then(ScaleShift(np.array([1 / layer.running_rms.item()]))))
def _rescale(x: Tensor, layer: Rescale) -> Tensor:
    x = x.to(layer.device)
    return layer.scale(x, Tensor(array_module(x.data).ones(len(x))))


def _over_batch_rms(factors: Tensor, norms: Tensor, width: int) -> tuple[Tensor, Array]:
    """factors / r, and r: the root mean square of the global batch, once times its factors.

    `norms` are those of the samples without their factors, and each has `width` numbers.
    """
    step, own = current_step(), norms.data
    size = float(max(step.samples(len(own)) * width, 1))
    lengths = multiply(own, factors.data)
    pivot = step.sum(total(lengths, (0,)))  # Dividing by it keeps the squares in range.
    squares = step.sum(total(_squared_fractions(lengths, pivot), (0,)))
    rms = _root_mean(pivot, squares, size)
    scaled = samples.quotient(factors.data, rms)

    def backward(g: Array) -> tuple[Array, Array]:
        along = step.sum(total(multiply(g, scaled), (0,)))
        return _gradients(g, along, own, scaled, rms, size)

    return record(scaled, [factors, norms], backward), rms.reshape(())


@fused
def _squared_fractions(lengths: Array, pivot: Array) -> Array:
    fractions = samples.quotient(lengths, pivot)
    return fractions * fractions


@fused
def _root_mean(pivot: Array, squares: Array, size: float) -> Array:
    return pivot * ufuncs(pivot).sqrt(squares / size)


@fused
def _gradients(
    g: Array, along: Array, norms: Array, scaled: Array, rms: Array, size: float
) -> tuple[Array, Array]:
    """Those for the factors and the norms. `along` is the whole batch's sum of g·scaled."""
    through_rms = along / size * (norms * scaled)
    return samples.quotient(g - through_rms * norms, rms), -through_rms * scaled


@fused
def _track(rms: Array, running: Array, seen: Array, momentum: float) -> tuple[Array, Array]:
    """The running average and its count. `where` stands for `if`, so a GPU is not waited for."""
    where, counts = ufuncs(rms).where, rms > 0.0
    average = where(seen.astype(rms.dtype) > 0.0, running + (rms - running) * momentum, rms)
    return where(counts, average, running), seen + counts


class ReSPro(Module):
    """Spherical reflection, scaling and projection, with a sphere of radius `alpha`.

    With `alpha=None` the radius is the product of the `gain()` of the linear layers since the
    previous ReSPro, and gradients flow through it. An α of 0 counts as 1.

    A ReSPro works together with the layers around it: see `Sequential`. Called alone it is a block
    of one, y = x / (α‖x‖/2 + ‖x‖² / (2α)).
    """

    def __init__(self, alpha: float | None = None) -> None:
        if alpha is not None and not 0 <= alpha < math.inf:
            raise ValueError(f"ReSPro's alpha must be a positive number or None, not {alpha}")
        self.alpha = None if alpha is None else float(alpha)

    def forward(self, x: Tensor) -> Tensor:
        return ReSProBlock([self])(x)


class ReSProBlock:
    """Linear layers and ReSPros, and perhaps a last `Rescale`, that share one denominator."""

    def __init__(self, layers: Sequence[Module]) -> None:
        last = layers[-1] if layers else None
        self.rescale = last if acts_as(last, Rescale) else None
        self.layers = layers if self.rescale is None else layers[:-1]

    def __call__(self, x: Tensor) -> Tensor:
        return _apply_block(x, self)

    def run(self, x: Tensor) -> Tensor:
        """The block on a batch that has data."""
        z, start = x, sample_norms(x)
        unit = constant(1, len(x), start.data)  # The numerator is unit · z.
        terms: list[_Term] = []
        restarts = self._restarts()
        for place, (layer, alpha) in enumerate(self._alphas()):
            if alpha is None:
                z = layer(z)
                continue
            norms = sample_norms(z)
            terms.append(_Term(norms, unit, alpha))
            if place in restarts:
                inverse, unit = _restarted(norms.data, unit)
                z = scale(z, Tensor(inverse))
        alphas = [term.alpha for term in terms]
        # This refuses an α that is too small. A learned one would have to be fetched from a GPU.
        _weights(itertools.takewhile(lambda alpha: not isinstance(alpha, Tensor), alphas))
        factors = divide(unit, _denominator(start, terms))
        may_look = z.device == "cpu" or current_step().key is None  # A step never waits for a GPU.
        if may_look and restarts:
            _check_range(unit, start.data)
        if self.rescale is not None:
            return self.rescale.scale(z, factors)
        factors = factors * math.prod(2 / _nonzero(alpha) for alpha in alphas)
        if may_look:
            _warn_if_vanished(samples.norms(z.data), factors.data, z.shape[1:], z.dtype)
        return scale(z, factors)

    def lower(self, shape: Shape) -> list[Primitive]:
        """The block as one primitive."""
        segments: list[list[Primitive]] = [[]]
        alphas = []
        with no_grad():
            for layer, alpha in self._alphas():
                if alpha is None:
                    stages = lower(layer, shape)
                    segments[-1] += stages
                    shape = chain(stages).output_shape(shape)
                else:
                    alphas.append(alpha)
                    segments.append([])
        weights, inverse_c = _weights(alphas)
        scale = inverse_c if self.rescale is None else 1 / self.rescale.running_rms.item()
        return [Block(segments, weights, scale)]

    def _alphas(self) -> Iterator[tuple[Module, Tensor | float | None]]:
        """Each layer, with its α if it is a ReSPro."""
        since: list[Module] = []
        for layer in self.layers:
            if not isinstance(layer, ReSPro):
                since.append(layer)
                yield layer, None
                continue
            yield layer, total_gain(since) if layer.alpha is None else layer.alpha
            since = []

    def _restarts(self) -> list[int]:
        """The ReSPros at which z returns to norm 1. No layer after them may add a constant."""
        places = [place for place, layer in enumerate(self.layers) if isinstance(layer, ReSPro)]
        if len(places) <= RANGE_DEPTH:
            return []
        scalable = list(itertools.takewhile(_homogeneous, reversed(self.layers)))
        first = len(self.layers) - len(scalable)
        return [place for place in places[RANGE_DEPTH::RANGE_DEPTH] if place >= first]


@traced_as(lambda x, block: x.then(*block.lower(x.sample_shape)))
def _apply_block(x: Tensor, block: ReSProBlock) -> Tensor:
    return block.run(x)


class _Term(NamedTuple):
    """What one ReSPro sees: each sample's numerator has the norm unit · norms."""

    norms: Tensor
    unit: Array
    alpha: Tensor | float


def _denominator(start: Tensor, terms: Sequence[_Term]) -> Tensor:
    """o / c after all ReSPros. It is one op, since each would cost more than its arithmetic."""
    o, xp, saved = start.data, array_module(start.data), []
    inverse_c = constant(1, len(o), o)
    for norms, unit, given in terms:
        alpha = given.data if isinstance(given, Tensor) else xp.full((), given, o.dtype)
        o, inverse_c, weight = _respro(o, inverse_c, unit, norms.data, alpha)
        saved.append((unit, norms.data, weight, alpha))

    def backward(g: Array) -> list[Array]:
        later = constant(0, len(g), g)
        gradients: list[Array] = []
        for arrays in reversed(saved):
            to_norms, to_alpha, later = _respro_gradients(g, later, *arrays)
            gradients += [to_alpha, to_norms]
        return [g, *reversed(gradients)]

    return record(o, [start, *(each for t in terms for each in (t.norms, t.alpha))], backward)


@fused
def _restarted(norms: Array, unit: Array) -> tuple[Array, Array]:
    """The factors that give z the norm 1, and the unit that then keeps the numerator as it is."""
    lengths = norms + (norms == 0.0)
    return 1.0 / lengths, unit * lengths


@fused
def _respro(
    o: Array, inverse_c: Array, unit: Array, norms: Array, alpha: Array
) -> tuple[Array, Array, Array]:
    """Equation 5: o / c and 1 / c after a ReSPro, and its weight 1 / (2αc)."""
    alpha = alpha + (alpha == 0.0)
    inverse_c = inverse_c * 2.0 / alpha
    length, weight = unit * norms, inverse_c / (alpha * 2.0)
    return o + length * length * weight, inverse_c, weight


@fused
def _respro_gradients(
    g: Array, later: Array, unit: Array, norms: Array, weight: Array, alpha: Array
) -> tuple[Array, Array, Array]:
    """Those for the norms and for α, which divides its own term twice, and each later one once.

    `later` is g times the sum of the later terms; the last result adds this one to it.
    """
    length = unit * norms
    own = g * (length * length * weight)
    to_alpha = -(own * 2.0 + later) / (alpha + (alpha == 0.0))
    return g * (length * weight * unit) * 2.0, to_alpha, later + own


def _nonzero(alpha: Tensor | float) -> Tensor | float:
    """An α of 0 counts as 1."""
    return alpha + (alpha == 0)


def _weights(alphas: Iterable[Tensor | float]) -> tuple[list[float], float]:
    """Each ReSPro's 1 / (2αc), the factor of ‖z‖² in o / c; and the last 1 / c."""
    weights, inverse_c = [], 1.0
    for alpha in map(float, map(_nonzero, alphas)):
        inverse_c *= 2 / alpha
        weights.append(inverse_c / (2 * alpha))
        if weights[-1] > _MOST_WEIGHT:
            raise ValueError(
                f"ReSPro's alpha of {alpha:g} is too small for a block of this depth: its "
                "denominator overflows float64. Use a larger alpha, or None for the automatic one"
            )
    return weights, inverse_c


def _homogeneous(layer: Module) -> bool:
    """Whether f(s·z) = s·f(z) is certain: library layers without a vector, such as a bias."""
    ours = all(map(is_stock, layer.modules()))
    return ours and all(tensor.ndim > 1 for _, tensor in layer._state())


def total_gain(layers: Sequence[Module]) -> Tensor | float:
    """The product of the layers' factors in the automatic α."""
    gains = (hook(layer, "gain")() for layer in layers)
    # A product with 1 would cost a GPU a launch in each pass.
    factors = [each for each in gains if isinstance(each, Tensor) or each != 1]
    return functools.reduce(operator.mul, factors) if factors else 1.0


@replaceable
def _check_range(unit: np.ndarray, start: np.ndarray) -> None:
    """Refuse numerators that have shrunk out of range, from inputs of the norms `start`."""
    if start.any() and unit.max() < _LEAST_UNIT:
        raise ValueError(
            "this ReSPro block is too deep: its numerator shrinks out of float64's range, "
            "which takes about 1,100 layers. Split it into several blocks"
        )


@replaceable
def _warn_if_vanished(norms: np.ndarray, factors: np.ndarray, shape: Shape, dtype: type) -> None:
    """Warn if a block's numerators, times their factors, are too small for `dtype` to hold."""
    if norms.any() and (norms * factors).max() < np.finfo(dtype).tiny * math.sqrt(math.prod(shape)):
        warnings.warn(
            f"this ReSPro block's output underflows {np.dtype(dtype)}, so nothing can be learned "
            "from it: end the block with Rescale()",
            RuntimeWarning,
            stacklevel=3,
        )

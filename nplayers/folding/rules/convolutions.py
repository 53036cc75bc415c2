"""The algebra of convolutions: the one kernel that is the sum, or the composition, of two.

So branches and over-wide stacks, which help training, cost nothing at inference. The first is the
re-parameterization of RepVGG (Ding et al., 2021).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nplayers.artifact.precision import LARGE_TERM, is_large, largest
from nplayers.autograd.backend import Array, Shape
from nplayers.runtime import (
    Add,
    AveragePool,
    Convolution,
    Dense,
    Primitive,
    ScaleShift,
    ShapeError,
)
from nplayers.runtime.graph import chain
from nplayers.runtime.primitive import Stages

from .. import cost
from ..rewriting import Value, apply

# A sum of more terms than this is not searched as a whole, which keeps a long one cheap to fold.
_MOST_TERMS = 32
# Times are compared at one middling batch, so that a model merges alike whatever it is tuned for.
_BATCH = 8


class Taps(NamedTuple):
    """A convolution's fields. With no spatial axes it is a dense layer.

    An *outline* has the right sizes and no numbers, so it tells a cost with nothing allocated.
    """

    weight: Array
    bias: Array
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1

    @classmethod
    def identity(cls, shape: Shape) -> Taps:
        """What changes nothing."""
        ones, zeros = (1,) * len(shape[1:]), (0,) * len(shape[1:])
        return cls(np.ones((shape[0], 1, *ones)), np.zeros(shape[0]), ones, zeros, ones, shape[0])

    @classmethod
    def of(cls, stage: Primitive, shape: Shape) -> Taps | None:
        """`stage` as a convolution, if it is one."""
        match stage:
            case Convolution(weight=weight, bias=bias):
                bias = np.zeros(len(weight)) if bias is None else bias
                return cls(weight, bias, stage.stride, stage.padding, stage.dilation, stage.groups)
            case Dense(weight=weight, bias=bias) if len(shape) == 1:
                return cls(weight, np.zeros(len(weight)) if bias is None else bias, (), (), ())
            case ScaleShift(scale=scale, bias=bias):
                same = cls.identity(shape)
                bias = same.bias + (0 if bias is None else bias)
                return same._replace(weight=(same.weight.T * scale).T, bias=bias)
            case AveragePool(ceil_mode=False) if stage.count_include_pad or not any(stage.padding):
                mean = np.float64(1 / math.prod(stage.kernel_size))
                weight = np.broadcast_to(mean, (shape[0], 1, *stage.kernel_size))
                same = cls.identity(shape)
                return same._replace(weight=weight, stride=stage.stride, padding=stage.padding)
        return None

    def primitive(self) -> Primitive:
        """The layer."""
        bias = self.bias if self.bias.any() else None
        return (
            Convolution(self.weight, bias, *self[2:]) if self.stride else Dense(self.weight, bias)
        )

    def outline_beside(self, other: Taps) -> Taps:
        """The outline of the sum with another of the same stride."""
        places = list(map(np.union1d, self._places(), other._places()))
        return self._outline(other, places, self.stride)

    def beside(self, other: Taps) -> Taps:
        """The sum with another of the same stride."""
        outline = self.outline_beside(other)
        weight = np.zeros(outline.weight.shape)
        for part in (self, other):
            weight[outline._index(part._places())] += part._regrouped(outline.groups)
        return outline._replace(weight=weight, bias=self.bias + other.bias)

    def commutes_with_padding_of(self, later: Taps) -> bool:
        """Whether this, run on beyond its output's edge, gives the zeros that `later` pads with."""
        axes = zip(later.padding, self.weight.shape[2:], self.stride, strict=True)
        padded = [(taps, stride) for padding, taps, stride in axes if padding]
        return not padded or (set(padded) == {(1, 1)} and not self.bias.any())

    def outline_then(self, later: Taps) -> Taps:
        """The outline of this followed by another."""
        axes = zip(self._places(), later._places(), self.stride, strict=True)
        places = [np.unique(np.add.outer(own, theirs * step)) for own, theirs, step in axes]
        return self._outline(later, places, tuple(np.multiply(self.stride, later.stride).tolist()))

    def then(self, later: Taps) -> Taps:
        """This followed by another."""
        outline = self.outline_then(later)
        groups, kernel = outline.groups, self.weight.shape[2:]
        inner, outer = self._regrouped(groups), later._regrouped(groups)
        inner = inner.reshape(groups, len(inner) // groups, -1)
        outer = outer.reshape(groups, -1, *outer.shape[1:])
        weight, bias = np.zeros(outline.weight.shape), later.bias
        for tap in np.ndindex(outer.shape[3:]):
            axes = zip(self._places(), later._places(), tap, self.stride, strict=True)
            places = [own + theirs[at] * step for own, theirs, at, step in axes]
            mix = outer[(..., *tap)]
            weight[outline._index(places)] += (mix @ inner).reshape(*weight.shape[:2], *kernel)
            bias = bias + (mix @ self.bias.reshape(groups, -1, 1)).reshape(-1)
        return outline._replace(weight=weight, bias=bias)

    def _places(self) -> list[Array]:
        """For each axis, the inputs that the first output reads."""
        axes = zip(self.weight.shape[2:], self.dilation, self.padding, strict=True)
        return [np.arange(taps) * dilation - padding for taps, dilation, padding in axes]

    def _outline(self, last: Taps, places: list[Array], stride: Shape) -> Taps:
        """The smallest kernel from this one's inputs to `last`'s outputs that reads `places`."""
        groups = math.gcd(self.groups, last.groups)
        dilation = tuple(math.gcd(*np.diff(each).tolist()) or 1 for each in places)
        kernel = [np.ptp(each) // step + 1 for each, step in zip(places, dilation, strict=True)]
        sizes = len(last.weight), self.weight.shape[1] * self.groups // groups, *kernel
        padding = tuple(-int(each[0]) for each in places)
        return Taps(np.broadcast_to(0.0, sizes), np.zeros(0), stride, padding, dilation, groups)

    def _index(self, places: list[Array]) -> tuple[slice | Array, ...]:
        """The part of the weight that reads `places`."""
        axes = zip(places, self.padding, self.dilation, strict=True)
        taps = np.ix_(*((each + padding) // step for each, padding, step in axes))
        return slice(None), slice(None), *taps

    def _regrouped(self, groups: int) -> Array:
        """The same weight for fewer groups, with zeros between the channels that were apart."""
        joined, (outputs, inputs, *kernel) = self.groups // groups, self.weight.shape
        parts = self.weight.reshape(groups, joined, -1, 1, inputs * math.prod(kernel))
        return (parts * np.eye(joined)[:, None, :, None]).reshape(outputs, joined * inputs, *kernel)


def merge_branches(value: Value) -> Value | None:
    """The terms of a sum that are convolutions, means, scales or copies of one value."""
    if not isinstance(value.primitive, Add):
        return None
    terms, opened = _terms(value)
    hosts = [(t, t.absorbable) for t in terms if isinstance(t.absorbable, Convolution | Dense)]
    # The largest kernel is the likeliest to hold the others.
    for host, own in sorted(hosts, key=lambda each: -each[1].weight.size):
        source, rest = host.source, list[Value | None]()
        merged: Primitive = own
        for term in terms:
            fits = term is not host and host.shape == term.shape
            both = _beside(merged, term, source) if fits else None
            rest.append(None if both or term is host else term)
            merged = both or merged
        if merged is not own:
            layer, others = apply(merged, source), _sum_of(value, opened, iter(rest))
            return layer if others is None else apply(Add(), layer, others)
    return None


def merge_stack(value: Value) -> Value | None:
    """A convolution of a convolution, or a dense layer of a dense layer."""
    if not isinstance(last := value.changeable, Convolution | Dense):
        return None
    if not isinstance(first := value.source.absorbable, type(last)):
        return None
    start = value.source.source
    inner, outer = Taps.of(first, start.shape), Taps.of(last, value.source.shape)
    if inner is None or outer is None or not inner.commutes_with_padding_of(outer):
        return None
    if is_large(inner.bias, largest(outer.weight) * value.later_gain):
        return None
    outline = inner.outline_then(outer)
    if not _improves(outline, [[first, last]], start.shape, value.shape):
        return None
    return apply(inner.then(outer).primitive(), start)


def _terms(total: Value) -> tuple[list[Value], set[Value]]:
    """What a sum adds up, from left to right, and the sums in it that were opened."""
    terms, opened, waiting = list[Value](), set[Value](), list(reversed(total.inputs))
    while waiting:
        term = waiting.pop()
        if isinstance(term.absorbable, Add) and len(terms) + len(waiting) < _MOST_TERMS:
            opened.add(term)
            waiting += reversed(term.inputs)
        else:
            terms.append(term)
    return terms, opened


def _sum_of(total: Value, opened: set[Value], terms: Iterator[Value | None]) -> Value | None:
    """The sum of the terms that are left, in its brackets, so that large ones still cancel."""
    parts = (
        _sum_of(each, opened, terms) if each in opened else next(terms) for each in total.inputs
    )
    left = [part for part in parts if part is not None]
    return apply(Add(), *left) if len(left) > 1 else next(iter(left), None)


def _beside(layer: Primitive, term: Value, source: Value) -> Primitive | None:
    """`layer` plus `term`, if that is one cheaper layer over `source`, and neither drowns."""
    shape = source.shape
    taps: Taps | None
    if term is source:
        branch, taps = [], Taps.identity(shape)
    elif (step := term.absorbable) is not None and term.inputs == (source,):
        branch, taps = [step], Taps.of(step, shape)
    else:
        return None
    own = Taps.of(layer, shape)
    if own is None or taps is None or own.stride != taps.stride:
        return None
    if any(is_large(each.bias) or largest(each.weight) > LARGE_TERM for each in (own, taps)):
        return None
    if not _improves(own.outline_beside(taps), [[layer], branch], shape, term.shape):
        return None
    return own.beside(taps).primitive()


def _improves(outline: Taps, parts: Sequence[Stages], shape: Shape, after: Shape) -> bool:
    """Whether one layer of this outline gives the parts' shape, with no more work or time."""
    layer = outline.primitive()
    try:
        if layer.output_shape(shape) != after:
            return False
    except ShapeError:
        return False
    seconds = sum(cost.seconds(part, shape, _BATCH) for part in parts)
    multiply_adds = sum(chain(part).total_multiply_adds(shape) for part in parts)
    return layer.multiply_adds(shape) <= multiply_adds and (
        cost.seconds([layer], shape, _BATCH) <= seconds
    )

"""The algebra of convolutions: the one kernel that is the sum, or the composition, of two."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.runtime import AveragePool, Convolution, Dense, Primitive, ScaleShift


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
                share = np.float64(1 / math.prod(stage.kernel_size))
                weight = np.broadcast_to(share, (shape[0], 1, *stage.kernel_size))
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

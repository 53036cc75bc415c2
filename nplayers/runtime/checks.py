"""Checks of shapes, numbers and arrays, whether a user or a file gave them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape


class ShapeError(ValueError):
    """A sample's shape does not suit a layer or a primitive."""

    def __init__(self, who: str, shape: Shape, expected: str) -> None:
        self.shape, self.expected = shape, expected
        super().__init__(self.told_of(who))

    def told_of(self, who: str, batch: int | str = "N") -> str:
        """The message, for the layer `who` and a batch of that size."""
        given = f"({', '.join(map(str, (batch, *self.shape)))})" if self.shape else f"({batch},)"
        return f"{who} got shape {given}, but expects {self.expected}"


def as_shape(values: Any, name: str, least: int = 1) -> Shape:
    """`values` as a tuple of Python integers, none below `least`."""
    shape = tuple(values)
    if any(isinstance(n, bool) or not isinstance(n, int | np.integer) or n < least for n in shape):
        raise ValueError(f"{name} must be whole numbers of at least {least}, not {shape}")
    if max(shape, default=0) >= 2**31:
        raise ValueError(f"{name} must be below 2**31, not {shape}")
    return tuple(int(n) for n in shape)


def as_number(value: Any, name: str, finite: bool = True) -> float:
    """`value` as a Python float."""
    if not isinstance(value, numbers.Real) or (finite and not math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def check_array(
    array: Array, name: str, shape: Sequence[int | None], optional: bool = False
) -> None:
    """Insist on floats of a shape, in which None is any size but 0."""
    if array is None and optional:
        return
    if not is_array(array) or array.dtype.kind != "f":
        raise ValueError(f"{name} must be an array of floats, not {type(array).__name__}")
    if len(shape) != array.ndim or any(
        size == 0 or wanted not in (None, size)
        for wanted, size in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {array.shape}, expected ({wanted})")


def check_rank(who: str, shape: Shape, rank: int) -> None:
    """Insist on samples of `rank` axes."""
    if len(shape) != rank:
        raise ShapeError(who, shape, f"{rank} axes after the batch")


def check_features(who: str, shape: Shape, count: int) -> None:
    """Insist on `count` numbers along the last axis."""
    if shape[-1:] != (count,):
        raise ShapeError(who, shape, f"(N, ..., {count})")


def check_channels(who: str, shape: Shape, count: int) -> Shape:
    """`shape`, if `count` numbers are one for all of its channels or one for each."""
    if count != 1 and shape[:1] != (count,):
        raise ShapeError(who, shape, f"(N, {count}, ...)")
    return shape


def check_image(who: str, shape: Shape, rank: int, depth: int | None) -> None:
    """Insist on `rank` spatial axes after `depth` channels, or with None any number of them."""
    if len(shape) != rank + 1 or depth not in (None, shape[0]):
        names = {1: "L", 2: "H, W", 3: "D, H, W"}.get(rank, f"{rank} sizes")
        raise ShapeError(who, shape, f"(N, {depth or 'C'}, {names})")


def broadcast(who: str, *shapes: Shape) -> Shape:
    """The shape that samples of one rank broadcast to."""
    if len(set(map(len, shapes))) > 1 or any(
        len({*sizes, 1}) > 2 for sizes in zip(*shapes, strict=True)
    ):
        raise ValueError(f"{who} cannot combine samples of shapes {', '.join(map(str, shapes))}")
    return tuple(map(max, zip(*shapes, strict=True)))


def is_array(value: Any) -> bool:
    """Whether `value` is an array, on any device."""
    return hasattr(value, "strides") and not isinstance(value, np.generic)

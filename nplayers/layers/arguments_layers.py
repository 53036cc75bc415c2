"""Checks of the layers' arguments."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.runtime.checks import as_shape

Size: TypeAlias = int | Sequence[int]
"""One number for all spatial axes, or one for each."""


class PerAxis(tuple[Any, ...]):
    """A `Size` with a number for each axis, which is shown as one number where they all agree."""

    __slots__ = ()


def count(value: Any, name: str) -> int:
    """A whole number of at least 1."""
    return as_shape([value], name)[0]


def per_axis(value: Any, rank: int, name: str, least: int = 1) -> Shape:
    """A `Size` as a tuple of `rank` numbers."""
    values = as_shape([value] * rank if np.ndim(value) == 0 else value, name, least)
    if len(values) != rank:
        raise ValueError(f"{name} must be one number or {rank}, not {values}")
    return PerAxis(values)


def algorithm_name(value: str) -> str:
    """A valid `algorithm`."""
    if value not in ("auto", "toeplitz"):
        raise ValueError(f'algorithm must be "auto" or "toeplitz", not {value!r}')
    return value

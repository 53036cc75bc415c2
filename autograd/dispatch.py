"""Functions of arrays for which an engine may have a faster kernel.

Each is complete as it stands, and is the reference for its replacements in `kernels/compiled/`
and `kernels/cuda/`. Those here are the arithmetic of tensors and of the tape.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from .backend import Array, Shape, array_module

_Function = TypeVar("_Function", bound=Callable[..., Any])

REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Each takes the arguments of the function that it replaces, and may return NotImplemented."""
DEVICE_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The same, for a first argument that is on a GPU."""


def replaceable(function: _Function) -> _Function:
    """Mark a function whose replacement, if it has one, is tried first."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        replacement = REPLACEMENTS.get(call)
        if replacement and arguments and type(arguments[0]) is np.ndarray:
            result = replacement(*arguments, **options)  # The usual case is spared two calls.
        else:
            result = try_replacement(call, *arguments, **options)
        return function(*arguments, **options) if result is NotImplemented else result

    return cast(_Function, call)


def try_replacement(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The result of `function`'s replacement, or NotImplemented."""
    on_host = not arguments or array_module(arguments[0]) is np
    replacement = (REPLACEMENTS if on_host else DEVICE_REPLACEMENTS).get(function)
    return NotImplemented if replacement is None else replacement(*arguments, **options)


@replaceable
def add(a: Array, b: Any) -> Array:
    """a + b. Every sum of two tensors or of two gradients is made here."""
    return a + b


@replaceable
def multiply(a: Array, b: Any) -> Array:
    """a · b, likewise."""
    return a * b


@replaceable
def total(a: Array, axes: Shape) -> Array:
    """The sums over `axes`, which stay."""
    return a.sum(axis=axes, keepdims=True)

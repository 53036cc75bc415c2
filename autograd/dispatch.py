"""Functions of arrays for which an engine may have a faster kernel.

Each is complete as it stands, and is the reference for its replacements in `kernels/compiled/`
and `kernels/cuda/`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from .backend import array_module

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
        if (
            replacement and arguments and type(arguments[0]) is np.ndarray
        ):  # The usual case, inline.
            result = replacement(*arguments, **options)
        else:
            result = try_replacement(call, *arguments, **options)
        return function(*arguments, **options) if result is NotImplemented else result

    return cast(_Function, call)


def try_replacement(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The result of `function`'s replacement, or NotImplemented."""
    on_host = not arguments or array_module(arguments[0]) is np
    replacement = (REPLACEMENTS if on_host else DEVICE_REPLACEMENTS).get(function)
    return NotImplemented if replacement is None else replacement(*arguments, **options)

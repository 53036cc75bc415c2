"""Layers built from their `config()`, which may come from a file that nobody vouches for."""

import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from nplayers.autograd.backend import Shape

from .module import LIBRARY, Module

_allowance: ContextVar[float] = ContextVar("allowance", default=math.inf)


def from_config(config: Mapping[str, Any], max_size: int | None = None) -> Module:
    """Build the library's layers from their `config()`, with fresh weights.

    Weights of more than `max_size` numbers in all are refused before they are allocated.
    """
    token = _allowance.set(math.inf if max_size is None else max_size)
    try:
        return _build(config)
    except RecursionError:
        raise ValueError("the layers are nested too deeply") from None
    finally:
        _allowance.reset(token)


def reserve(shape: Shape) -> Shape:
    """`shape`, for a weight that a layer is about to allocate, if `from_config` allows it."""
    left = _allowance.get() - math.prod(shape)
    if left < 0:
        raise ValueError(f"a weight of shape {shape} is larger than what was stored for the model")
    _allowance.set(left)
    return shape


def _build(config: Mapping[str, Any]) -> Module:
    arguments = dict(config)
    name = arguments.pop("type", None)
    if name not in LIBRARY:
        raise ValueError(
            f"{name} is not one of the library's layers: build the model yourself, and give it "
            "to load_checkpoint, or to a command as --model FILE.py:FUNCTION"
        )
    layers = [_build(each) for each in arguments.pop("layers", ())]
    for key, value in arguments.items():
        if isinstance(value, Mapping) and "type" in value:
            arguments[key] = _build(value)
    return LIBRARY[name](*layers, **arguments)

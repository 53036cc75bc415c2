"""Layers built from their `config()`, which may come from a file that nobody vouches for."""

import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from nplayers.autograd.backend import Shape

from .module import LIBRARY, Module, config_of
from .state import places

_allowance: ContextVar[float] = ContextVar("allowance", default=math.inf)
# A block whose parts were replaced is first built with its usual ones. This is room for them, in
# numbers: twice a ResNet-50, and still little for a hostile file to ask for.
_ROOM_FOR_REPLACED = 2**26


def from_config(config: Mapping[str, Any], max_size: int | None = None) -> Module:
    """Build the library's layers from their `config()`, with fresh weights.

    Weights of more than `max_size` numbers in all are refused before they are allocated.
    """
    token = _allowance.set(math.inf if max_size is None else max_size)
    try:
        if _has_parts(config):
            _allowance.set(_allowance.get() + _ROOM_FOR_REPLACED)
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
    parts, shared = arguments.pop("parts", {}), arguments.pop("shared", {})
    layers = [_build(each) for each in arguments.pop("layers", ())]
    for key, value in arguments.items():
        if isinstance(value, Mapping) and "type" in value:
            arguments[key] = _build(value)
    model = LIBRARY[name](*layers, **arguments)
    children = dict(model.named_children())
    for key, part in parts.items():
        if key not in children or not isinstance(part, Mapping):
            raise ValueError(
                f"this {name}'s {key} was added or removed: build the model yourself, and give it "
                "to load_checkpoint"
            )
        if part != config_of(children[key]):
            model._replace(key, _build(part))
    if shared:
        _share(model, shared)
    return model


def _has_parts(config: Any) -> bool:
    if isinstance(config, Mapping):
        return "parts" in config or any(map(_has_parts, config.values()))
    return isinstance(config, list) and any(map(_has_parts, config))


def _share(model: Module, shared: Mapping[str, str]) -> None:
    """Put the layer or the weight of each first place in its later places too."""
    found: dict[str, Any] = {path: place for path, *place in places(model)}
    for path, first in shared.items():
        (holder, name, copy), (_, _, original) = found[path], found[first]
        if _form(copy) != _form(original):
            raise ValueError(f"{path} cannot be the same as {first}, which is of another kind")
        holder._replace(name, original)


def _form(member: Any) -> Any:
    """What two places must agree in. Layers differ in their sharing until that is restored."""
    return type(member), repr(member) if isinstance(member, Module) else member.shape

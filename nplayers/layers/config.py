"""A layer's fields, which are the arguments of its constructor, kept under their own names.

That one declaration gives its `config()`, its description and the effect of assigning to a field,
and lets `from_config` build it again.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Shape
from nplayers.autograd.parameter import generator

from .arguments import PerAxis
from .state import Buffer, Stateful, not_a_parameter, places

LIBRARY: dict[str, type[Configured]] = {}
"""The library's own layers by name: all that `from_config` will ever build."""

# PyTorch's layers obey these attributes, so setting one that a layer here lacks must not pass.
_PYTORCH_OPTIONS = frozenset(
    ["track_running_stats", "return_indices", "divisor_override", "padding_mode", "threshold"]
)

_allowance: ContextVar[float] = ContextVar("allowance", default=math.inf)
# A block whose parts were replaced is first built with its usual ones. This is room for them, in
# numbers: twice a ResNet-50, and still little for a hostile file to ask for.
_ROOM_FOR_REPLACED = 2**26


_signature = functools.lru_cache(maxsize=256)(inspect.signature)


class Configured(Stateful):
    """A base of `Module`, which knows the layer's fields."""

    _built = False
    """Whether this is a library layer whose constructor has finished."""
    _built_with: Mapping[str, str] = {}
    """The children that such a constructor made, as text."""
    _watches_arguments: ClassVar[bool] = True

    def __setattr__(self, name: str, value: Any) -> None:
        """An argument of a library layer acts as if the constructor had been given it."""
        if not self._built or isinstance(value, Parameter | Buffer | Configured):
            return super().__setattr__(name, value)
        kind, own = library_class(type(self)), vars(self)
        if name in ("weight", "bias") and name in own:
            if own[name] is None and value is not None:
                raise not_a_parameter(self, name, value)
        elif name in _fields(kind):
            return self._set_argument(kind, name, value)
        elif name in _PYTORCH_OPTIONS and kind is type(self):
            raise AttributeError(f"{kind.__name__} has no option {name}, so it would be ignored")
        return super().__setattr__(name, value)

    def config(self) -> dict[str, Any]:
        """The layer's name, as `type`, and its arguments, as JSON-ready data.

        Each argument is read from the attribute of its own name. `parts` has the children that
        differ from those that the constructor made, and `shared` what stands in several places.
        """
        config = {"type": self._type_name(), **_arguments(self, type(self))}
        if self._built_with:
            made, now = self._built_with, _children(self)
            changed = [name for name in {**made, **now} if made.get(name) != now.get(name)]
            if parts := {name: _plain(getattr(self, name, None)) for name in changed}:
                config["parts"] = parts
        return config | self._sharing()

    def _set_argument(self, kind: type[Configured], name: str, value: Any) -> None:
        """Take the settings of a layer that was built with `value`, if the weights here suit it."""
        arguments = self._given_arguments(kind)
        fresh = _throwaway(kind, arguments | {name: value})
        own, wanted = _layout(self), _layout(fresh)
        if own != wanted:
            before = _layout(_throwaway(kind, arguments))
            for key in wanted | before:
                if wanted.get(key) not in (own.get(key), before.get(key)):
                    raise AttributeError(
                        f"{kind.__name__}.{name} cannot become {value!r}, since its {key} would "
                        "have to change too: build a new layer"
                    )
        # Tensors and children stay, and so does the absence of one that was set to None.
        kept = {"weight", "bias", *wanted}
        vars(self).update({key: each for key, each in vars(fresh).items() if key not in kept})

    def _given_arguments(self, kind: type[Configured]) -> dict[str, Any]:
        """The arguments with which `kind` would build this layer."""
        return _arguments(self, kind)

    def _sharing(self) -> dict[str, Any]:
        """For `config`: each later place of a layer or a weight, and its first place."""
        first: dict[int, str] = {}
        pairs = [(path, first.setdefault(id(each), path)) for path, _, _, each in places(self)]
        shared = {path: original for path, original in pairs if path != original}
        return {"shared": shared} if shared else {}

    def _replace(self, name: str, member: Any) -> None:
        """Put a layer or a tensor in the place that `_members` calls `name`."""
        setattr(self, name, member)

    def _type_name(self) -> str:
        """A user's layer that shares a name with one of the library's must not be taken for it."""
        name = type(self).__name__
        if "forward" in vars(self):
            return f"{name} with a forward of your own"
        return name if LIBRARY.get(name, type(self)) is type(self) else f"{self.__module__}.{name}"


def register(cls: type[Configured]) -> None:
    """Make `cls` one of the library's layers."""
    LIBRARY[cls.__name__] = cls
    cls.__init__ = _noting_completion(cls.__init__)  # type: ignore[method-assign]


def config_of(layer: Configured) -> dict[str, Any]:
    """`layer.config()`, also for a layer that keeps its settings or a child under that name."""
    is_method = callable(layer.config) and not isinstance(layer.config, Configured)
    return layer.config() if is_method else Configured.config(layer)


def describe(layer: Configured) -> str:
    """The layer as it would be typed, without the arguments that are at their defaults."""
    shown, config = [], config_of(layer)
    for name, argument in _fields(type(layer)).items():
        value = config.get(name, argument.default)
        if isinstance(value, list):
            same = isinstance(getattr(layer, name, None), PerAxis) and len(set(value)) == 1
            value = value[0] if same else tuple(value)
        if isinstance(child := getattr(layer, name, None), Configured):
            shown.append(f"{name}={describe(child)}")
            continue
        if argument.kind is not argument.VAR_POSITIONAL and value != argument.default:
            required = argument.default is argument.empty
            shown.append(repr(value) if required else f"{name}={value!r}")
    return f"{type(layer).__name__}({', '.join(shown)})"


def library_class(cls: type[Configured]) -> type[Any]:
    """The library's layer that a class is, or derives from."""
    return next((base for base in cls.__mro__ if LIBRARY.get(base.__name__) is base), cls)


def _fields(cls: type) -> Mapping[str, inspect.Parameter]:
    return _signature(cls).parameters


def _arguments(layer: Configured, kind: type[Configured]) -> dict[str, Any]:
    """The arguments of the constructor of `kind` that `layer` keeps under their names."""
    arguments = {}
    for name, argument in _fields(kind).items():
        value = getattr(layer, name, argument.empty)
        if value is None and isinstance(argument.default, bool):
            value = False  # A switch, such as `bias`, for a tensor that was not made.
        if value is not argument.empty:
            arguments[name] = _plain(value)
    return arguments


def _noting_completion(construct: Any) -> Any:
    """A library layer's constructor, after which its arguments are watched."""
    if construct is object.__init__ or hasattr(construct, "__wrapped__"):
        return construct

    @functools.wraps(construct)
    def __init__(self: Configured, *arguments: Any, **options: Any) -> None:
        construct(self, *arguments, **options)
        if library_class(type(self)).__init__ is __init__ and self._watches_arguments:
            if children := _children(self):
                self._built_with = children
            self._built = True

    return __init__


def _throwaway(kind: type[Configured], arguments: dict[str, Any]) -> Configured:
    """A layer that is only looked at, so its weights must not use up random numbers."""
    bits = generator().bit_generator
    state = bits.state
    try:
        return kind(**arguments)
    finally:
        bits.state = state


def _children(layer: Configured) -> dict[str, str]:
    members = vars(layer).items()
    return {name: repr(config_of(each)) for name, each in members if isinstance(each, Configured)}


def _layout(layer: Configured) -> dict[str, Any]:
    """The shapes of a layer's own tensors, and its children."""
    members = vars(layer).items()
    return {k: v.shape for k, v in members if isinstance(v, Tensor)} | _children(layer)


def _plain(value: Any) -> Any:
    if isinstance(value, Configured):
        return config_of(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Tensor):
        return True
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def build(config: Mapping[str, Any], max_size: int | None) -> Configured:
    """The work of `from_config`. The config may come from a file that nobody vouches for."""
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


def _build(config: Mapping[str, Any]) -> Configured:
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
    children = {key: each for key, each in model._members() if isinstance(each, Configured)}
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


def _share(model: Configured, shared: Mapping[str, str]) -> None:
    """Put the layer or the weight of each first place in its later places too."""
    found: dict[str, Any] = {path: place for path, *place in places(model)}
    for path, first in shared.items():
        (holder, name, copy), (_, _, original) = found[path], found[first]
        if _form(copy) != _form(original):
            raise ValueError(f"{path} cannot be the same as {first}, which is of another kind")
        holder._replace(name, original)


def _form(member: Any) -> Any:
    """What two places must agree in. Layers differ in their sharing until that is restored."""
    return type(member), repr(member) if isinstance(member, Configured) else member.shape

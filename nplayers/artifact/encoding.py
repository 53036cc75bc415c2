"""An artifact's description: primitives to and from plain data, and older files as today's."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nplayers.runtime import KINDS, Int8Weights, Primitive
from nplayers.runtime.quantized import scaled_rows, weight_names

from .hdf5 import Limits


def upgrade(tree: dict[str, Any]) -> dict[str, Any]:
    """The description in an artifact of any release, as this release would have written it.

    The first files have no record of training, and note the kind of their outputs in the report.
    """
    report = dict(tree.get("report") or {})
    record = dict(report.get("trained_on") or {})
    if report.get("outputs") and not record.get("outputs"):
        report["trained_on"] = record | {"outputs": report["outputs"]}
    return tree | {"report": report}


def encode(value: Any) -> Any:
    """Each primitive in `value` as a dictionary of its `kind` and its fields."""
    if isinstance(value, Primitive):
        if KINDS.get(getattr(value, "kind", "")) is not type(value):
            raise TypeError(
                f"{type(value).__name__} cannot be saved, as a file holds no code: "
                "lower to the primitives of nplayers.runtime"
            )
        fields = {name: encode(each) for name, each in value.values().items()}
        if isinstance(value, Int8Weights):
            fields["layer"] |= value.integers
        return {"kind": value.kind, **fields}
    return [encode(each) for each in value] if isinstance(value, list | tuple) else value


def decode(value: Any) -> Any:
    """The inverse of `encode`. Each primitive checks its own fields."""
    if isinstance(value, dict):
        kind = _kind(value)
        if kind is Int8Weights:
            value = value | {"layer": _with_float_weights(dict(value["layer"]), value["scales"])}
        return kind(**{name: decode(each) for name, each in value.items() if name != "kind"})
    return [decode(each) for each in value] if isinstance(value, list) else value


def format_version(encoded: Any) -> int:
    """The lowest version of the format that can hold the encoded primitives."""
    return max((kind.version for kind, _ in _census(encoded)), default=1)


def check_size(encoded: Any, limits: Limits) -> None:
    """Refuse too many or too deeply nested primitives, before any is built."""
    census = list(_census(encoded))
    if any(kind.version > 1 for kind, _ in census):  # Version 1 has no such limits.
        limits.check("max_nodes", len(census), "nodes")
        limits.check("max_nesting", max(depth for _, depth in census), "levels of nesting")


def _with_float_weights(layer: dict[str, Any], scales: list[Any]) -> dict[str, Any]:
    for name, scale in zip(weight_names(_kind(layer)), scales, strict=True):
        if (
            getattr(layer[name], "dtype", None) != "int8"
            or np.shape(scale) != layer[name].shape[:1]
        ):
            raise ValueError(f"{name} must be an array of int8, with a scale for each of its rows")
        layer[name] = scaled_rows(layer[name], scale)
    return layer


def _census(encoded: Any) -> Iterator[tuple[type[Primitive], int]]:
    """Each primitive's class, and its depth: 1 if it lies in no other."""
    waiting = [(encoded, 0)]
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict):
            yield _kind(value), depth + 1
            value, depth = list(value.values()), depth + 1
        if isinstance(value, list):
            waiting += [(each, depth) for each in value if isinstance(each, list | dict)]


def _kind(fields: dict[str, Any]) -> type[Primitive]:
    if (kind := fields.get("kind")) not in KINDS:
        raise ValueError(f"{kind!r} is not a kind of stage that this release knows")
    return KINDS[kind]

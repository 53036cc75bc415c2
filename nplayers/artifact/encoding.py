"""An artifact's description: primitives to and from plain data, and older files as today's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nplayers.runtime import KINDS, Graph, Int8Weights, Primitive
from nplayers.runtime.primitive import is_array
from nplayers.runtime.quantized import scaled_rows, weight_names
from nplayers.runtime.sharing import Pool, is_weight

from .hdf5 import SHARING_VERSION, Limits


def upgrade(tree: dict[str, Any]) -> dict[str, Any]:
    """The description in an artifact of any release, as this release would have written it.

    The first files have no record of training, and note the kind of their outputs in the report.
    """
    report = dict(tree.get("report") or {})
    record = dict(report.get("trained_on") or {})
    if report.get("outputs") and not record.get("outputs"):
        report["trained_on"] = record | {"outputs": report["outputs"]}
    return tree | {"report": report}


def encode(value: Any, pool: Pool | None = None) -> Any:
    """Each primitive in `value` as a dictionary of its `kind` and its fields.

    Arrays that are equal come out as one.
    """
    pool = pool or Pool()
    if isinstance(value, Primitive):
        if KINDS.get(getattr(value, "kind", "")) is not type(value):
            raise TypeError(
                f"{type(value).__name__} cannot be saved, as a file holds no code: "
                "lower to the primitives of nplayers.runtime"
            )
        fields = {name: encode(each, pool) for name, each in value.values().items()}
        if isinstance(value, Int8Weights):
            fields["layer"] |= {name: pool.array(each) for name, each in value.integers.items()}
        return {"kind": value.kind, **fields}
    if isinstance(value, list | tuple):
        return [encode(each, pool) for each in value]
    return pool.array(value) if is_array(value) else value


def decode(value: Any, pool: Pool | None = None) -> Any:
    """The inverse of `encode`. Each primitive checks its own fields, and equal ones become one."""
    pool = pool or Pool()
    if isinstance(value, dict):
        kind = _kind(value)
        if kind is Int8Weights:
            value = value | {"layer": _with_float_weights(dict(value["layer"]), value["scales"])}
        made = kind(**{name: decode(each, pool) for name, each in value.items() if name != "kind"})
        return made if isinstance(made, Graph) else pool.primitive(made)
    return [decode(each, pool) for each in value] if isinstance(value, list) else value


def format_version(encoded: Any, forms: Mapping[str, Any] | None = None) -> int:
    """The lowest version of the format that can hold the encoded primitives, each weight once.

    `forms` are those of other targets, which came with the sharing of weights.
    """
    census = list(_census([encoded, *(forms or {}).values()]))
    arrays = [each for _, _, fields in census for each in fields.values() if is_array(each)]
    uses = Counter(map(id, arrays))
    shares = bool(forms) or any(uses[id(each)] > 1 and is_weight(each) for each in arrays)
    return max([SHARING_VERSION if shares else 1, *(kind.version for kind, _, _ in census)])


def check_size(encoded: Any, limits: Limits) -> None:
    """Refuse too many or too deeply nested primitives, before any is built."""
    census = list(_census(encoded))
    if any(kind.version > 1 for kind, _, _ in census):  # Version 1 has no such limits.
        limits.check("max_nodes", len(census), "nodes")
        limits.check("max_nesting", max(depth for _, depth, _ in census), "levels of nesting")


def _with_float_weights(layer: dict[str, Any], scales: list[Any]) -> dict[str, Any]:
    for name, scale in zip(weight_names(_kind(layer)), scales, strict=True):
        if (
            getattr(layer[name], "dtype", None) != "int8"
            or np.shape(scale) != layer[name].shape[:1]
        ):
            raise ValueError(f"{name} must be an array of int8, with a scale for each of its rows")
        layer[name] = scaled_rows(layer[name], scale)
    return layer


def _census(encoded: Any) -> Iterator[tuple[type[Primitive], int, dict[str, Any]]]:
    """Each primitive's class, its depth, which is 1 if it lies in no other, and its fields."""
    waiting = [(encoded, 0)]
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict):
            yield _kind(value), depth + 1, value
            value, depth = list(value.values()), depth + 1
        if isinstance(value, list):
            waiting += [(each, depth) for each in value if isinstance(each, list | dict)]


def _kind(fields: dict[str, Any]) -> type[Primitive]:
    if (kind := fields.get("kind")) not in KINDS:
        raise ValueError(f"{kind!r} is not a kind of stage that this release knows")
    return KINDS[kind]

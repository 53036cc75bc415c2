"""Primitives to and from the plain data that a file holds."""

from typing import Any

from .affine import Dense, ScaleShift
from .block import Block, Collapsed
from .convolution import Convolution, TensorConvolution, TransposedConvolution
from .pointwise import Binarize, Clip, Rectifier
from .pooling import AveragePool, MaxPool
from .primitive import Primitive
from .shaping import Reshape, Transpose
from .skip import Skip

KINDS: dict[str, type[Primitive]] = {
    each.kind: each
    for each in (
        *(Convolution, TransposedConvolution, TensorConvolution, AveragePool, MaxPool),
        *(Dense, ScaleShift, Rectifier, Clip, Binarize, Reshape, Transpose),
        *(Skip, Block, Collapsed),
    )
}


def encode(value: Any) -> Any:
    """Each primitive in `value` as a dictionary of its `kind` and its fields."""
    if isinstance(value, Primitive):
        if KINDS.get(getattr(value, "kind", "")) is not type(value):
            raise TypeError(
                f"{type(value).__name__} cannot be saved, as a file holds no code: "
                "lower to the primitives of nplayers.runtime"
            )
        return {"kind": value.kind, **{name: encode(v) for name, v in value.values().items()}}
    return [encode(each) for each in value] if isinstance(value, list | tuple) else value


def decode(value: Any) -> Any:
    """The inverse of `encode`. Each primitive checks its own fields."""
    if isinstance(value, dict):
        fields = {name: decode(each) for name, each in value.items()}
        kind = fields.pop("kind", None)
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is not a kind of stage that this release knows")
        return KINDS[kind](**fields)
    return [decode(each) for each in value] if isinstance(value, list) else value

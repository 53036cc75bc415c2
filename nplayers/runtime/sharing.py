"""Weights that a network uses more than once: keeping each as one array, and finding them."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Set
from typing import Any, TypeVar

import numpy as np

from nplayers.autograd.backend import Array

from .primitive import Primitive, is_array

_Primitive = TypeVar("_Primitive", bound=Primitive)

# Two arrays are compared in full only if this many of their numbers agree.
_COMPARED_FIRST = 64


class Pool:
    """Of all the equal arrays, or equal primitives, that it is given, it gives back the first."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Any] = {}

    def array(self, array: Array) -> Array:
        """The first array with these very bits. One on a GPU is left as it is."""
        if not isinstance(array, np.ndarray):
            return array
        some = array.flat[:: array.size // _COMPARED_FIRST + 1].tobytes()
        first = self._first.setdefault(key := (array.shape, array.dtype, some), array)
        bits = f"u{array.itemsize}"
        if first is array or np.array_equal(first.view(bits), array.view(bits)):
            return first
        return self._first.setdefault((key, hashlib.sha256(array.tobytes()).digest()), array)

    def primitive(self, primitive: _Primitive) -> _Primitive:
        """The first equal primitive, so that what it prepares for running exists once too."""
        inner = {id(each): self.primitive(each) for each in primitive.inner()}
        if any(id(each) != old for old, each in inner.items()):
            primitive = primitive.map_inner(lambda part: [inner.get(id(p), p) for p in part])
        fields = primitive.values()
        arrays = {name: self.array(each) for name, each in fields.items() if is_array(each)}
        if not (arrays or inner):
            return primitive
        if any(array is not fields[name] for name, array in arrays.items()):
            primitive = dataclasses.replace(primitive, **arrays)
        key: Any = type(primitive), self._key([*primitive.values().values()])
        return self._first.setdefault(key, primitive)  # type: ignore[no-any-return]

    def _key(self, value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        if isinstance(value, Primitive):
            return id(value)
        return id(self.array(value)) if is_array(value) else repr(value)


def is_weight(array: Array) -> bool:
    """Whether an array's numbers differ. Arrays of zeros or of ones are equal only by chance."""
    return bool(array.size > 1 and (array != array[(0,) * array.ndim]).any())


def _parts(primitive: Primitive) -> Iterator[Primitive]:
    yield primitive
    for each in primitive.inner():
        yield from _parts(each)


def distinct_arrays(network: Primitive) -> list[Array]:
    """Each of the arrays in a network, at any depth, once."""
    return list({id(a): a for part in _parts(network) for a in part.arrays()}.values())


def sharers(network: Primitive) -> list[list[Primitive]]:
    """For each weight that stands in several places, at any depth, the primitive in each place."""
    pool, arrays, users = Pool(), dict[int, Array](), defaultdict[int, list[Primitive]](list)
    for part in _parts(network):
        own = {id(array): array for array in map(pool.array, part.arrays())}
        arrays |= own
        for key in own:
            users[key].append(part)
    return [parts for key, parts in users.items() if len(parts) > 1 and is_weight(arrays[key])]


def shared_weights(network: Primitive) -> set[int]:
    """The `id`s of the weights of the primitives that share one. They last as long as `network`."""
    arrays = {id(a): a for parts in sharers(network) for part in parts for a in part.arrays()}
    return {key for key, array in arrays.items() if is_weight(array)}


def has_any(network: Primitive, weights: Set[int]) -> bool:
    """Whether a network has one of these `shared_weights`."""
    return bool(weights) and not weights.isdisjoint(map(id, distinct_arrays(network)))

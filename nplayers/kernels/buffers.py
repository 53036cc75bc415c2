"""Reused memory. A fresh large array costs a page fault every 4 kB, often more than its use.

CuPy pools its memory already, so on a GPU these are plain allocations.
"""

import collections
import math
import os
import threading
import weakref
from typing import Any

import numpy as np

from nplayers.autograd.backend import (
    RECORDER,
    Array,
    Deferred,
    Shape,
    array_module,
    device_cache,
    write,
)

# Below this size, malloc reuses memory by itself.
POOLED_BYTES = 1 << 17
# Idle memory may exceed the peak in use by this much, so that changing sizes do not thrash.
SLACK_BYTES = 64 << 20


class _Pool:
    """Blocks of memory that come back when the last view of them dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Finalizers run at any time, even under the lock, so they only append here.
        self._returned: collections.deque[object] = collections.deque()
        self._lent: dict[int, tuple[object, Array]] = {}
        self._idle: list[Array] = []
        self._held = self._used = self._peak = 0

    def take(self, size: int, dtype: Any) -> Array:
        with self._lock:
            self._collect()
            self._used += size
            self._peak = max(self._peak, self._used)
            block = self._reuse(size)
        lease = np.frombuffer(block.data, dtype)  # Every view keeps this array alive.
        watch = weakref.ref(lease, self._returned.append)
        self._lent[id(watch)] = watch, block
        return lease

    def release(self) -> None:
        with self._lock:
            self._collect()
            self._idle.clear()
            self._held = self._peak = self._used

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._lent.pop(id(self._returned.popleft()))[1])
            self._used -= self._idle[-1].size

    def _reuse(self, size: int) -> Array:
        for place in reversed(range(len(self._idle))):  # The latest may still be in a cache.
            if self._idle[place].size == size:
                return self._idle.pop(place)
        self._held += size
        while self._idle and self._held > self._peak + self._peak // 4 + SLACK_BYTES:
            self._held -= self._idle.pop(0).size
        return aligned(size)


_pool = _Pool()
_local = threading.local()


def _renew_pool() -> None:
    """Another thread may have been half-way through the pool, with its lock, at a fork."""
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_pool)


def empty(shape: Shape, like: Array, dtype: Any = None) -> Array:
    """An uninitialized array on the device of `like`, and by default of its type."""
    dtype = like.dtype if dtype is None else np.dtype(dtype)
    if type(like) is not np.ndarray and (xp := array_module(like)) is not np:
        return xp.empty(shape, dtype)
    if (recorder := RECORDER.get()) and (recorder.in_kernel or isinstance(like, Deferred)):
        return recorder.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if size < POOLED_BYTES else _pool.take(size, dtype).reshape(shape)


def zeros(shape: Shape, like: Array, dtype: Any = None) -> Array:
    """As `empty`, filled with zeros."""
    out = empty(shape, like, dtype)
    write(out, 0)
    return out


def next_weight(weight: Array) -> Array:
    """A replay owns its weights, and nothing reads them after the update, which overwrites them."""
    in_place = weight.flags.c_contiguous and isinstance(weight, Deferred)
    return weight if in_place else empty(weight.shape, weight)


def scratch(name: str, shape: Shape, like: Array) -> Array:
    """As `empty`, but valid only until this thread asks for `name` again."""
    if type(like) is not np.ndarray or RECORDER.get():
        return empty(shape, like)
    block, size = _local.__dict__.get(name), math.prod(shape) * like.dtype.itemsize
    if block is None or block.size < size:
        block = _local.__dict__[name] = aligned(size)
    return np.ndarray(shape, like.dtype, block)


def thread_buffers() -> dict[str, Any]:
    """What this thread keeps for reuse, by name, until `release_buffers`."""
    return _local.__dict__


def constant(value: int, size: int, like: Array) -> Array:
    """A vector of `size` equal numbers, not to be written to. A GPU is spared filling one."""
    return _constants(value, 1 << size.bit_length(), like.dtype, array_module(like))[:size]


def release_buffers() -> None:
    """Hand the memory that the CPU kernels keep for reuse back to the system."""
    global _local
    _local = threading.local()
    _constants.cache_clear()  # type: ignore[attr-defined]
    _pool.release()


@device_cache(64)
def _constants(value: int, size: int, dtype: Any, xp: Any) -> Array:
    return xp.full(size, value, dtype)


def aligned(size: int) -> Array:
    """Bytes that start on a cache line, so that no vector load straddles two."""
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size]

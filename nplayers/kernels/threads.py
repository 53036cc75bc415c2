"""Work split into cache-sized tiles, and run on one Python thread per core.

NumPy releases the GIL inside copies, ufuncs and matrix products, so tiles really run side by
side. BLAS is held to one thread meanwhile, because its idle threads spin and starve ours.
Tiles never depend on the number of threads, and so neither do results.
"""

import contextlib
import contextvars
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from nplayers.autograd.backend import Array, array_module

from . import blas
from .blas import serial_blas as serial_blas

# Smaller tiles stay in a faster cache; larger ones hand the GIL over less often.
TILE_BYTES = 1 << 20
# One tile on a GPU is as large as may be, short of running out of memory.
GPU_TILE_BYTES = 1 << 30
# A kernel that only streams through memory has finished this much before a thread has woken.
STREAM_BYTES = 3 << 20
# Partial sums kept at once: more balance the threads better, and take more memory.
_SHARDS = 32

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_in_tile = contextvars.ContextVar("in_tile", default=False)
_threads: int | None = None


def set_num_threads(count: int) -> None:
    """Set how many threads the CPU kernels use."""
    global _threads
    if count < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    _threads = count


def get_num_threads() -> int:
    """How many threads the CPU kernels use: by default `OMP_NUM_THREADS`, or the cores, up to 8.

    Beyond that the threads mostly wait for the GIL.
    """
    return _threads or _default_threads()


def free_threads() -> int:
    """How many threads a kernel may use here: inside a tile, the others have tiles of their own."""
    return 1 if _in_tile.get() else get_num_threads()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Run the block's kernels on the calling thread alone."""
    token = _in_tile.set(True)
    try:
        yield
    finally:
        _in_tile.reset(token)


def tiles(count: int, item_bytes: int, like: Array, tile_bytes: int = 0) -> list[slice]:
    """Cut `count` items into near-equal slices of about a tile each, for the device of `like`."""
    on_host = type(like) is np.ndarray or array_module(like) is np
    target = (tile_bytes or TILE_BYTES) if on_host else max(tile_bytes, GPU_TILE_BYTES)
    parts = -(-count * max(item_bytes, 1) // target)
    if parts == 1:
        return [slice(0, count)]
    parts = min(parts + parts % 2, count)  # An odd tile would leave a thread idle.
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def map_tiles(
    work: Callable[[_Item], _Result], items: Sequence[_Item], like: Array
) -> list[_Result]:
    """`work(item)` for every item, in order; in parallel if `like` is on the CPU."""
    if _in_tile.get() or array_module(like) is not np:
        return [work(item) for item in items]
    with serial_blas:
        helpers = 0 if len(items) < 2 else min(get_num_threads(), len(items)) - 1
        if helpers < 1 or blas.settings() is None:
            return [work(item) for item in items]
        return _run_together(work, items, helpers)


def map_threads(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`map_tiles` for work that uses no BLAS, and so runs in parallel without threadpoolctl."""
    helpers = min(free_threads(), len(items)) - 1
    return _run_together(work, items, helpers) if helpers > 0 else [work(item) for item in items]


def stream_tiles(
    work: Callable[[_Item], _Result], items: Sequence[_Item], like: Array
) -> list[_Result]:
    """`map_tiles` for a kernel that passes over `like` once or twice, without matrix products."""
    if like.nbytes < STREAM_BYTES:
        return [work(item) for item in items]
    return map_tiles(work, items, like)


def sum_tiles(work: Callable[[_Item], Array], items: Sequence[_Item], like: Array) -> Array:
    """The sum of `work(item)` over the items, in a fixed order; 0 if there are none."""

    def shard(first: int) -> Array:
        return functools.reduce(operator.iadd, map(work, items[first::_SHARDS]))

    partial = map_tiles(shard, range(min(_SHARDS, len(items))), like)
    return functools.reduce(operator.iadd, partial) if partial else 0


def _run_together(
    work: Callable[[_Item], _Result], items: Sequence[_Item], helpers: int
) -> list[_Result]:
    """The caller and its helpers each take the next item until none is left."""
    results: list[Any] = [None] * len(items)
    waiting = list(enumerate(items))[::-1]

    def drain() -> None:
        _in_tile.set(True)
        try:
            while True:
                try:
                    place, item = waiting.pop()
                except IndexError:
                    return
                results[place] = work(item)
        finally:
            waiting.clear()  # After an error or Ctrl-C, the others stop too.

    def assist() -> None:
        with serial_blas.helping():
            drain()

    # Each thread runs in a copy of the caller's context, which holds NumPy's error settings.
    pool = _pool(get_num_threads() - 1)
    futures = [pool.submit(contextvars.copy_context().run, assist) for _ in range(helpers)]
    try:
        contextvars.copy_context().run(drain)
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
    return results


@functools.lru_cache(maxsize=1)
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="nplayers")


if hasattr(os, "register_at_fork"):  # Threads do not survive a fork.
    os.register_at_fork(after_in_child=_pool.cache_clear)


@functools.cache
def _default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)

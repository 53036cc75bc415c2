"""How a CUDA kernel is compiled and launched."""

import functools
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd.backend import RECORDER, Array

from ..window import Axes, with_rank

BLOCK = 256
"""The threads of a block."""
MOST_ELEMENTS = 1 << 30
"""Kernels index with 32 bits, since a GPU divides those several times faster than 64."""
MOST_SUMMERS = 1 << 17
"""The threads that share a sum. More keep a large GPU busier, and leave more parts to add."""
REALS = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}


class Table(NamedTuple):
    """A C structure to pass by value, in which device arrays become their addresses."""

    layout: str
    fields: list[Any]


class Entry(NamedTuple):
    """One of the arrays that share a launch: its pointers, its size, and any further ints."""

    arrays: Sequence[Array | None]
    size: int
    numbers: Sequence[int] = ()


def can_launch() -> bool:
    """Whether CuPy compiles CUDA source. The tests' mock does so only with a C++ compiler."""
    return hasattr(sys.modules["cupy"], "RawKernel")


def launch(name: str, threads: int, like: Array | None, *arguments: Any) -> None:
    """Run a kernel, whose `real` is the type of `like`, on at least `threads` threads.

    Arrays must be contiguous. An int, a float and None become an int, a double and a null pointer.
    """
    kernel = _kernel(name, "float" if like is None else REALS[like.dtype], sys.modules["cupy"])
    grid, given = (-(-threads // BLOCK),), tuple(map(_argument, arguments))
    if recorder := RECORDER.get():
        recorder.launch(kernel, grid, given)
    else:
        kernel(grid, (BLOCK,), packed(given))


def packed(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A launch's arguments, with the addresses written into each `Table`."""
    return tuple([_filled(each) if type(each) is Table else each for each in arguments])


def structure(layout: str, *fields: float) -> Array:
    """A C structure to pass by value, from a format of the `struct` module."""
    data = struct.pack(layout, *fields)
    return np.frombuffer(data, f"V{len(data)}")


def by_value(array: Array) -> Array:
    """A contiguous host array as a C structure. It is a view, which each launch reads afresh."""
    # CuPy would take microseconds at each launch to describe a type with fields.
    return array.reshape(-1).view(f"V{array.nbytes}")


def tables(
    entries: Sequence[Entry], most: int, block_size: int = BLOCK
) -> Iterator[tuple[Table, slice, int]]:
    """For each launch over up to `most` entries: its table, which entries it has, and its threads.

    A row is an entry's pointers, its size, its first block and its numbers, as `entry_of_block` in
    threads.cu expects. A block takes `block_size` elements.
    """
    for first in range(0, len(entries), most):
        some, blocks = entries[first : first + most], 0
        fields: list[Any] = []
        for arrays, size, numbers in some:
            fields += [*arrays, size, blocks, *numbers]
            blocks += -(-size // block_size)
        row = f"{len(arrays)}P{2 + len(numbers)}i"
        unused = struct.calcsize(row) * (most - len(some))
        table = Table(f"{row * len(some)}{unused}x", fields)
        yield table, slice(first, first + len(some)), blocks * BLOCK


@functools.lru_cache(maxsize=1024)
def window(axes: Axes, channels: int) -> Array | None:
    """The `Window` of windows.cu, if it can describe these axes."""
    reaches = (abs(n) for axis in axes for n in (*axis, axis.extent))
    if len(axes) > 3 or max(reaches) >= MOST_ELEMENTS // 2:
        return None
    three = with_rank(axes, 3)
    return structure("19i", *(number for axis in three for number in axis), channels)


@functools.cache
def sources(real: str) -> dict[str, str]:
    """Each kernel's source, for "float" or "double".

    Files compile apart, so that one which a compiler refuses leaves the others.
    """
    files = (each for each in resources.files(__package__).iterdir() if each.name.endswith(".cu"))
    texts = {each.name: each.read_text("utf-8") for each in files}
    shared = f"typedef {real} real;\n{texts['threads.cu']}\n"
    names = re.compile(r"__global__ void (\w+)")
    return {name: shared + text for text in texts.values() for name in names.findall(text)}


@functools.cache  # A RawKernel keeps a binary for each GPU by itself.
def _kernel(name: str, real: str, cupy: Any) -> Any:
    return cupy.RawKernel(sources(real)[name], name)


def _filled(table: Table) -> Array:
    fields = [n if type(n) is int else 0 if n is None else n.data.ptr for n in table.fields]
    return structure(table.layout, *fields)


def _argument(value: Any) -> Any:
    if value is None:
        return np.uint64(0)
    if isinstance(value, int):
        return np.int32(value)
    return np.float64(value) if isinstance(value, float) else value

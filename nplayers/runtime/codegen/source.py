"""A program's C text. Nothing in it comes from the program but numbers."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.native import sources

from .. import chains
from ..primitive import Primitive, Stages
from . import blocks, memory
from .primitives import emit_chain
from .schedule import Schedule, Struct, Word
from .values import Buffer, Value

MOST_WEIGHTS = 1 << 25
"""The numbers in a program beyond which its C would outgrow a compiler's memory."""

# Sizes in C are ptrdiff_t, which has 32 bits on small processors.
_MOST_WORKSPACE_BYTES = (1 << 31) - 1
_WORDS_A_LINE, _LINES_A_PIECE = 9, 1 << 16
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)

_ARRAYS = """\
/* Each number is one wide character of a string, which holds its 32 bits. Compilers read that
 * many times sooner than a list of numbers, and in a fraction of the memory. */
#pragma GCC diagnostic ignored "-Woverlength-strings"
#if __SIZEOF_WCHAR_T__ == 4
#define BITS L""
typedef __WCHAR_TYPE__ character;
#else
#define BITS U""
typedef __CHAR32_TYPE__ character;
#endif
#define NUMBERS(type, count) \\
    static const __attribute__((aligned(64))) \\
    union { character bits[count + 1]; type at[count]; }
"""


class CSource:
    """The calls of a program for one sample, with their places in memory.

    Attributes:
        weight_bytes, workspace_bytes: The constant and the working memory that it needs.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._offsets, floats = memory.place(schedule.calls)
        used = (buffer for call in schedule.calls for buffer in memory.buffers(call))
        constant = dict.fromkeys(buffer for buffer in used if buffer.content is not None)
        self._weights = {buffer: f"weights_{number}" for number, buffer in enumerate(constant)}
        self.weight_bytes = 4 * sum(buffer.size for buffer in constant)
        self.workspace_bytes = 4 * floats
        if self.workspace_bytes > _MOST_WORKSPACE_BYTES:
            raise ValueError(
                f"this model needs a workspace of {self.workspace_bytes:,} bytes in C, over the "
                f"limit of {_MOST_WORKSPACE_BYTES:,}"
            )

    def text(self, function: str) -> Iterator[str]:
        """The source of `void function(input, output, workspace)`, in pieces."""
        schedule, constants = self._schedule, list[str]()
        yield sources.amalgamate(schedule.headers)
        yield from (f"\n{text}" for text in schedule.functions.values())
        if self._weights:
            yield f"\n{_ARRAYS}"
        for buffer, name in self._weights.items():
            yield from _array(name, buffer.content)
        body = [
            call.template.format(*(self._argument(each, constants) for each in call.arguments))
            for call in schedule.calls
        ]
        if blocks.HEADER in schedule.headers:
            body.insert(0, "double denominator;")
        body.insert(0, "float *const memory = workspace;" if self._offsets else "(void)workspace;")
        if not any(b.name == "input" for call in schedule.calls for b in memory.buffers(call)):
            body.insert(0, "(void)input;")
        yield "".join(f"\n{line}" for line in constants)
        yield f"\n\nvoid {function}(const float *input, float *output, void *workspace)\n{{\n"
        yield "".join(f"    {line}\n" for line in body) + "}\n"

    def _argument(self, argument: Any, constants: list[str]) -> str:
        if isinstance(argument, Struct):
            name = f"step_{len(constants)}"
            constants.append(f"static const {argument.type} {name} = {_literal(argument.fields)};")
            return f"&{name}"
        if not isinstance(argument, Value):
            return _literal(argument)
        buffer = argument.buffer
        base = f"{self._weights[buffer]}.at" if buffer in self._weights else buffer.name or "memory"
        offset = self._offsets.get(buffer, 0) + argument.offset
        return f"{base} + {offset}" if offset else base


def generate(stages: Stages, input_shape: Shape, compact: bool = False) -> CSource:
    """Plan the C of a chain of primitives. Too large a one raises ValueError, at once."""
    count = sum(a.size for stage, _ in chains.walk(stages, input_shape) for a in stage.arrays())
    if count > MOST_WEIGHTS:
        raise ValueError(
            f"this model has {count:,} weights, over the limit of {MOST_WEIGHTS:,} for C: "
            "run the artifact as it is, or export it to ONNX"
        )
    schedule = Schedule(compact)
    x = Value.of(Buffer(math.prod(input_shape), "input"), input_shape)
    try:
        y = emit_chain(stages, schedule, x)
    except FloatingPointError:
        raise ValueError("this model has weights beyond float32, which C computes in") from None
    working = y.buffer.name is None and y.buffer.content is None
    if working and y.size == y.buffer.size and y.lies_in(range(len(y.sizes))):
        y.buffer.name = "output"
    else:
        schedule.copy(y, Value.of(Buffer(y.size, "output"), y.sizes))
    return CSource(schedule)


def fingerprint(stages: Stages, input_shape: Shape) -> str:
    """A name for the text that `generate` would give, found in a fraction of its time."""
    digest = hashlib.sha256(repr([input_shape, [each.c for each in FUNCTIONS.values()]]).encode())
    for folder in (sources.FOLDER, sources.FOLDER / "inference", Path(__file__).parent):
        for path in sorted(folder.glob("*.*")):
            digest.update(path.read_bytes())

    def add(value: Any) -> None:
        if isinstance(value, Primitive):
            add([type(value).__qualname__, *value.values().values()])
        elif isinstance(value, list | tuple):
            digest.update(f"[{len(value)}".encode())
            for each in value:
                add(each)
        elif getattr(value, "ndim", 0):
            add([value.shape, value.dtype.str])
            digest.update(np.ascontiguousarray(to_host(value)).data)
        else:
            digest.update(f"{value!r},".encode())

    add(stages)
    return digest.hexdigest()


def _literal(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, Word):
        return value
    if isinstance(value, list | tuple):
        return f"{{{', '.join(map(_literal, value))}}}"
    if isinstance(value, blocks.Double):
        return float.__repr__(value)
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            single = np.float32(value)
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(
            str(single), f"{single!s}f"
        )
    return str(int(value))


def _array(name: str, content: Array) -> Iterator[str]:
    kind = "float" if content.dtype.kind == "f" else "int32_t"
    yield f"\nNUMBERS({kind}, {content.size}) {name} = {{BITS\n"
    words = content.reshape(-1).view(np.uint32)
    whole = len(words) - len(words) % _WORDS_A_LINE
    for start in range(0, whole, _WORDS_A_LINE * _LINES_A_PIECE):
        end = min(start + _WORDS_A_LINE * _LINES_A_PIECE, whole)
        yield _lines(words[start:end].reshape(-1, _WORDS_A_LINE))
    yield (_lines(words[None, whole:]) if whole < len(words) else "") + "};\n"


def _lines(words: Array) -> str:
    """Each row as a line that holds one string of escapes."""
    escapes = np.empty((*words.shape, 10), np.uint8)
    escapes[..., :2] = np.frombuffer(b"\\x", np.uint8)
    for place in range(8):
        escapes[..., 2 + place] = _DIGITS[(words >> (28 - 4 * place)) & 15]
    lines = np.full((len(words), escapes[0].size + 3), ord('"'), np.uint8)
    lines[:, 1:-2], lines[:, -1] = escapes.reshape(len(words), -1), ord("\n")
    return lines.tobytes().decode("ascii")

"""A program's C text. Nothing in it comes from the program but numbers."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.native import building
from nplayers.runtime import Graph, Primitive
from nplayers.version import __version__

from . import respro
from .primitives import emit_graph
from .schedule import Buffer, Call, Double, Schedule, Struct, View, Word, buffers_of, place_buffers

_PACKAGE = Path(__file__).parents[1]

_WORDS_A_LINE, _LINES_A_PIECE = 9, 1 << 16
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)

_ARRAY_MACROS = """\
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

MOST_WEIGHTS = 1 << 25
"""The numbers in a program beyond which its C would outgrow a compiler's memory."""

# Sizes in C are ptrdiff_t, which has 32 bits on small processors.
_MOST_WORKSPACE_BYTES = (1 << 31) - 1
# A group of samples shares one reading of a block's Q, but their workspaces should stay in a cache.
_MOST_GROUP, _GROUP_BYTES = 16, 1 << 22

_BATCH = """\
const isize group_samples = {group}, workspace_bytes = {workspace_bytes};

static void run_group(isize samples, const float *inputs, float *outputs, float *const workspace)
{{
    float *const memory = workspace;
    double denominators[{group}];
{body}}}

void run_batch(int count, const float *inputs, float *outputs, void *workspace)
{{
    for (isize n = 0; n < count; n += {group})
        run_group(least(count - n, {group}), inputs + n * {inputs}, outputs + n * {outputs},
                  workspace);
}}
"""
_EACH_SAMPLE = """\
    for (isize n = 0; n < samples; n++) {{
        const float *const input = inputs + n * {inputs};
        float *const output = outputs + n * {outputs}, *const memory = workspace + n * {pitch};
{body}    }}
"""


class CSource:
    """The calls of a program for one sample, with their places in memory.

    Attributes:
        weight_bytes, workspace_bytes: The constant and the working memory that it needs.
    """

    def __init__(self, schedule: Schedule, inputs: int, outputs: int) -> None:
        self._schedule, self._sizes = schedule, {"inputs": inputs, "outputs": outputs}
        self._offsets, floats = place_buffers(schedule.calls)
        used = (buffer for call in schedule.calls for buffer in buffers_of(call))
        constant = dict.fromkeys(buffer for buffer in used if buffer.content is not None)
        self._weights = {buffer: f"weights_{number}" for number, buffer in enumerate(constant)}
        structs = (a for call in schedule.calls for a in call.arguments if isinstance(a, Struct))
        self._structs = {struct: f"step_{number}" for number, struct in enumerate(structs)}
        self.weight_bytes = 4 * sum(buffer.size for buffer in constant)
        self.workspace_bytes = 4 * floats
        if self.workspace_bytes > _MOST_WORKSPACE_BYTES:
            raise ValueError(
                f"this model needs a workspace of {self.workspace_bytes:,} bytes in C, over the "
                f"limit of {_MOST_WORKSPACE_BYTES:,}"
            )

    def text(self, function: str) -> Iterator[str]:
        """The source of `void function(input, output, workspace)`, in pieces."""
        calls = self._schedule.calls
        yield from self._definitions()
        body = self._statements(calls, denominator="denominator", group="&denominator, 1, 0")
        if respro.HEADER in self._schedule.headers:
            body.insert(0, "double denominator;")
        body.insert(0, "float *const memory = workspace;" if self._offsets else "(void)workspace;")
        if not any(b.name == "input" for call in calls for b in buffers_of(call)):
            body.insert(0, "(void)input;")
        yield f"void {function}(const float *input, float *output, void *workspace)\n{{\n"
        yield _indented(body, 1) + "}\n"

    def batch_text(self) -> Iterator[str]:
        """The same calls as `void run_batch(count, inputs, outputs, workspace)`, in pieces.

        Its constants `group_samples` and `workspace_bytes` tell how many samples it takes at a
        time, and the memory for those.
        """
        calls, pitch, body = self._schedule.calls, self.workspace_bytes // 4, ""
        names = {"denominator": "denominators[n]", "group": f"denominators, samples, {pitch}"}
        for grouped, run in itertools.groupby(calls, lambda call: call.grouped):
            lines = self._statements(run, **names)
            if grouped:
                body += _indented(lines, 1)
            else:
                body += _EACH_SAMPLE.format(body=_indented(lines, 2), pitch=pitch, **self._sizes)
        fitting = min(max(_GROUP_BYTES // self.workspace_bytes, 1), _MOST_GROUP)
        group = fitting if any(call.grouped for call in calls) else 1
        yield from self._definitions()
        yield _BATCH.format(
            workspace_bytes=group * self.workspace_bytes, group=group, body=body, **self._sizes
        )

    def _definitions(self) -> Iterator[str]:
        """The kernels, the weights and the constants that the calls name."""
        yield building.amalgamate(self._schedule.headers)
        yield from (f"\n{text}" for text in self._schedule.functions.values())
        if self._weights:
            yield f"\n{_ARRAY_MACROS}"
        for buffer, name in self._weights.items():
            yield from _array_definition(name, buffer.content)
        for struct, name in self._structs.items():
            yield f"\nstatic const {struct.type} {name} = {_literal(struct.fields)};"
        yield "\n\n"

    def _statements(self, calls: Iterable[Call], **names: str) -> list[str]:
        return [
            call.template.format(*map(self._argument, call.arguments), **names) for call in calls
        ]

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, Struct):
            return f"&{self._structs[argument]}"
        if not isinstance(argument, View):
            return _literal(argument)
        buffer = argument.buffer
        base = f"{self._weights[buffer]}.at" if buffer in self._weights else buffer.name or "memory"
        offset = self._offsets.get(buffer, 0) + argument.offset
        return f"{base} + {offset}" if offset else base


def generate(graph: Graph, input_shape: Shape, compact: bool = False) -> CSource:
    """The C of a flat graph. Too large a one raises ValueError, at once."""
    count = sum(a.size for stage, _ in graph.walk(input_shape) for a in stage.arrays())
    if count > MOST_WEIGHTS:
        raise ValueError(
            f"this model has {count:,} weights, over the limit of {MOST_WEIGHTS:,} for C: "
            "run the artifact as it is, or export it to ONNX"
        )
    schedule = Schedule(compact)
    x = View.of(Buffer(math.prod(input_shape), "input"), input_shape)
    try:
        y = emit_graph(graph, schedule, x)
    except FloatingPointError:
        raise ValueError("this model has weights beyond float32, which C computes in") from None
    working = y.buffer.name is None and y.buffer.content is None
    if working and y.size == y.buffer.size and y.lies_in(range(len(y.sizes))):
        y.buffer.name = "output"
    else:
        schedule.copy(y, View.of(Buffer(y.size, "output"), y.sizes))
    return CSource(schedule, x.size, y.size)


def fingerprint(graph: Graph, input_shape: Shape) -> str:
    """A name for the text that `generate` would give, found in a fraction of its time.

    It covers every file of the package, so it does not matter which of them the generator uses.
    """
    generator = __version__, sorted(_stamps(_PACKAGE)), [each.c for each in FUNCTIONS.values()]
    digest = hashlib.sha256(repr([input_shape, generator]).encode())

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

    add(graph)
    return digest.hexdigest()


def _literal(value: Any) -> str:
    """A number, a word, or a nested list of them as an initializer. None is NULL."""
    if value is None:
        return "NULL"
    if isinstance(value, Word):
        return value
    if isinstance(value, list | tuple):
        return f"{{{', '.join(map(_literal, value))}}}"
    if isinstance(value, Double):
        return float.__repr__(value)
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            single = np.float32(value)
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(
            str(single), f"{single!s}f"
        )
    return str(int(value))


def _array_definition(name: str, content: Array) -> Iterator[str]:
    """A constant array, in pieces. Its numbers are `name.at`, and it needs `_ARRAY_MACROS`."""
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


def _stamps(folder: str | Path) -> Iterator[tuple[str, int, int]]:
    """Each file's name, size and time, by which Python too tells that a source has changed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
            elif entry.is_dir() and entry.name != "__pycache__":
                yield from _stamps(entry.path)


def _indented(lines: Iterable[str], levels: int) -> str:
    return "".join(f"{'    ' * levels}{line}\n" for line in lines)

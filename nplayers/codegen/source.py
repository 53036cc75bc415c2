"""A program's C text. Nothing in it comes from the program but numbers."""

import dataclasses
import hashlib
import itertools
import math
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.native import building
from nplayers.runtime import Graph, Primitive
from nplayers.runtime.sharing import distinct_arrays
from nplayers.version import __version__

from . import expanding, respro
from .memory import buffers_of, place_buffers
from .primitives import emit_graph
from .raw import Image, read_sound
from .schedule import (
    LOST,
    Buffer,
    Call,
    Double,
    Schedule,
    Struct,
    View,
    Word,
)

Raw = Literal["pixels", "sound", "floats"]

_PACKAGE = Path(__file__).parents[1]

_WORDS_A_LINE, _LINES_A_PIECE = 9, 1 << 16
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)

_NO_FAST_MATH = """\
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "-ffast-math and -Ofast change this model's results: add -fno-fast-math for this file"
#endif

"""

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

# The usual bytes of a specialized function, of a header's kernels and of a call's constant
# arguments, from GCC with -O2.
_LAYER_CODE, _HEADER_CODE, _STRUCT_BYTES = 650, 1200, 140

# Sizes in C are ptrdiff_t, which has 32 bits on small processors.
_MOST_WORKSPACE_BYTES = (1 << 31) - 1
# A group of samples shares one reading of a block's Q, but their workspaces should stay in a cache.
_MOST_GROUP, _GROUP_BYTES = 16, 1 << 22
_DENSE_GROUP = 4  # As in dense_group.h.

_BATCH = """\
const isize group_samples = {group}, workspace_bytes = {workspace_bytes};

static void run_group(isize samples, const float *inputs, float *outputs, float *const workspace)
{{
    float *const memory = workspace;
    double denominators[{group}];
    int lost[{group}] = {{0}};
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


class EntryPoint(NamedTuple):
    """A function's calls, and the buffer of the workspace in which it finds its sample, if any."""

    calls: list[Call]
    sample: Buffer | None = None


class CSource:
    """The calls of a program for one sample, with their places in memory.

    Attributes:
        weight_bytes, workspace_bytes: The constant and the working memory that it needs.
        code_bytes: An estimate of its compact code for a Cortex-M4.
        raw: The offset and the size in bytes of `run_raw`'s sample, if there is that function.
    """

    def __init__(
        self, schedule: Schedule, entries: list[EntryPoint], inputs: int, outputs: int
    ) -> None:
        self._schedule, self._sizes = schedule, {"inputs": inputs, "outputs": outputs}
        self._entries, self._offsets, self.workspace_bytes = entries, dict[Buffer, int](), 0
        self.raw: tuple[int, int] | None = None
        for calls, sample in entries:
            offsets, size = place_buffers(calls, sample)
            self._offsets |= offsets
            self.workspace_bytes = max(self.workspace_bytes, size)
            self.raw = (offsets[sample], sample.bytes) if sample else None
        calls = [call for entry in entries for call in entry.calls]
        self._weights, self._arrays = dict[Buffer, str](), dict[Hashable, tuple[str, Buffer]]()
        for buffer in (buffer for call in calls for buffer in buffers_of(call)):
            if buffer.content is not None:
                parts = buffer.content, *(buffer.expansion or ())[:2]
                key = buffer.dtype, buffer.size, *map(id, parts)
                new = f"weights_{len(self._arrays)}", buffer
                self._weights[buffer] = self._arrays.setdefault(key, new)[0]
        structs = (a for call in calls for a in call.arguments if isinstance(a, Struct))
        # Equal ones are one: GCC warns wrongly if calls share their weights but not their sizes.
        distinct = dict.fromkeys((struct.type, _literal(struct.fields)) for struct in structs)
        self._structs = {struct: f"step_{number}" for number, struct in enumerate(distinct)}
        self.weight_bytes = sum(buffer.bytes for _, buffer in self._arrays.values())
        layers, headers = len(schedule.specialized), len(schedule.headers)
        self.code_bytes = _LAYER_CODE * layers + _HEADER_CODE * headers
        self.code_bytes += _STRUCT_BYTES * len(self._structs)
        if self.workspace_bytes > _MOST_WORKSPACE_BYTES:
            raise ValueError(
                f"this model needs a workspace of {self.workspace_bytes:,} bytes in C, over the "
                f"limit of {_MOST_WORKSPACE_BYTES:,}"
            )

    def text(self, function: str) -> Iterator[str]:
        """The source of `void function(input, output, workspace)` and its `_raw`, in pieces."""
        yield from self._definitions()
        for calls, sample in self._entries:
            used = [buffer for call in calls for buffer in buffers_of(call)]
            names = {"denominator": "denominator", "group": "&denominator, 1, 0", "lost": "lost"}
            body = ["int lost = 0;"] * _sets_lost(calls) + self._statements(calls, **names)
            if respro.HEADER in self._schedule.headers:
                body.insert(0, "double denominator;")
            works = any(buffer.working for buffer in used)
            body.insert(0, "float *const memory = workspace;" if works else "(void)workspace;")
            if not sample and not any(buffer.name == "input" for buffer in used):
                body.insert(0, "(void)input;")
            start = f"\nvoid {function}_raw(" if sample else f"void {function}(const float *input, "
            yield f"{start}float *output, void *workspace)\n{{\n{_indented(body, 1)}}}\n"

    def batch_text(self) -> Iterator[str]:
        """The same calls as `void run_batch(count, inputs, outputs, workspace)`, in pieces.

        Its constants `group_samples` and `workspace_bytes` tell how many samples it takes at a
        time, and the memory for those.
        """
        calls, pitch, body = self._entries[0].calls, self.workspace_bytes // 4, ""
        names = {
            "denominator": "denominators[n]",
            "lost": "lost[n]",
            "samples": f"samples, {pitch}",
        }
        names["group"] = f"denominators, {names['samples']}"
        most = _MOST_GROUP if any(call.grouped for call in calls) else _DENSE_GROUP
        calls = [self._for_group(call, most == _MOST_GROUP) for call in calls]
        for grouped, run in itertools.groupby(calls, lambda call: call.grouped):
            lines = self._statements(run, **names)
            if grouped:
                body += _indented(lines, 1)
            else:
                body += _EACH_SAMPLE.format(body=_indented(lines, 2), pitch=pitch, **self._sizes)
        fitting = min(max(_GROUP_BYTES // self.workspace_bytes, 1), most)
        group = fitting if any(call.grouped for call in calls) else 1
        yield from self._definitions()
        yield _BATCH.format(
            workspace_bytes=group * self.workspace_bytes, group=group, body=body, **self._sizes
        )

    def _for_group(self, call: Call, has_groups: bool) -> Call:
        """The call for a whole group, if the reading that it saves repays the group's memory."""
        buffers = list(buffers_of(call))
        saved = sum(each.bytes for each in buffers if each.content is not None)
        pays = has_groups or saved >= _DENSE_GROUP * self.workspace_bytes
        if call.for_group is None or not pays or any(each.name for each in buffers):
            return call
        header, template = call.for_group
        self._schedule.headers[header] = None
        return dataclasses.replace(call, template=template, grouped=True)

    def _definitions(self) -> Iterator[str]:
        """The kernels, the weights and the constants that the calls name."""
        yield _NO_FAST_MATH + building.amalgamate(self._schedule.headers)
        yield from (f"\n{text}" for text in self._schedule.functions.values())
        for (macro, _), (function, constants) in self._schedule.specialized.items():
            yield f"\nstatic const {constants.type} of_{function} = {_literal(constants.fields)};"
            yield f"\n{macro}({function}, &of_{function})\n"
        if self._weights:
            yield f"\n{_ARRAY_MACROS}"
        if self._schedule.downloaded:
            yield from _expanded_arrays(self._arrays.values())
        else:
            for name, buffer in self._arrays.values():
                yield from _array_definition(name, buffer.content)
        for (kind, fields), name in self._structs.items():
            yield f"\nstatic const {kind} {name} = {fields};"
        yield "\n\n"

    def _statements(self, calls: Iterable[Call], **names: str) -> list[str]:
        return [
            call.template.format(*map(self._argument, call.arguments), **names) for call in calls
        ]

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, Struct):
            return f"&{self._structs[argument.type, _literal(argument.fields)]}"
        if not isinstance(argument, View):
            return _literal(argument)
        buffer = argument.buffer
        base = f"{self._weights[buffer]}.at" if buffer in self._weights else buffer.name or "memory"
        offset, dtype = self._offsets.get(buffer, 0) // 4, np.dtype(buffer.dtype)
        if dtype != np.float32 and (buffer.working or dtype != np.int32):
            kind = f"{'const ' * (not buffer.working)}{dtype.name}_t"
            base, offset = f"({kind} *)({base} + {offset})" if offset else f"({kind} *){base}", 0
        offset += argument.offset
        return f"{base} + {offset}" if offset else base


def generate(
    graph: Graph,
    input_shape: Shape,
    compact: bool = False,
    raw: Raw | None = None,
    downloaded: bool = False,
    takes_pixels: bool = False,
) -> CSource:
    """The C of a flat graph. Too large a one raises ValueError, at once.

    With `raw`, it also gets `run_raw`, which takes that kind of sample. A `downloaded` program
    stores fewer weights, and has a function `expand_weights` to call before its first run. Unless
    it `takes_pixels`, a sample whose NaN would become a byte has NaN as its outputs.
    """
    count = sum(array.size for array in distinct_arrays(graph))
    if count > MOST_WEIGHTS:
        raise ValueError(
            f"this model has {count:,} weights, over the limit of {MOST_WEIGHTS:,} for C: "
            "run the artifact as it is, or export it to ONNX"
        )
    schedule, inputs = Schedule(compact, downloaded, takes_pixels), math.prod(input_shape)
    schedule.note_sharing(graph, input_shape)
    if downloaded:
        schedule.headers[expanding.HEADER] = None
    image = Image.of(graph, input_shape) if raw == "pixels" else None

    def calls_from(x: View) -> list[Call]:
        rest = graph
        if raw == "sound":
            rest, x = read_sound(graph, schedule, x)
        elif image and x.dtype == np.uint8:
            rest, x = image.rest, image.from_pixels(schedule, x)
        elif image and compact:
            rest, x = image.rest, image.from_floats(schedule, x)
        return _finish(rest, schedule, x)

    entries = [EntryPoint(calls_from(View.of(Buffer(inputs, "input"), input_shape)))]
    if raw:
        dtype = np.int16 if raw == "sound" else np.float32
        x = image.pixels(schedule) if image else schedule.new(input_shape, dtype=dtype)
        entries.append(EntryPoint(calls_from(x), x.buffer))
    return CSource(schedule, entries, inputs, math.prod(graph.output_shape(input_shape)))


def _finish(graph: Graph, schedule: Schedule, x: View) -> list[Call]:
    """Take the schedule's calls, with those that lead from `x` to the output."""
    try:
        y = emit_graph(graph, schedule, x)
    except FloatingPointError:
        raise ValueError("this model has weights beyond float32, which C computes in") from None
    is_new = y.buffer.working and y.buffer is not x.buffer
    if is_new and y.size == y.buffer.size and y.lies_in(range(len(y.sizes))):
        y.buffer.name = "output"
    else:
        schedule.copy(y, View.of(Buffer(y.size, "output"), y.sizes))
    if _sets_lost(schedule.calls):
        template = "for (isize i = 0; {lost} && i < {}; i++) output[i] = NAN;"
        schedule.statement("vector.h", template, y.size)
    calls, schedule.calls = schedule.calls, []
    return calls


def _sets_lost(calls: Iterable[Call]) -> bool:
    return any(LOST in call.template for call in calls)


def fingerprint(graph: Graph, input_shape: Shape, takes_pixels: bool = False) -> str:
    """A name for the text that `generate` would give, found in a fraction of its time.

    It covers every file of the package, so it does not matter which of them the generator uses.
    """
    generator = __version__, sorted(_stamps(_PACKAGE)), [each.c for each in FUNCTIONS.values()]
    digest = hashlib.sha256(repr([input_shape, takes_pixels, generator]).encode())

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
    data = content.reshape(-1).view(np.uint8)
    words = (np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data).view(np.uint32)
    yield f"\nNUMBERS({kind}, {len(words)}) {name} = {{BITS\n"
    whole = len(words) - len(words) % _WORDS_A_LINE
    for start in range(0, whole, _WORDS_A_LINE * _LINES_A_PIECE):
        end = min(start + _WORDS_A_LINE * _LINES_A_PIECE, whole)
        yield _lines(words[start:end].reshape(-1, _WORDS_A_LINE))
    yield (_lines(words[None, whole:]) if whole < len(words) else "") + "};\n"


def _expanded_arrays(arrays: Iterable[tuple[str, Buffer]]) -> Iterator[str]:
    """The weights in their smallest form, and the function that makes what the kernels read."""
    calls = []
    for name, buffer in arrays:
        stored: Array = buffer.content
        if buffer.expansion is None:
            yield from _array_definition(name, stored)
            continue
        scales, transform, steps = buffer.expansion
        parts = {f"stored_{name}": stored, f"scales_{name}": scales, f"transform_{name}": transform}
        for part, content in parts.items():
            yield from _array_definition(part, content)
        yield f"\nEXPANDED({buffer.bytes}) {name};\n"
        sizes = [len(stored), *transform.shape, stored[0].size // transform.shape[1], *steps]
        arguments = ", ".join(f"{each}.at" for each in (*parts, name))
        kernel = f"expand_{stored.dtype}_to_{np.dtype(buffer.dtype)}"
        calls.append(f"{kernel}((expansion){_literal(sizes)}, {arguments});")
    yield f"\nvoid expand_weights(void)\n{{\n{_indented(calls, 1)}}}\n"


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

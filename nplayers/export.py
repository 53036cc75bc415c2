"""Programs as C with its header; and, from other packages, as ONNX, an ES module or a page."""

import math
import os
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from nplayers import codegen
from nplayers.artifact import Program
from nplayers.artifact.instructions import input_notes, output_note, sample_rate
from nplayers.artifact.program import check_float32, check_program
from nplayers.files import C_MARK, check_replaceable, writing
from nplayers.onnx.exporting import to_onnx
from nplayers.runtime.quantized import is_quantized
from nplayers.web.exporting import to_html, to_mjs

__all__ = ["to_c", "to_html", "to_mjs", "to_onnx"]

STACK_BYTES = 8192
"""More than the stack that an optimized build uses, on any target that has been tried."""

# The source includes these, and a header of the same name beside it could be found first.
_STANDARD_HEADERS = ("math", "stddef", "stdint", "string")

_HEADER = """\
{mark} {name}.c needs only this header, libc's headers and libm.
 *
{notes}
 */

#ifndef {macro}_H_INCLUDED
#define {macro}_H_INCLUDED

#define {macro}_INPUT_SIZE {inputs} /* floats in one sample */
#define {macro}_OUTPUT_SIZE {outputs}
#define {macro}_WORKSPACE_BYTES {workspace} /* aligned to 64 bytes, with any content */
{rate}{raw_macros}{threshold}{names}
#ifdef __cplusplus
extern "C" {{
#endif

/* The three may not overlap. Any number of threads may call it, each with its own workspace. */
void {name}_run(const float *input, float *output, void *workspace);
{raw_function}
#ifdef __cplusplus
}}
#endif

#endif
"""

_RAW_MACROS = """\
#define {macro}_RAW_OFFSET {} /* where in the workspace {name}_run_raw finds its sample */
#define {macro}_RAW_BYTES {}
"""
_RATE = "#define {}_SAMPLE_RATE {} /* in Hz */\n"
_THRESHOLD = "#define {}_THRESHOLD {!r}f /* a larger output is an anomaly */\n"
_RAW_FUNCTION = """
/* The same, for a sample that you have put at byte {macro}_RAW_OFFSET of the workspace, which the
 * call may overwrite.
 * It is {sample}. */
void {name}_run_raw(float *output, void *workspace);
"""


def to_c(program: Program, path: str | os.PathLike[str], compact: bool = False) -> None:
    """Write a program from `fold` or `load` as `path`, which is NAME.c, and as NAME.h beside it.

    The function `NAME_run` computes one sample, with no heap, thread or writable global. A
    quantized program, or one of sound, also gets `NAME_run_raw`, which takes the sample as a device
    has it. The same program always gives the same bytes. `compact` is for a microcontroller: it
    keeps the weights and the workspace small, and lays integer layers out for a Cortex-M. Layers
    then work in place, and none uses Winograd's method, whose weights are up to 4 times as large.
    """
    check_program(program)
    source, name = Path(path), _name(Path(path))
    header = source.with_suffix(".h")
    for file in (source, header):
        check_replaceable(file, "c")
    generated = _generate(program, compact)
    check_float32(program, _target(compact))
    with writing(header, "c") as new_header, writing(source, "c") as new_source:
        new_header.write_text(
            _header(program, name, generated, compact), encoding="ascii", newline="\n"
        )
        with new_source.open("w", encoding="utf-8", newline="\n") as stream:
            stream.write(f'{C_MARK} {name}.h says how to use it. */\n\n#include "{name}.h"\n\n')
            stream.writelines(generated.text(f"{name}_run"))


def c_memory(program: Program, compact: bool = True) -> tuple[int, int]:
    """The bytes of flash that its C takes for weights, and of RAM for the workspace and the ends.

    Code and stack come on top. Too large a program raises ValueError.
    """
    generated = _generate(program, compact)
    return generated.weight_bytes, _ram(program, generated)


def describe_memory(program: Program, compact: bool) -> str:
    """The same in words. For a microcontroller, the flash includes an estimate of the code."""
    generated = _generate(program, compact)
    flash = f"{generated.weight_bytes:,} bytes of weights"
    if compact:
        total = (generated.weight_bytes + generated.code_bytes) / 1000
        flash = f"about {total:,.0f} kB of flash ({flash}, and the code)"
    return f"{flash}; {_ram(program, generated):,} bytes of RAM, besides the stack"


def _ram(program: Program, generated: codegen.CSource) -> int:
    inputs = 0 if generated.raw else math.prod(program.input_shape)
    return generated.workspace_bytes + 4 * (inputs + math.prod(program.output_shape))


def _generate(program: Program, compact: bool) -> codegen.CSource:
    raw: codegen.Raw | None = None
    if sample_rate(program):
        raw = "sound"
    elif is_quantized(program.graph, program.input_shape):
        raw = "pixels" if program.trained_on.takes_pixels else "floats"
    graph = program.tuned_for(_target(compact)).graph
    return codegen.generate(graph, program.input_shape, compact, raw, takes_pixels=raw == "pixels")


def _target(compact: bool) -> str:
    return "microcontroller" if compact else "c"


def _name(path: Path) -> str:
    if path.suffix != ".c":
        raise ValueError(f"the name of a C file ends in .c, unlike {path.name!r}")
    name = re.sub(r"\W+", "_", path.stem, flags=re.ASCII)
    if name.lower() in _STANDARD_HEADERS:
        raise ValueError(f"{name}.h is a standard header: name the file {name}_model.c")
    if name != path.stem or name[0].isdigit():
        name = name.strip("_")
        usable = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
        raise ValueError(
            f"{path.stem!r} is not a C identifier, and the file's name becomes the function's: "
            f"name it {usable}.c"
        )
    return name


def _header(program: Program, name: str, generated: codegen.CSource, compact: bool) -> str:
    macro, flags = name.upper(), "-O2, your processor's -mcpu," if compact else "-O3 -march=native"
    lists = {"CLASS": program.classes, "COLUMN": program.trained_on.columns}
    lists |= {f"CATEGORIES_{n}": names for n, names in program.trained_on.categories.items()}
    categories = f"{macro}_CATEGORIES_<column>_NAMES"
    # Users' names stay out of the comment, which they could end.
    notes = [
        f"The input has shape {program.input_shape}, in C order: the last axis varies fastest. "
        + " ".join(input_notes(program, f"{macro}_COLUMN_NAMES", categories)),
        f"The output has shape {program.output_shape}, in C order. {output_note(program)}",
        f"The weights take {generated.weight_bytes:,} bytes of constant memory. An optimized build "
        f"takes under {STACK_BYTES // 1024} kB of stack. For speed, build with GCC or Clang and "
        f"{flags} -ffp-contract=fast -fno-trapping-math, but never -ffast-math.",
    ]
    # A flag that was broken at a hyphen could not be copied.
    comment = textwrap.TextWrapper(99, " * ", " * ", break_on_hyphens=False)
    sample = f"floats, as {name}_run takes them"
    if program.trained_on.takes_pixels:
        sample = "an image's bytes from 0 to 255: row by row, a pixel's channels together"
    if rate := sample_rate(program):
        sample = f"{macro}_INPUT_SIZE of int16_t: one channel at {macro}_SAMPLE_RATE"
    raw, words = generated.raw, {"name": name, "macro": macro, "sample": sample}
    threshold = program.trained_on.threshold
    return _HEADER.format(
        rate=_RATE.format(macro, rate) if rate else "",
        threshold="" if threshold is None else _THRESHOLD.format(macro, float(threshold)),
        raw_macros=_RAW_MACROS.format(*raw, **words) if raw else "",
        raw_function=_RAW_FUNCTION.format(**words) if raw else "",
        mark=C_MARK,
        name=name,
        macro=macro,
        notes="\n *\n".join(map(comment.fill, notes)),
        inputs=math.prod(program.input_shape),
        outputs=math.prod(program.output_shape),
        workspace=generated.workspace_bytes,
        names="".join(_names(f"{macro}_{kind}", each) for kind, each in lists.items() if each),
    )


def _names(macro: str, names: Iterable[object]) -> str:
    lines = [f"    {_string(str(name))}, \\\n" for name in names]
    return (
        f"\n#define {macro}_COUNT {len(lines)}\n"
        f"/* In UTF-8. Use it as: static const char *const names[] = {macro}_NAMES; */\n"
        f"#define {macro}_NAMES {{ \\\n{''.join(lines)}}}\n"
    )


def _string(text: str) -> str:
    """A C string in which nothing can end it, end a comment, or form a trigraph."""
    plain = re.compile(rb"[\w .,:;()+=&'-]")
    data = text.encode(errors="backslashreplace")
    escaped = (chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in data)
    return f'"{"".join(escaped)}"'

"""A program as NAME.c and NAME.h, which need only libc's headers and libm."""

import math
import os
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from nplayers.files import check_replaceable, writing
from nplayers.runtime import Program, codegen
from nplayers.runtime.info import ModelInfo
from nplayers.runtime.predicting import task_of

from .feeding import feeding

STACK_BYTES = 8192
"""More than the stack that an optimised build uses, on any target that has been tried."""

_MARK = "/* Written by nplayers."
# The source includes these, and a header of the same name beside it could be found first.
_STANDARD_HEADERS = ("math", "stddef", "stdint", "string")
_FITTINGS = {"crop": "cropped to its middle", "pad": "padded with white", "stretch": "stretched"}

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
{names}
#ifdef __cplusplus
extern "C" {{
#endif

/* The three may not overlap. Any number of threads may call it, each with its own workspace. */
void {name}_run(const float *input, float *output, void *workspace);

#ifdef __cplusplus
}}
#endif

#endif
"""


def to_c(program: Program, path: str | os.PathLike[str], compact: bool = False) -> None:
    """Write a program from `fold` or `load` as `path`, which is NAME.c, and as NAME.h beside it.

    The function `NAME_run` computes one sample in float32, with no heap, thread or writable global.
    The same program always gives the same bytes. `compact` leaves out Winograd's method, whose
    weights are up to four times as large: it is for a microcontroller's flash.
    """
    if not isinstance(program, Program):
        raise TypeError(f"expected a program, not {type(program).__name__}: call fold on it first")
    source, name = Path(path), _name(Path(path))
    header = source.with_suffix(".h")
    for file in (source, header):
        _check_ours(file)
    planned = codegen.generate(program.stages, program.input_shape, compact)
    codegen.warn_if_rounded(program.dtype)
    with writing(header, "text") as new_header, writing(source, "text") as new_source:
        new_header.write_text(_header(program, name, planned), encoding="ascii", newline="\n")
        with new_source.open("w", encoding="utf-8", newline="\n") as stream:
            stream.write(f'{_MARK} {name}.h says how to use it. */\n\n#include "{name}.h"\n\n')
            stream.writelines(planned.text(f"{name}_run"))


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


def _check_ours(path: Path) -> None:
    """The header's name is implied, and either may be the user's own code."""
    check_replaceable(path, "text")
    if path.is_file():
        with path.open("rb") as stream:
            if stream.read(len(_MARK)) not in (b"", _MARK.encode()):
                raise FileExistsError(
                    f"{path} was not written by nplayers, and the export would overwrite it: "
                    "choose another name, or remove it first"
                )


def _header(program: Program, name: str, planned: codegen.CSource) -> str:
    macro, known = name.upper(), feeding(program) or {}
    lists = {"CLASS": program.classes, "COLUMN": known.get("columns")}
    notes = [
        " ".join(_input_notes(program, macro)),
        f"The output has shape {program.output_shape}, in C order: what the model's last layer "
        f"gives. {_output_note(program)}",
        f"The weights take {planned.weight_bytes:,} bytes of constant memory. An optimised build "
        f"takes under {STACK_BYTES // 1024} kB of stack. For speed, build with GCC or Clang and "
        "-O3 -march=native -ffp-contract=fast -fno-trapping-math, but never -ffast-math.",
    ]
    # A flag that was broken at a hyphen could not be copied.
    comment = textwrap.TextWrapper(99, " * ", " * ", break_on_hyphens=False)
    return _HEADER.format(
        mark=_MARK,
        name=name,
        macro=macro,
        notes="\n *\n".join(map(comment.fill, notes)),
        inputs=math.prod(program.input_shape),
        outputs=math.prod(program.output_shape),
        workspace=planned.workspace_bytes,
        names="".join(_names(f"{macro}_{kind}", each) for kind, each in lists.items() if each),
    )


def _input_notes(program: Program, macro: str) -> Iterable[str]:
    """Sentences made of numbers and our own words, since they go into a comment."""
    shape, known = program.input_shape, feeding(program) or {}
    yield f"The input has shape {shape}, in C order: the last axis varies fastest."
    if known.get("colour") in ("grey", "RGB"):
        yield f"It is one {known['colour']} picture, one whole plane after another, row by row."
        if fitting := _FITTINGS.get(str((program.preprocessing or {}).get("resize"))):
            yield f"In training, a picture of other proportions was {fitting}."
    if "columns" in known:
        yield f"Its first axis holds the raw readings of {macro}_COLUMN_NAMES."
    if "range" in known:
        low, high = map(float, known["range"])
        pixels = ": divide 8-bit pixels by 255" if "colour" in known and high == 1 else ""
        yield f"Its scale in training was from {low:g} to {high:g}{pixels}."
    elif (ModelInfo.of(program) or ModelInfo()).guessed_scale:
        yield "Scale and normalise it as for the file that the model was converted from."
        return
    else:
        yield "Its scale is that of the model's floats: divide 8-bit pixels by 255."
    yield "Any normalisation is inside the model."


def _output_note(program: Program) -> str:
    task = task_of(program)
    if task == "multilabel":
        threshold = 0.5 if "outputs" in program.report else 0
        return f"That is one score for each label, which applies if it is above {threshold}."
    if task == "regression":
        return "Those are the values that it predicts."
    return "For a classifier that is one score for each class, and the largest wins."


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

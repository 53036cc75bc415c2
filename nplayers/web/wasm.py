"""A program's C as WebAssembly. It needs no C library: `native/wasm/` stands in for one."""

import math
import os
import tempfile
from pathlib import Path

from nplayers import codegen
from nplayers.artifact import Program
from nplayers.artifact.program import check_float32
from nplayers.extras import how_to_install
from nplayers.native import BuildError, building, compilers

_FOLDER = building.FOLDER / "wasm"
_FLAGS = (
    *("--target=wasm32-freestanding", "-msimd128", "-mbulk-memory", "-mnontrapping-fptoint"),
    *("-std=gnu11", "-O2", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    *("-ffreestanding", "-nostdlib", "-Wl,--no-entry", "-Wl,--strip-all", f"-I{_FOLDER}"),
)


def build(program: Program) -> bytes:
    """The binary module, which exports its memory and the functions of `entry.c`."""
    command = compiler()
    program = program.tuned_for("c")
    shape, pixels = program.input_shape, program.trained_on.takes_pixels
    source = codegen.generate(program.graph, shape, downloaded=True, takes_pixels=pixels)
    check_float32(program)
    sizes = [
        f"-DINPUT_SIZE={math.prod(program.input_shape)}",
        f"-DOUTPUT_SIZE={math.prod(program.output_shape)}",
        f"-DWORKSPACE_BYTES={source.workspace_bytes}",
    ]
    entry = (_FOLDER / "entry.c").read_text(encoding="utf-8")
    return _compile([*command, *sizes], [*source.text("run_model"), entry])


def compiler() -> list[str]:
    """The first that has WebAssembly of the command that `CC` gives, Clang and the extra's.

    `CC` is for this machine's own code, so it need not have that target.
    """
    if os.environ.get("CC") and _builds_wasm(command := compilers.compiler()):
        return command
    if (clang := compilers.installed("clang")) and _builds_wasm([clang]):
        return [clang]
    if extra := compilers.extra_compiler():
        return extra
    raise BuildError(
        f"no compiler for WebAssembly was found: {how_to_install('compiler')}; or install Clang "
        "with its linker (apt install clang lld)"
    )


def _builds_wasm(command: list[str]) -> bool:
    """GCC and Apple's Clang have no such target, and others may lack its linker."""
    try:
        return _compile(command, []).startswith(b"\0asm")
    except BuildError:
        return False


def _compile(command: list[str], source: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "model.c").open("w", encoding="utf-8") as file:
            file.writelines(source)
        compilers.run_compiler([*command, *_FLAGS, "model.c"], built := Path(folder, "model.wasm"))
        return built.read_bytes()

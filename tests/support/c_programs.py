"""Building an exported model with a small `main`, and running it on samples."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.runtime.primitive import as_floats

STRICT = ["-Wall", "-Wextra", "-Werror"]
SANITIZED = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Builds the engine in a tenth of the time. Even at -O0, a compiler expands every INLINE template.
UNOPTIMIZED = "-O0 -Dalways_inline=unused"
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]

# A Cortex-M starts from a table of its stack and its first function, with the FPU off.
START = """
extern void _start(void);
static void reset(void)
{
    *(volatile unsigned *)0xe000ed88 |= 0xf << 20;
    __asm__ volatile("dsb; isb");
    _start();
}
__attribute__((section(".vectors"), used))
static void *const vectors[] = {(void *)0x20400000, reset};
"""

WASI = """
const wasi = new (require("node:wasi").WASI)({version: "preview1"});
const compiled = new WebAssembly.Module(require("node:fs").readFileSync("all.wasm"));
wasi.start(new WebAssembly.Instance(compiled, {wasi_snapshot_preview1: wasi.wasiImport}));
"""

# Each array has exactly its stated size, so that a sanitizer sees any access beyond it.
_CASE = """
#include "{name}.h"
static void try_{name}(void)
{{
    static const float samples[][{macro}_INPUT_SIZE] = {{{samples}}};
    static float input[{macro}_INPUT_SIZE], output[{macro}_OUTPUT_SIZE];
    static float workspace[{macro}_WORKSPACE_BYTES / 4] __attribute__((aligned(64)));
    for (unsigned n = 0; n < sizeof samples / sizeof input; n++) {{
        memcpy(input, samples[n], sizeof input);
        memset(workspace, 0xff, sizeof workspace); /* NaN */
        {name}_run(input, output, workspace);
        for (unsigned i = 0; i < {macro}_OUTPUT_SIZE; i++) printf("%.9g\\n", (double)output[i]);
    }}
}}
"""
_RAW_CASE = """
#include "{name}.h"
static void try_{name}(void)
{{
    static const unsigned char samples[][{macro}_RAW_BYTES] = {{{samples}}};
    static float output[{macro}_OUTPUT_SIZE];
    static float workspace[{macro}_WORKSPACE_BYTES / 4] __attribute__((aligned(64)));
    for (unsigned n = 0; n < sizeof samples / sizeof *samples; n++) {{
        memset(workspace, 0xff, sizeof workspace);
        memcpy((char *)workspace + {macro}_RAW_OFFSET, samples[n], sizeof *samples);
        {name}_run_raw(output, workspace);
        for (unsigned i = 0; i < {macro}_OUTPUT_SIZE; i++) printf("%.9g\\n", (double)output[i]);
    }}
}}
"""


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def write(folder, cases, raw=False, **options):
    """Export each (program, samples), with one `main` that runs them all. Gives the C files.

    With `raw`, it calls `NAME_run_raw` on the samples' bytes; uint8 ones have their channels first.
    """
    parts, names = ["#include <stdio.h>\n#include <string.h>\n"], []
    for program, samples in cases:
        names.append(name := f"model{len(names)}")
        nl.export.to_c(program, folder / f"{name}.c", **options)
        if raw:
            is_planar = samples.dtype == np.uint8 and samples.shape[1] <= 4
            laid_out = np.moveaxis(samples, 1, -1) if is_planar else samples
            rows = (", ".join(map(str, sample.tobytes())) for sample in laid_out)
        else:
            floats = as_floats(samples, np.float32) if samples.dtype == np.uint8 else samples
            rows = (", ".join(f"{float(v).hex()}f" for v in sample.ravel()) for sample in floats)
        listed, case = ", ".join(f"{{{row}}}" for row in rows), _RAW_CASE if raw else _CASE
        parts.append(case.format(name=name, macro=name.upper(), samples=listed))
    calls = "".join(f"try_{name}(); " for name in names)
    (folder / "main.c").write_text("".join(parts) + f"int main(void) {{ {calls}return 0; }}\n")
    return [f"{name}.c" for name in ("main", *names)]


def shell(folder, *command):
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1500)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run.stdout


def on_this_machine(folder, files, *flags, compiler="cc"):
    """What the C files print. So do the next three, for other processors."""
    need(compiler)
    shell(folder, compiler, *STRICT, *flags, *files, "-o", "all", "-lm")
    return shell(folder, "./all")


def on_64_bit_arm(folder, files, *flags):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    link = ["-static", "-o", "all", "-lm"]
    shell(folder, "aarch64-linux-gnu-gcc", *STRICT, "-O2", *flags, *files, *link)
    return shell(folder, "qemu-aarch64", "all")


def on_cortex_m(folder, files, *flags, target=CORTEX_M4):
    need("arm-none-eabi-gcc", "qemu-system-arm")
    (folder / "start.c").write_text(START)
    link = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-o", "all.elf", "-lm"]
    shell(folder, "arm-none-eabi-gcc", *STRICT, "-O2", *flags, *target, *files, "start.c", *link)
    board = ["-machine", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]
    return shell(folder, "qemu-system-arm", *board, "-kernel", "all.elf")


def on_webassembly(folder, files, *flags):
    need("clang", "wasm-ld", "node")
    if not Path("/usr/include/wasm32-wasi").is_dir():
        pytest.skip("needs wasi-libc")
    target = ["--target=wasm32-wasi", "--sysroot=/usr", *flags]
    shell(folder, "clang", *STRICT, "-O2", *target, *files, "-o", "all.wasm")
    return shell(folder, "node", "--experimental-wasi-unstable-preview1", "-e", WASI)


def check(printed, cases, tolerance=1e-4):
    """What `main` printed is what the programs give, to a fraction of the largest output."""
    numbers = np.array(printed.split(), float)
    for program, samples in cases:
        wanted = program(samples)
        found, numbers = numbers[: wanted.size], numbers[wanted.size :]
        assert_close(found.astype(np.float32).reshape(wanted.shape), wanted, tolerance)
    assert not numbers.size


def assert_close(found, wanted, tolerance=1e-4):
    for ours, theirs in zip(found, wanted, strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)

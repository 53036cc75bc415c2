"""Building an exported model with a small `main`, and running it on samples."""

import shutil
import subprocess

import numpy as np
import pytest

import nplayers as nl

STRICT = ["-Wall", "-Wextra", "-Werror"]
SANITIZED = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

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


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def write(folder, cases, **options):
    """Export each (program, samples), with one `main` that runs them all. Gives the C files."""
    parts, names = ["#include <stdio.h>\n#include <string.h>\n"], []
    for program, samples in cases:
        names.append(name := f"model{len(names)}")
        nl.export.to_c(program, folder / f"{name}.c", **options)
        rows = (", ".join(f"{float(v).hex()}f" for v in sample.ravel()) for sample in samples)
        listed = ", ".join(f"{{{row}}}" for row in rows)
        parts.append(_CASE.format(name=name, macro=name.upper(), samples=listed))
    calls = "".join(f"try_{name}(); " for name in names)
    (folder / "main.c").write_text("".join(parts) + f"int main(void) {{ {calls}return 0; }}\n")
    return [f"{name}.c" for name in ("main", *names)]


def shell(folder, *command):
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1500)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run.stdout


def check(printed, cases):
    """What `main` printed is what the programs give."""
    numbers = np.array(printed.split(), float)
    for program, samples in cases:
        wanted = program(samples)
        found, numbers = numbers[: wanted.size], numbers[wanted.size :]
        assert_close(found.reshape(wanted.shape), wanted)
    assert not numbers.size


def assert_close(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * scale)

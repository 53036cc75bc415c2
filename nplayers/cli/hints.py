"""The line with which a command suggests the next one."""

from pathlib import Path

from nplayers.artifact import Program
from nplayers.files import printable
from nplayers.reports import next_line
from nplayers.runtime.quantized import is_quantized
from nplayers.scoring.held_out import run_of


def print_next(program: Program, path: Path) -> None:
    """Print the next step from the artifact in `path` toward a device."""
    source = path.with_name("net.c")
    if "quantization" in program.report or is_quantized(program.graph, program.input_shape):
        words = ["export", path, source, "--compact"]
    elif (run := run_of(program, path)) is not None and run.is_of_run:
        words = ["quantize", path, path.with_stem(f"{path.stem}_int8")]  # The run names the data.
    else:
        words = ["export", path, source]
    print(printable(next_line(map(str, words))))

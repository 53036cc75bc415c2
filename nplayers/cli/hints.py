"""The line with which a command suggests the next one."""

from contextlib import suppress
from pathlib import Path

from nplayers.artifact import Program, load
from nplayers.artifact.hdf5 import ArtifactError
from nplayers.files import is_artifact, printable
from nplayers.reports import command_line, next_line, relative
from nplayers.runtime.quantized import is_quantized
from nplayers.scoring.held_out import find_run
from nplayers.training.run_folder import ARTIFACT, CHECKPOINT

# Few microcontrollers have more flash than this.
_FLASH_BYTES = 1_000_000


def next_step(program: Program, path: Path) -> str:
    """The next step from the artifact in `path` toward a device."""
    source, small = path.with_name("net.c"), path.with_stem(f"{path.stem}_int8")
    if "quantization" in program.report or is_quantized(program.graph, program.input_shape):
        if path.stat().st_size <= _FLASH_BYTES:
            return _line("export", path, source, "--compact")
        is_for_a_page = program.trained_on.takes_pixels and len(program.output_shape) == 1
        return _line("export", path, path.with_suffix(".html") if is_for_a_page else source)
    if _run_folder(program, path):
        return _line("quantize", path, small)  # The run names the data.
    quantize = command_line(["nplayers", "quantize", str(path), str(small), "--data", "SAMPLES"])
    return f"for int8: {printable(quantize)}\n{_line('export', path, source)}"


def after_robustness(program: Program, path: Path) -> str:
    """An attack, if the artifact has its checkpoint; or else the next step toward a device."""
    if folder := _run_folder(program, path):
        return _line("attack", relative(folder / CHECKPOINT))
    return next_step(program, path)


def after_attack(checkpoint: Path) -> str:
    """The next step from a checkpoint, or an artifact attacked by transfer, toward a device."""
    if is_artifact(checkpoint):
        return next_step(load(checkpoint), checkpoint)
    path = checkpoint.with_name(ARTIFACT)
    if checkpoint.name == CHECKPOINT:
        with suppress(OSError, ArtifactError):
            return next_step(load(path), path)
    return _line("fold", checkpoint, checkpoint.with_stem(f"{checkpoint.stem}_folded"))


def _run_folder(program: Program, path: Path) -> Path | None:
    run, folder = find_run(program, path)
    return folder if run is not None and run.is_of_run else None


def _line(*words: str | Path) -> str:
    return printable(next_line(map(str, words)))

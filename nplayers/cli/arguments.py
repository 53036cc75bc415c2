"""The flags that the declared options come to, and other arguments that commands share."""

import argparse
import ast
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nplayers.artifact import Program, load
from nplayers.kernels.engine import ENGINES, get_engine
from nplayers.options import DATA_OPTIONS, Kind, Option
from nplayers.scoring.held_out import Source
from nplayers.training.objective import LOSSES
from nplayers.training.optimizers import OPTIMIZERS, SCHEDULES
from nplayers.training.settings import OPTIONS

# The options whose values are the names in a table.
_CHOICES: dict[str, Collection[str]] = {
    "optimizer": OPTIMIZERS,
    "schedule": SCHEDULES,
    "loss": LOSSES,
}

# The headings of --help, in its order, by an option's group. The common flags come before them all.
_HEADINGS = {
    "model": "model",
    "data": "data",
    "images": "images",
    "tables": "tables",
    "recordings": "sensor recordings and sound",
    "anomalies": "anomaly detection",
    "training": "training (default: the model's recipe)",
    "augmentation": "augmentation (default: the model's recipe)",
    "validation": "validation and stopping",
    "hardware": "hardware",
}

# Any other suffix, as in model.v2, is only part of a name.
_FORMATS = """
    .onnx .h5 .hdf5 .hdf .c .tflite .lite .litert .pb .pbtxt .keras .pt .pth .pt2 .pte .ptl
    .torchscript .ckpt .safetensors .gguf .ggml .mlmodel .mlpackage .mlmodelc .engine .plan .trt
    .ort .xml .param .ncnn .mnn .rknn .dlc .hef .nnef .caffemodel .pdmodel .pmml .npz .npy .pkl
    .pickle .joblib .mat .json .yaml .yml .txt .csv .xlsx .xls .ods .parquet .feather .zip .gz .tar
    .png .jpg .jpeg .pdf .html .py .js .wasm .h .cc .cpp .hpp .ino .rs .so .dll
    .htm .mjs .cjs .ts .mts
"""


@functools.lru_cache(1)
def _groups(parser: argparse.ArgumentParser) -> dict[str, Callable[..., object]]:
    """Each group's `add_argument`. A heading without flags is not shown."""
    made = {name: parser.add_argument_group(heading) for name, heading in _HEADINGS.items()}
    return {"common": parser.add_argument} | {name: g.add_argument for name, g in made.items()}


def add_device_argument(parser: argparse.ArgumentParser, artifacts: bool = False) -> None:
    """Add --device and --engine. A command that runs `artifacts` opens them by `load_program`."""
    parser.set_defaults(runs_artifacts=artifacts)
    add = _groups(parser)["hardware"]
    add(
        "--device",
        choices=("cpu", "cuda", "auto"),
        default="cpu",
        help="where to compute; auto takes a GPU if there is one (default: cpu)",
    )
    meaning = "c compiles the model first" if artifacts else "auto trains in C if it can be built"
    add(
        "--engine",
        choices=ENGINES,
        help=f"{meaning} (default: NPLAYERS_ENGINE, or else auto)",
    )


def load_program(path: Path, args: argparse.Namespace) -> Program:
    """An artifact on the chosen device; on the CPU, compiled if the engine is c."""
    program = load(path, device=args.device)
    compiled = (args.engine or get_engine()) == "c" and program.device == "cpu"
    return program.compile() if compiled else program


def positive(text: str) -> int:
    """An argument type: a whole number, 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def key_value(text: str) -> tuple[str, Any]:
    """An argument type: KEY=VALUE, where the value is a Python literal, true, false or text."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        parsed = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        parsed = value
    return key.replace("-", "_"), parsed


def _image_size(text: str) -> int | tuple[int, int]:
    height, cross, width = text.lower().partition("x")
    return (positive(height), positive(width)) if cross else positive(text)


def _validation(text: str) -> float | str:
    if text in ("auto", "test"):
        return text
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        message = f"expected a count, a fraction, auto or test, not {text!r}"
        raise argparse.ArgumentTypeError(message) from None


# How argparse reads each kind of option.
_KINDS: dict[Kind, dict[str, Any]] = {
    "text": {},
    "int": {"type": int},
    "count": {"type": positive},
    "float": {"type": float},
    "floats": {"type": float, "nargs": "+"},
    "switch": {"action": argparse.BooleanOptionalAction},
    "present": {"action": "store_true", "default": None},
    "file": {"nargs": "?", "const": True, "metavar": "FILE"},
    "pairs": {"type": key_value, "action": "append", "metavar": "KEY=VALUE"},
    "columns": {"nargs": "+", "action": "extend", "metavar": "COLUMN"},
    "size": {"type": _image_size},
    "validation": {"type": _validation},
}


def add_options(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    """Add a flag for each option, which `given_options` reads."""
    for name, option in options.items():
        own: dict[str, Any] = {
            "metavar": option.metavar,
            "choices": _CHOICES.get(name, option.choices),
        }
        keywords = _KINDS[option.kind] | {key: value for key, value in own.items() if value}
        _groups(parser)[option.group](
            option.flag_for(name), dest=name, help=option.help, **keywords
        )


def given_options(args: argparse.Namespace, options: Mapping[str, Option]) -> dict[str, Any]:
    """The values of those `options` that the command line gives."""
    given = {name: value for name in options if (value := getattr(args, name, None)) is not None}
    return {k: dict(value) if options[k].kind == "pairs" else value for k, value in given.items()}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --dataset, --data and the readers' options."""
    data = replace(OPTIONS["data"], help="the data's file, folder or archive (default: the run's)")
    add_options(parser, {"data": data, "dataset": OPTIONS["dataset"]} | DATA_OPTIONS)


def add_comparison_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    """Add the flags for the data and the report, whose folder is `out` by default."""
    parser.add_argument(
        "--out", type=Path, default=out, metavar="DIR", help=f"the report's folder (default: {out})"
    )
    parser.add_argument(
        "--split", metavar="NAME", help="what to score on (default: test, or else val)"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="use only N of the images")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    parser.add_argument(
        "--batch-size", type=positive, default=128, metavar="N", help="(default: 128)"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    add_data_arguments(parser)


def given_source(args: argparse.Namespace) -> Source:
    """The data to score on, as the command line names it."""
    return Source(args.dataset, args.data, args.split, given_options(args, DATA_OPTIONS))


def add_run_arguments(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    """Add the flags of a run or a sweep: where it computes, `options`, and the readers' options."""
    add_device_argument(parser)
    _groups(parser)["hardware"](
        "--threads",
        type=positive,
        metavar="N",
        help="threads per process (default: the cores, divided among the processes)",
    )
    parser.add_argument("--quiet", action="store_true", help="print no progress")
    # The help lists the data first.
    add_options(parser, {"data": options["data"]} | DATA_OPTIONS | dict(options))


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Settings` that the command line sets."""
    readers = given_options(args, DATA_OPTIONS)
    return given_options(args, OPTIONS) | ({"data_options": readers} if readers else {})


def check_suffix(path: Path, own: Collection[str], formats: str) -> None:
    """Refuse `path` if its suffix is a format's but not one of `own`, which `formats` words."""
    if (suffix := path.suffix.lower()) in _FORMATS.split() and suffix not in own:
        raise ValueError(f"cannot write {suffix} files: {formats}")

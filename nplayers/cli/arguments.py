"""Arguments that several commands share: the device, the model, the data and the output's name."""

import argparse
import ast
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.artifact import Program, load
from nplayers.kernels.engine import ENGINES, get_engine
from nplayers.layers import Module
from nplayers.training import load_checkpoint, read_checkpoint
from nplayers.training.preparation import rebuild_model

_DATA_OPTIONS = (
    *("image_size", "channels", "resize", "white", "labels", "test_size", "skip_unreadable"),
    *("task", "target", "ignore", "window", "hop", "encoding", "sheet", "decimal"),
)

# Any other suffix, as in model.v2, is only part of a name.
_FORMATS = """
    .onnx .h5 .hdf5 .hdf .c .tflite .lite .litert .pb .pbtxt .keras .pt .pth .pt2 .pte .ptl
    .torchscript .ckpt .safetensors .gguf .ggml .mlmodel .mlpackage .mlmodelc .engine .plan .trt
    .ort .xml .param .ncnn .mnn .rknn .dlc .hef .nnef .caffemodel .pdmodel .pmml .npz .npy .pkl
    .pickle .joblib .mat .json .yaml .yml .txt .csv .xlsx .xls .ods .parquet .feather .zip .gz .tar
    .png .jpg .jpeg .pdf .html .py .js .wasm .h .cc .cpp .hpp .ino .rs .so .dll
"""


def add_device_argument(parser: argparse.ArgumentParser, artifacts: bool = False) -> None:
    """Add --device and --engine. A command that runs `artifacts` opens them by `load_program`."""
    parser.set_defaults(runs_artifacts=artifacts)
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda", "auto"),
        default="cpu",
        help="where to compute; auto takes a GPU if there is one (default: cpu)",
    )
    meaning = "c compiles the model first" if artifacts else "auto trains in C if it can be built"
    parser.add_argument(
        "--engine",
        choices=ENGINES,
        help=f"{meaning} (default: NPLAYERS_ENGINE, or else auto)",
    )


def load_program(path: Path, args: argparse.Namespace) -> Program:
    """An artifact on the chosen device; on the CPU, compiled if the engine is c."""
    program = load(path, device=args.device)
    compiled = (args.engine or get_engine()) == "c" and program.device == "cpu"
    return program.compile() if compiled else program


def load_model(checkpoint: str | os.PathLike[str], model: str | None = None) -> Module:
    """A checkpoint's model, in evaluation mode.

    `model` is the `file.py:function` that it was trained from. It is needed only for a user's own
    layers, since a checkpoint holds no code and never causes any to run.
    """
    if model is None:
        return load_checkpoint(checkpoint)
    return load_checkpoint(checkpoint, rebuild_model(model, read_checkpoint(checkpoint)))


def name_outputs(classes: list[str], outputs: int) -> list[str]:
    """`classes`, then numbers: the data may know of fewer classes than a model has outputs."""
    return classes + [str(number) for number in range(len(classes), outputs)]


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


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --dataset, --data and the readers' options, which `load_split` reads."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "--dataset",
        choices=datasets.NAMES,
        metavar="NAME",
        help=f"{', '.join(datasets.NAMES)} (default: what --data holds); shapes is generated",
    )
    group.add_argument(
        "--data",
        metavar="PATH",
        help="the data's file, folder or archive (default: a published set is downloaded)",
    )
    group.add_argument(
        "--image-size", type=_image_size, metavar="N|HxW", help="resize images to N×N or H×W"
    )
    group.add_argument("--channels", type=int, choices=(1, 3), help="make images grey or colour")
    group.add_argument(
        "--resize", choices=("crop", "pad", "stretch"), help="how to change an image's proportions"
    )
    group.add_argument(
        "--white",
        type=float,
        metavar="VALUE",
        help="what stands for white in 16- and 32-bit images",
    )
    group.add_argument(
        "--labels",
        choices=("fine", "coarse", "folders"),
        help="CIFAR-100's 100 or 20 classes; or for images, their folders' names, despite a table",
    )
    group.add_argument(
        "--test-size",
        type=float,
        metavar="SHARE",
        help="of a folder, npz or table without splits, to hold out for testing (default: 0.2)",
    )
    group.add_argument(
        "--skip-unreadable",
        action="store_true",
        default=None,
        help="leave out and count the images that cannot be read",
    )
    group.add_argument(
        "--task",
        choices=datasets.TASKS,
        help="one class a sample, several labels, or quantities (default: what the data says)",
    )
    tables = parser.add_argument_group("tables")
    for flag, meaning in (("--target", "to predict"), ("--ignore", "that are not inputs")):
        tables.add_argument(
            flag, nargs="+", action="extend", metavar="COLUMN", help=f"the columns {meaning}"
        )
    tables.add_argument(
        "--window",
        type=positive,
        metavar="STEPS",
        help="cut a recording into samples of this length",
    )
    tables.add_argument("--hop", type=positive, metavar="STEPS", help="from one window to the next")
    add_table_arguments(tables)


def add_table_arguments(group: argparse._ArgumentGroup) -> None:
    """Add the flags that say how a table's file is written."""
    group.add_argument(
        "--encoding", metavar="NAME", help="of text, such as cp1252 (default: UTF-8)"
    )
    group.add_argument("--sheet", metavar="NAME", help="of an .xlsx file")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma")


def data_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `datasets.load` that the command line gives."""
    return {key: getattr(args, key) for key in _DATA_OPTIONS if getattr(args, key) is not None}


def _image_size(text: str) -> int | tuple[int, int]:
    height, cross, width = text.lower().partition("x")
    return (positive(height), positive(width)) if cross else positive(text)


def check_suffix(path: Path, own: Collection[str], formats: str) -> None:
    """Refuse `path` if its suffix is a format's but not one of `own`, which `formats` words."""
    if (suffix := path.suffix.lower()) in _FORMATS.split() and suffix not in own:
        raise ValueError(f"cannot write {suffix} files: {formats}")

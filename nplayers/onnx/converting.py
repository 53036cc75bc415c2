"""From an ONNX file to an artifact that takes images and names its classes."""

import importlib.util
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Shape
from nplayers.datasets.images.preprocessing import describe_preprocessing, is_image_shape
from nplayers.datasets.paths import read_lines
from nplayers.files import check_replaceable
from nplayers.folding import fold
from nplayers.layers import Flatten, Sequential
from nplayers.layers.module import graph_of
from nplayers.runtime.quantized import is_quantized

from .checking import RuntimeRefusal, compare_with_runtime
from .importing import from_onnx
from .network import ImageInput, Imported

_BGR = ("image.bitmappixelformat", "bgr8")


def convert_onnx(
    path: Path,
    out: Path,
    input_shape: Sequence[int] | None = None,
    *,
    pixels: Sequence[float] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    channels_last: bool = False,
    classes: Path | None = None,
    task: str | None = None,
    output: str | None = None,
    per_sample: bool = False,
    check: bool = True,
    **options: Any,
) -> Program:
    """Fold the ONNX file `path` into the artifact `out`, as `nplayers fold` does with these flags.

    With `check`, one that differs from ONNX Runtime is not saved. `options` go to `fold`.
    """
    check_replaceable(out, "artifact")
    model = from_onnx(path, input_shape, output=output, per_sample=per_sample)
    side = math.isqrt(math.prod(model.input_shape))
    if pixels and input_shape is None and model.input_shape == (side * side,):
        model = from_onnx(path, (1, side, side), output=output, per_sample=per_sample)
    image = {"pixels": pixels, "mean": mean, "std": std, "channels_last": channels_last}
    given: dict[str, Any] = {name: value for name, value in image.items() if value}
    has_bgr = any((key.lower(), value.lower()) == _BGR for key, value in model.metadata.items())
    front = ImageInput(model.input_shape, **given, bgr=has_bgr and bool(pixels))
    shape, outputs = front.input_shape, model.output_shape(model.input_shape)
    if pixels and front.hint:
        raise ValueError(f"--pixels is for images, and these have the shape {shape}{front.hint}")
    is_vector = len(outputs) > 1 and math.prod(outputs) in outputs
    flatten = [Flatten()] if (pixels or classes) and is_vector else []
    whole = Sequential(front.to(dtype=model.dtype), model, *flatten)
    whole.trained_on = info = _described(model, shape, math.prod(outputs), classes, task, given)
    if model.dtype != np.float32 and is_quantized(graph_of(whole, shape), shape):
        whole.to(dtype=np.float32)
    program = fold(whole, shape, classes=info.classes or None, **options)
    if info.guessed_scale and (front.hint or is_image_shape(shape)):
        last = " and --channels-last" if front.hint else ""
        print(f"It takes floats as the file does. For images, add --pixels BLACK WHITE{last}.")
    if check:
        _check(program, path, front, model, per_sample)
    program.save(out)
    return program


def _described(
    model: Imported,
    shape: Shape,
    outputs: int,
    names: Path | None,
    asked: str | None,
    image: Mapping[str, Any],
) -> ModelInfo:
    """What the file says of itself, with what the caller says."""
    info = ModelInfo.of(model)
    classes, task = (read_lines(names) if names else info.classes, asked or info.task)
    if outputs == 1 and asked == "classification":
        classes = classes or ["0", "1"]
    if task != "anomaly":
        info = replace(info, task=task, threshold=None, false_alarms=None)
    alarms: dict[str, Any] = {"threshold": info.threshold, "false_alarms": info.false_alarms}
    described = ModelInfo(task, classes, guessed_scale="pixels" not in image, **alarms)
    if "pixels" in image:
        resize = (info.preprocessing or {}).get("resize", "crop")
        steps = describe_preprocessing(shape, resize) if is_image_shape(shape) else None
        return replace(described, preprocessing=steps, low=0.0, high=1.0)
    return described if image else replace(info, task=task, classes=classes)


def _check(
    program: Program, path: Path, front: ImageInput, model: Imported, per_sample: bool
) -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        print("not checked against ONNX Runtime: pip install onnxruntime for that")
        return
    try:
        difference = compare_with_runtime(program, path, front, model, per_sample)
    except RuntimeRefusal as error:
        warnings.warn(f"not checked, since ONNX Runtime cannot run {path}: {error}", stacklevel=2)
        return
    if not difference.acceptable:
        raise ValueError(
            f"the converted model differs from ONNX Runtime by {difference}, so it was not saved; "
            "--no-check saves it anyway"
        )
    print(f"largest difference from ONNX Runtime on random inputs: {difference}")

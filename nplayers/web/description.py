"""What the JavaScript must know of a program: how to make its samples, and name its outputs."""

from typing import Any

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.info import LOGITS, ModelInfo
from nplayers.artifact.inputs import check_scale, fills_gaps
from nplayers.artifact.predicting import Predictor
from nplayers.datasets.images.preprocessing import is_image_shape, on_scale_of, preprocessing_for
from nplayers.datasets.tables.schema import Schema

# A row of more numbers than this, with no names, is sooner read from a file than typed.
_MAX_UNNAMED_FIELDS = 32


def describe(program: Program) -> dict[str, Any]:
    """The constant `MODEL` of the JavaScript, as plain data.

    At most one of `image`, `audio`, `columns` and `csv` is set, which says what the model reads.
    """
    info, shape = program.trained_on.shipped(), program.input_shape
    gaps = np.full((1, *shape), np.nan, np.float32)
    return {
        "inputShape": shape,
        "outputShape": program.output_shape,
        "task": info.task_for(program.output_shape),
        "outputKind": info.outputs or LOGITS,
        "classes": info.classes or None,
        "names": Predictor(program).output_names if len(program.output_shape) < 2 else None,
        "threshold": info.threshold,
        "falseAlarms": info.false_alarms,
        "takesPixels": info.takes_pixels and info.range == (0, 1),
        "fillsGaps": len(shape) == 1 and fills_gaps(program.graph, gaps),
        **dict.fromkeys(("image", "audio", "columns", "csv")),
        **_reader(program, info),
    }


def _reader(program: Program, info: ModelInfo) -> dict[str, Any]:
    shape, schema = program.input_shape, Schema.stored_in(info.preprocessing)
    if is_image_shape(shape):
        return {"image": _image_recipe(program)}
    if audio := (info.preprocessing or {}).get("audio"):
        return {"audio": audio}
    if len(shape) == 1 and (schema.columns or shape[0] <= _MAX_UNNAMED_FIELDS):
        return {"columns": [_column(info, schema, place) for place in range(shape[0])]}
    if len(shape) not in (1, 2):
        return {}
    kept = ("columns", "width", "interval", "sources", "ranges", "smallest")
    windows = {
        "hop": schema.hop or max(1, shape[-1] // 2),
        "shortest": schema.shortest or shape[-1],
    }
    return {"csv": {name: getattr(schema, name) for name in kept} | windows}


def _image_recipe(program: Program) -> dict[str, Any]:
    """Its preprocessing, with the value of white; or the `problem` that rules images out."""
    pixels = on_scale_of(program.preprocessing, np.full((1, *program.input_shape), 255, np.uint8))
    try:
        check_scale(pixels, program.trained_on)
    except ValueError as error:
        return {"problem": str(error)}
    return preprocessing_for(program) | {"brightest": 1 if pixels.dtype == np.uint8 else 255}


def _column(info: ModelInfo, schema: Schema, place: int) -> dict[str, Any]:
    categories = info.categories.get(place)
    return {
        "name": schema.columns[place] if schema.columns else f"column {place + 1}",
        "categories": categories,
        "range": schema.ranges[place] if schema.ranges and categories is None else None,
        "unit": schema.units[place] if schema.units else "",
    }

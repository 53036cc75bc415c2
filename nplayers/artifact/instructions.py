"""How to feed an exported model and read its outputs, for someone who has only the file."""

import math
from collections.abc import Iterator
from typing import Any

from .info import LOGITS, PROBABILITIES
from .program import Program

_LAYOUTS = {1: "NC", 2: "NCL", 3: "NCHW", 4: "NCDHW"}
_COLORS = {1: "grey", 3: "RGB"}
_FITTINGS = {"crop": "center-cropped", "pad": "padded with white", "stretch": "stretched"}
_CATEGORIES = "the metadata's preprocessing.table.categories"


def sample_rate(program: Program) -> int | None:
    """The rate in Hz of a program that takes sound."""
    audio = (program.preprocessing or {}).get("audio")
    return int(audio["sample_rate"]) if audio else None


def feeding(program: Program) -> dict[str, Any] | None:
    """What is known of the input, as plain data; None for a bare vector, which explains itself."""
    shape, info, known = program.input_shape, program.trained_on.shipped(), dict[str, Any]()
    if "shape" in (info.preprocessing or {}) and shape[0] in _COLORS:
        known["colour"] = _COLORS[shape[0]]
    if info.range is not None:
        known["range"] = [float(end) for end in info.range]
    if info.columns:
        known["columns"] = info.columns
    if rate := sample_rate(program):
        known["sample_rate"] = rate
    if not known and len(shape) < 2:
        return None
    return {"dtype": "float32", "layout": _LAYOUTS.get(len(shape)), "shape": shape, **known}


def instructions(program: Program) -> str:
    """The same in words, and what the outputs are, for a runtime that takes batches."""
    shape, columns = program.input_shape, program.trained_on.columns
    sizes = ", ".join(map(str, ("batch", *shape)))
    first = f"Feed float32 of shape ({sizes}){', channels first' if len(shape) > 1 else ''}."
    return " ".join(
        [first, *input_notes(program, ", ".join(columns or ()), _CATEGORIES), output_note(program)]
    )


def input_notes(program: Program, columns: str, categories: str) -> Iterator[str]:
    """Sentences on a sample, of numbers and our own words but for the two that name those lists."""
    shape, info, known = program.input_shape, program.trained_on, feeding(program) or {}
    if "colour" in known:
        yield f"Images are {known['colour']}, one whole plane after another, row by row."
        if fitting := _FITTINGS.get(str((info.preprocessing or {}).get("resize"))):
            yield f"In training, an image of another aspect ratio was {fitting}."
        if fraction := (info.preprocessing or {}).get("crop_fraction"):
            yield f"Each was cropped to the central {float(fraction):.1%} of its shorter side."
    if "columns" in known:
        yield f"A sample's first axis holds the raw readings of {columns}."
    if info.categories:
        yield (
            f"Give a category as its index from 0 in {categories}. Give NaN for one that is not "
            "listed, and for a missing value."
        )
    if "sample_rate" in known:
        yield (
            f"It is one channel of sound at {known['sample_rate']} Hz, from -1 to 1: divide int16 "
            "by 32768. Put zeros after a shorter sound."
        )
    elif "range" in known and "columns" not in known:
        pixels = ": divide 8-bit pixels by 255" if info.takes_pixels else ""
        low, high = known["range"]
        yield f"It was trained on values from {low:g} to {high:g}{pixels}."
    elif info.guessed_scale:
        yield "Scale and normalize it as for the file that it was converted from."
        return
    elif len(shape) == 3 and shape[0] in _COLORS:
        yield (
            f"If it was trained on images that nplayers read, they are {_COLORS[shape[0]]}, "
            "from 0 to 1: divide 8-bit pixels by 255."
        )
    yield "Any normalization is inside the model."


def output_note(program: Program) -> str:
    """A sentence on what the outputs mean."""
    info, shape = program.trained_on, program.output_shape
    task, are_logits = info.task_for(shape), info.outputs == LOGITS
    if task == "anomaly":
        return f"It is a score of how unusual the sample is: {info.alarm_rule()}."
    if task == "regression":
        return "The outputs are the values that it predicts."
    score, threshold = ("logit", 0) if are_logits else ("probability", 0.5)
    if task == "multilabel":
        return f"It gives one {score} for each label, which applies if it is above {threshold}."
    if task == "segmentation":
        if shape[0] == 1:
            return f"It gives the second class's {score} at each place: above {threshold}, it wins."
        return f"It gives one map of {score} values for each class. At each place the largest wins."
    if math.prod(shape) == 1:
        return f"It gives the second class's {score}, and that wins if it is above {threshold}."
    if info.outputs == PROBABILITIES:
        return "It gives one probability for each class, and the largest wins."
    softmax = " Their softmax gives the probabilities." * are_logits
    return f"A classifier gives one {score} for each class, and the largest wins.{softmax}"

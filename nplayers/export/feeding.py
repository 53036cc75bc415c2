"""How to feed an exported model, for someone who has the file and nothing else."""

from typing import Any

from nplayers.runtime import Program
from nplayers.runtime.info import ModelInfo

_LAYOUTS = {1: "NC", 2: "NCL", 3: "NCHW", 4: "NCDHW"}
_COLOURS = {1: "grey", 3: "RGB"}


def feeding(program: Program) -> dict[str, Any] | None:
    """What is known of the input, as plain data; None for a bare vector, which explains itself."""
    shape, steps = program.input_shape, program.preprocessing or {}
    record, known = ModelInfo.of(program) or ModelInfo(), dict[str, Any]()
    if "shape" in steps and shape[0] in _COLOURS:
        known["colour"] = _COLOURS[shape[0]]
    if record.low is not None and record.high is not None:
        known["range"] = [record.low, record.high]
    elif "range" in steps or "shape" in steps:
        known["range"] = steps.get("range", [0, 1])
    if columns := steps.get("table", {}).get("columns"):
        known["columns"] = columns
    if not known and len(shape) < 2:
        return None
    return {"dtype": "float32", "layout": _LAYOUTS.get(len(shape)), "shape": shape, **known}


def instructions(program: Program) -> str:
    """The same in words."""
    shape, known = program.input_shape, feeding(program) or {}
    sizes = ", ".join(map(str, ("batch", *shape)))
    words = [f"Feed float32 of shape ({sizes}){', channels first' if len(shape) > 1 else ''}."]
    if (ModelInfo.of(program) or ModelInfo()).guessed_scale:
        return f"{words[0]} Scale and normalise it as for the file that it was converted from."
    if "colour" in known:
        words.append(f"Pictures are {known['colour']}.")
    elif len(shape) == 3 and shape[0] in _COLOURS and "range" not in known:
        words.append(
            f"If it was trained on pictures that nplayers read, they are {_COLOURS[shape[0]]}, "
            "from 0 to 1: divide uint8 pixels by 255."
        )
    if "columns" in known:
        words.append(f"Axis 1 holds {', '.join(known['columns'])}.")
    if "range" in known:
        low, high = known["range"]
        pixels = (
            ": divide uint8 pixels by 255" if "colour" in known and (low, high) == (0, 1) else ""
        )
        words.append(f"It was trained on values from {low:g} to {high:g}{pixels}.")
    return " ".join([*words, "Any normalisation is inside the model."])

"""Fingerprints of samples, networks and arguments, by which a run is known again."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Array
from nplayers.datasets import Dataset
from nplayers.datasets.statistics import chunks, sample_hashes
from nplayers.layers import Conv1d, Conv2d, Conv3d, Module
from nplayers.layers.config import config_of, describe, library_class
from nplayers.runtime import Graph
from nplayers.runtime.quantized import weight_names
from nplayers.tracing import is_library

from .evaluation import traced
from .objective import function_name

# A larger array, such as an image that an augmentation mixes in, is known by its shape alone.
_MOST_NUMBERS = 4096

# The hashes that a record keeps. Each costs a checkpoint 16 bytes.
_SKETCH_SIZE = 1 << 16
# A sketch with fewer hashes than this holds every sample's, whichever release wrote it.
_SURELY_WHOLE = 128
_ACTIVATIONS = ("rectifier", "clip", "binarize", "elementwise", "softmax")


def arguments_of(part: object, role: str) -> dict[str, Any]:
    """The keywords of a partial function, or the arguments that an object keeps under their names.

    Those that its `state_dict` holds change as it runs, and are left out.
    """
    if isinstance(part, partial):
        given = part.keywords
    else:
        kept = getattr(part, "__dict__", {})
        state = part.state_dict() if hasattr(part, "state_dict") else {}
        names = inspect.signature(type(part).__init__).parameters
        given = {name: kept[name] for name in names if name in kept and name not in state}
    return {f"the {role}'s {name}": plain(value) for name, value in given.items()}


def plain(value: object) -> Any:
    """Text and numbers as JSON gives them back. Anything else is known only by its name."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return function_name(value)
    array = np.asarray(value)
    comparable = array.dtype.kind in "biuf" and not np.isnan(array).any()
    return array.tolist() if comparable and array.size <= _MOST_NUMBERS else str(array.shape)


def record_training(model: Module, train: Dataset, source: Mapping[str, Any]) -> ModelInfo:
    """What `model` is to remember of `train`. `source` may be the settings of a whole run."""
    hashes, (low, high) = sample_hashes(train), _range(train)
    dataset, options = source.get("dataset"), source.get("data_options")
    return ModelInfo(
        task=train.task,
        classes=list(train.classes),
        input_shape=list(train.sample_shape),
        dtype=train.dtype.name,
        preprocessing=train.preprocessing,
        low=low,
        high=high,
        dataset=dataset if isinstance(dataset, str) else None,
        options=options if isinstance(options, dict) else {},
        split_by=train.split_by or "random",
        samples=_digest(hashes, train.labels),
        network=_digest(np.frombuffer(json.dumps(layers_of(model)).encode(), np.uint8)),
        sketch=np.unique(hashes)[:_SKETCH_SIZE].astype(">u8").tobytes().hex(),
    )


def fingerprint(data: Dataset | None) -> str | None:
    """A hash of the samples and their targets, in their order."""
    return None if data is None else _digest(sample_hashes(data), data.labels)


def layers_of(model: Module) -> dict[str, str]:
    """Each layer by its dotted name, as it would be typed."""
    return {name: _constructor_call(layer) for name, layer in model.named_modules()}


def trained_on_already(data: Dataset, record: ModelInfo) -> tuple[Array, float]:
    """Which samples a model is known to have trained on, and the likely fraction of the others.

    The samples whose hashes are as low as the sketch's are a random draw from `data`, and each of
    them that training saw is in the sketch. So they give an estimate for the others.
    """
    sketch, hashes = np.frombuffer(bytes.fromhex(record.sketch), ">u8"), sample_hashes(data)
    known = np.isin(hashes, sketch)
    if len(sketch) < _SURELY_WHOLE or not (drawn := hashes <= sketch.max()).any():
        return known, 0.0
    return known, float(known[drawn].mean() * (~drawn).sum() / max(1, (~known).sum()))


def layer_change(saved: Mapping[str, str], given: Mapping[str, str]) -> str | None:
    """The first difference between two results of `layers_of`, in words."""
    for name in {**saved, **given}:
        if (old := saved.get(name, "absent")) != (new := given.get(name, "absent")):
            return f"{f'layer {name}' if name else 'the model'} was {old}, not {new}"
    return None


def forward_of(model: Module, shape: Sequence[int]) -> dict[str, Any]:
    """What a `forward` of the user's own does that its layers' arguments do not show."""
    if not shape or is_library_only(model) or (graph := traced(model, shape)) is None:
        return {}
    stages = (stage for stage, _ in graph.walk(tuple(shape)))
    names = {
        "leaky " * (getattr(stage, "slope", None) is not None)
        + getattr(stage, "function", stage.kind)
        for stage in stages
        if stage.kind in _ACTIVATIONS
    }
    # How a norm is spelt may change between releases.
    return {"activations": sorted(names - {"power"}), "connections": _connections(graph)}


def _connections(graph: Graph) -> int:
    """How many pairs, of the input, the layers with weights and the output, feed one another."""
    sources, count = [{0}], 0
    for made, (step, inputs) in enumerate(graph.nodes, 1):
        sources.append(set[int]().union(*(sources[value] for value in inputs)))
        if step.inner() or weight_names(type(step)):
            count, sources[made] = count + len(sources[made]), {made}
    return count + len(sources[-1])


def is_library_only(model: Module) -> bool:
    """Whether the layers' names and arguments tell all that `model` computes."""
    return all(is_library(layer.__module__) for layer in model.modules())


def _constructor_call(layer: Module) -> str:
    if next(layer.named_children(), None) is None:
        arguments = describe(layer).partition("(")[2].removesuffix(")")
    else:
        config = config_of(layer)
        if isinstance(layer, Conv1d | Conv2d | Conv3d) and config.get("padding_mode") == "zeros":
            del config["padding_mode"]  # Checkpoints hold these strings without it.
        plain = [k for k, v in config.items() if k != "type" and isinstance(v, int | float | str)]
        arguments = ", ".join(f"{key}={config[key]!r}" for key in plain)
    return f"{_class_meant(type(layer)).__name__}({arguments})"


def _class_meant(own: type[Module]) -> type[Module]:
    """A subclass that keeps a library layer's meaning, to log perhaps, counts as that layer."""
    parent = library_class(own)
    return parent if own.forward is parent.forward else own


def _range(data: Dataset) -> tuple[float, float]:
    if data.dtype == np.uint8:
        return 0.0, 1.0
    finite = (chunk[np.isfinite(chunk)] for chunk in chunks(data))
    ends = np.array([(each.min(), each.max()) for each in finite if each.size] or [(0, 0)])
    return float(ends.min()), float(ends.max())


def _digest(*arrays: Array) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]

"""From files, pictures and arrays to a program's answers in words."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.datasets.framing import is_picture, on_scale_of, preprocessing_for
from nplayers.datasets.images import read_image
from nplayers.datasets.samples import as_batch
from nplayers.datasets.unlabelled import read_samples

from .info import ModelInfo

# The files that are read before the program runs on them. More only hold more memory.
_BATCH = 128


class Prediction(NamedTuple):
    """The answer for one sample.

    Attributes:
        label: The likeliest class; where a sample has several labels, a list of those that are
            more likely than not.
        probabilities: Each class's, by name, likeliest first.
    """

    label: str | list[str]
    probabilities: dict[str, float]


class Model(Protocol):
    """What is needed of a program."""

    input_shape: Shape
    output_shape: Shape
    classes: list[str] | None
    preprocessing: dict[str, Any] | None
    report: dict[str, Any]

    def __call__(self, inputs: Any) -> Array: ...


def predict(model: Model, inputs: Any) -> list[Any]:
    """See `Program.predict`."""
    task, found = task_of(model), list[Any]()
    if task != "regression" and len(model.output_shape) > 1:
        raise ValueError(f"this is no classifier: it outputs {model.output_shape}, so call it")
    names = model.classes or [str(number) for number in range(max(model.output_shape, default=1))]
    for batch in _batches(model, inputs):
        for outputs in to_host(model(batch)):
            if not np.isfinite(outputs).all():
                raise ValueError(f"the model's output for sample {len(found)} is NaN or infinite")
            if task == "regression":
                found.append(outputs.item() if outputs.size == 1 else outputs)
            else:
                shares = probabilities(logits(model, outputs.ravel()), task)
                found.append(_named(shares, names, task))
    return found


def task_of(model: Model) -> str:
    """Without a record, one output is a quantity: a softmax of it would always give 100%."""
    if (record := ModelInfo.of(model)) is not None and record.task != "classification":
        return record.task
    if record is None and model.report.get("outputs") == "label probabilities":
        return "multilabel"
    return "regression" if model.output_shape in ((), (1,)) else "classification"


def logits(model: Model, outputs: Array) -> Array:
    """A model's outputs, on the host, with its own final softmax or sigmoid undone."""
    kind, tiny = model.report.get("outputs"), np.finfo(outputs.dtype).tiny
    if kind == "probabilities":
        return np.log(np.maximum(outputs, tiny))
    if kind == "label probabilities":
        return np.log(np.maximum(outputs, tiny)) - np.log(np.maximum(1 - outputs, tiny))
    return outputs


def probabilities(logits: Array, task: str) -> Array:
    """One sample's logits as probabilities, which sum to 1 unless it may have several labels."""
    logits = logits.astype(np.float64)
    if task == "multilabel":
        return np.exp(-np.logaddexp(0, -logits))
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def _named(shares: Array, names: Sequence[str], task: str) -> Prediction:
    ranked = {names[i]: float(shares[i]) for i in np.argsort(-shares, kind="stable")}
    if task == "multilabel":
        return Prediction([name for name, share in ranked.items() if share > 0.5], ranked)
    return Prediction(next(iter(ranked)), ranked)


def _batches(model: Model, inputs: Any) -> Iterator[Array]:
    """The samples in one input or a list of them, in order."""
    if isinstance(inputs, str | os.PathLike):
        yield from (each.inputs for each in read_samples([os.fspath(inputs)], model, _BATCH))
    elif _is_encoded(inputs):
        yield _picture(model, inputs)
    elif isinstance(inputs, list | tuple) and not (inputs and _is_numbers(inputs[0])):
        for each in inputs:
            yield from _batches(model, each)
    else:
        yield _as_batch(model, to_host(inputs))


def _is_encoded(value: Any) -> bool:
    """Whether this is a picture's bytes, an open file or a PIL image."""
    return isinstance(value, bytes) or hasattr(value, "read") or hasattr(value, "getbands")


def _is_numbers(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple | np.generic)


def _picture(model: Model, source: Any) -> Array:
    if not is_picture(model.input_shape):
        raise ValueError(f"the model takes arrays of shape {model.input_shape}, not pictures")
    return on_scale_of(model.preprocessing, read_image(source, preprocessing_for(model))[None])


def _as_batch(model: Model, array: Array) -> Array:
    """One sample or several, channels first or last. uint8 pixels may have any size."""
    if found := as_batch(array, model.input_shape):
        batch, _ = found
        return on_scale_of(model.preprocessing, batch) if batch.dtype == np.uint8 else batch
    is_photograph = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype == np.uint8 and is_photograph and is_picture(model.input_shape):
        import PIL.Image

        return _picture(model, PIL.Image.fromarray(array))
    raise ValueError(
        f"the array has shape {array.shape}, and the model takes {model.input_shape} or a batch"
    )

"""From files, pictures and arrays to a program's answers in words."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.datasets.images.framing import is_picture, on_scale_of, preprocessing_for
from nplayers.datasets.images.preprocessing import read_image
from nplayers.datasets.samples import as_batch
from nplayers.datasets.trained import Trained
from nplayers.datasets.unlabelled import read_samples
from nplayers.runtime.graph import Graph

from .info import ModelInfo
from .inputs import fills_gaps
from .outputs import as_logits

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


class Model(Trained, Protocol):
    """What is needed of a program."""

    output_shape: Shape

    @property
    def trained_on(self) -> ModelInfo: ...
    @property
    def graph(self) -> Graph: ...
    def __call__(self, inputs: Any) -> Array: ...


class Predictor:
    """A program's outputs as named figures, for `Program.predict` and for the command.

    Attributes:
        task: What the figures are: probabilities of classes or of labels, or a regression's values.
        names: The name of each figure. Classes or labels that share a name count as one.
    """

    def __init__(self, model: Model) -> None:
        info, shape = model.trained_on, model.output_shape
        self._model, self.task = model, info.task_for(shape)
        if self.task != "regression" and len(shape) > 1:
            raise ValueError(f"this is no classifier: it outputs {shape}, so call it")
        # A class that no training sample had is known only by its number.
        names = info.classes + [str(n) for n in range(len(info.classes), math.prod(shape[:1]))]
        self.names = names if self.task == "regression" else list(dict.fromkeys(names))
        places = {name: place for place, name in enumerate(self.names)}
        self._places = [places[name] for name in names]

    def __call__(self, batch: Array, origin: Callable[[int], str]) -> Array:
        """A row of figures for each sample. `origin` names the one at a place, for an error."""
        outputs = to_host(self._model(batch))
        for place, (sample, row) in enumerate(zip(batch, outputs, strict=True)):
            if not np.isfinite(sample).all() and not fills_gaps(self._model.graph, sample[None]):
                raise ValueError(
                    f"{origin(place)} holds NaN or infinity, and the model does not fill gaps"
                )
            # A mask may rule a class out with a logit of minus infinity.
            if not np.isfinite(row.max() if self.task == "classification" else row).all():
                raise ValueError(f"the model's output for {origin(place)} is NaN or infinite")
        if self.task == "regression":
            return outputs
        rows = outputs.reshape(len(batch), -1).astype(np.float64)
        logits = as_logits(rows, self._model.trained_on.outputs, self.task)
        merged = np.zeros((len(batch), len(self.names)))
        if self.task == "multilabel":
            np.maximum.at(merged.T, self._places, np.exp(-np.logaddexp(0, -logits.T)))
        else:
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            np.add.at(merged.T, self._places, odds.T / odds.sum(axis=1))
        return merged

    def ranked(self, probabilities: Array, top: int | None = None) -> list[tuple[str, float]]:
        """One sample's names and probabilities, likeliest first."""
        order = np.argsort(-probabilities, kind="stable")[:top]
        return [(self.names[place], float(probabilities[place])) for place in order]


def predict(model: Model, inputs: Any) -> list[Any]:
    """See `Program.predict`."""
    predictor, rows = Predictor(model), list[Array]()
    for batch in filter(len, _batches(model, inputs)):
        rows.extend(predictor(batch, lambda place: f"sample {len(rows) + place}"))
    if predictor.task == "regression":
        return [row.item() if row.size == 1 else row for row in rows]
    found = [dict(predictor.ranked(row)) for row in rows]
    if predictor.task == "multilabel":
        return [Prediction([k for k, p in each.items() if p > 0.5], each) for each in found]
    return [Prediction(next(iter(each)), each) for each in found]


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

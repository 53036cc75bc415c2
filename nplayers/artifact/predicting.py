"""From files, images and arrays to a program's answers."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.datasets.classes import is_numbered
from nplayers.datasets.dataset import Trained, as_batch
from nplayers.datasets.images.preprocessing import (
    is_image_shape,
    on_scale_of,
    preprocessing_for,
    read_image,
)
from nplayers.datasets.recordings.logs import Time
from nplayers.datasets.tables.frames import frame_rows, is_frame
from nplayers.datasets.unlabeled import Samples, frame_windows, read_samples, recording_samples
from nplayers.reports import name_outputs
from nplayers.runtime.graph import Graph

from .info import ModelInfo, as_logits
from .inputs import fills_gaps

# The files that are read before the program runs on them. More only hold more memory.
_BATCH = 128


class _Placed:
    """Where in a recording a sample lies. These are attributes, and no part of an answer's tuple.

    Attributes:
        row: The sample's place in its file; for a window, its first row or step.
        time: When a window starts: in seconds for sound, or else as the file's time column has it.
    """

    row: int | None = None
    time: Time = None

    def at(self, row: int | None, time: Time) -> Self:
        """This answer, with its place."""
        self.row, self.time = row, time
        return self


class _Classes(NamedTuple):
    label: str | list[str]
    probabilities: dict[str, float]


class _Score(NamedTuple):
    anomaly: bool
    score: float


class Prediction(_Classes, _Placed):
    """The answer for one sample. That for a window also has its `row` and its `time`.

    Attributes:
        label: The likeliest class; where a sample has several labels, a list of those that are
            more likely than not.
        probabilities: Each class's, by name, likeliest first.
    """


class Segmentation(NamedTuple):
    """The answer for one sample: each pixel's class number, and by name, each class's map."""

    mask: Array
    probabilities: dict[str, Array]


class Detection(_Score, _Placed):
    """A detector's answer for one sample: whether its score is above the threshold, and that."""


class _Program(Trained, Protocol):
    """A `Program`, whose own module imports this one."""

    output_shape: Shape

    @property
    def trained_on(self) -> ModelInfo: ...
    @property
    def graph(self) -> Graph: ...
    def __call__(self, inputs: Any) -> Array: ...


class Predictor:
    """A program's outputs as named scores, for `Program.predict` and for the command.

    Attributes:
        task: What the scores are: probabilities of classes or of labels, a regression's values, or
            a detector's score, which has a `threshold`.
        output_names: The name of each output.
        names: The name of each score. Classes or labels that share a name count as one.
    """

    def __init__(self, model: _Program) -> None:
        info, shape = model.trained_on, model.output_shape
        self._model, self.task = model, info.task_for(shape)
        self.threshold = info.threshold or 0.0
        if self.task not in ("regression", "segmentation") and len(shape) > 1:
            raise ValueError(f"this is no classifier: it outputs {shape}, so call it")
        # A class that no training sample had is known only by its number.
        count = max(math.prod(shape[:1]), 2 if self.task == "segmentation" else 0)
        names = name_outputs(info.classes, count)
        if self.task == "regression" and is_numbered(names):
            names = ["value"] if len(names) == 1 else [f"value_{name}" for name in names]
        self.output_names = names
        self.names = names if self.task == "regression" else list(dict.fromkeys(names))
        places = {name: place for place, name in enumerate(self.names)}
        self._places = [places[name] for name in names]

    def __call__(self, batch: Array, origin: Callable[[int], str]) -> Array:
        """A row of scores for each sample. `origin` names the one at a place, for an error."""
        outputs = to_host(self._model(batch))
        for place, (sample, row) in enumerate(zip(batch, outputs, strict=True)):
            if not np.isfinite(sample).all() and not fills_gaps(self._model.graph, sample[None]):
                raise ValueError(
                    f"{origin(place)} holds NaN or infinity, and the model does not fill gaps"
                )
            # A mask may rule a class out with a logit of minus infinity.
            if not np.isfinite(row.max() if self.task == "classification" else row).all():
                raise ValueError(f"the model's output for {origin(place)} is NaN or infinite")
        if self.task in ("regression", "anomaly"):
            return outputs
        rows = outputs if self.task == "segmentation" else outputs.reshape(len(batch), -1)
        logits = as_logits(rows.astype(np.float64), self._model.trained_on.outputs, self.task)
        merged = np.zeros((len(batch), len(self.names), *logits.shape[2:]))
        if self.task == "multilabel":
            np.maximum.at(merged.T, self._places, np.exp(-np.logaddexp(0, -logits.T)))
        else:
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            odds /= odds.sum(axis=1, keepdims=True)
            np.add.at(merged.swapaxes(0, 1), self._places, odds.swapaxes(0, 1))
        return merged

    def ranked(self, probabilities: Array, top: int | None = None) -> list[tuple[str, float]]:
        """One sample's names and probabilities, likeliest first."""
        order = np.argsort(-probabilities, kind="stable")[:top]
        return [(self.names[place], float(probabilities[place])) for place in order]


def predict(model: _Program, inputs: Any) -> list[Any]:
    """See `Program.predict`."""
    predictor, rows, places = Predictor(model), list[Array](), list[tuple[int | None, Time]]()
    for batch, origins, times in _batches(model, inputs):
        if len(batch):
            rows.extend(predictor(batch, lambda place: f"sample {len(rows) + place}"))
        firsts = [row for _, row in origins] or [None] * len(batch)
        places += zip(firsts, times or [None] * len(batch), strict=True)
    if predictor.task == "segmentation":
        return [Segmentation(r.argmax(0), dict(zip(predictor.names, r, strict=True))) for r in rows]
    if predictor.task == "regression":
        return [row.item() if row.size == 1 else row for row in rows]
    return [_answer(predictor, row).at(*place) for row, place in zip(rows, places, strict=True)]


def _answer(predictor: Predictor, scores: Array) -> Prediction | Detection:
    if predictor.task == "anomaly":
        return Detection(scores.item() > predictor.threshold, scores.item())
    found = dict(predictor.ranked(scores))
    if predictor.task == "multilabel":
        return Prediction([name for name, p in found.items() if p > 0.5], found)
    return Prediction(next(iter(found)), found)


def _batches(model: _Program, inputs: Any) -> Iterator[Samples]:
    """The samples in one input or a list of them, in order."""
    if isinstance(inputs, str | os.PathLike):
        yield from read_samples([os.fspath(inputs)], model, _BATCH)
    elif is_frame(inputs):
        windows = frame_windows(inputs, model, _BATCH)
        yield from windows or _in_array(model, frame_rows(inputs, model.preprocessing))
    elif _is_encoded(inputs):
        yield Samples(_image(model, inputs), [])
    elif isinstance(inputs, list | tuple) and not (inputs and _is_numbers(inputs[0])):
        for each in inputs:
            yield from _batches(model, each)
    else:
        yield from _in_array(model, to_host(inputs))


def _in_array(model: _Program, array: Array) -> Iterable[Samples]:
    windows = recording_samples(array, model, _BATCH, "the recording")
    return [Samples(_as_batch(model, array), [])] if windows is None else windows


def _is_encoded(value: Any) -> bool:
    """Whether this is an image's bytes, an open file or a PIL image."""
    return isinstance(value, bytes) or hasattr(value, "read") or hasattr(value, "getbands")


def _is_numbers(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple | np.generic)


def _image(model: _Program, source: Any) -> Array:
    if not is_image_shape(model.input_shape):
        raise ValueError(f"the model takes arrays of shape {model.input_shape}, not images")
    return on_scale_of(model.preprocessing, read_image(source, preprocessing_for(model))[None])


def _as_batch(model: _Program, array: Array) -> Array:
    """One sample or several, channels first or last. uint8 pixels may have any size."""
    if found := as_batch(array, model.input_shape):
        batch, _ = found
        return on_scale_of(model.preprocessing, batch) if batch.dtype == np.uint8 else batch
    is_photograph = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype == np.uint8 and is_photograph and is_image_shape(model.input_shape):
        import PIL.Image

        return _image(model, PIL.Image.fromarray(array))
    raise ValueError(
        f"the array has shape {array.shape}, and the model takes {model.input_shape} or a batch"
    )

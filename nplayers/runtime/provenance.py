"""What a model remembers of its training, and the check of its inputs' scale against that."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array

# Inputs this many times larger than any in training are taken for another unit. A lower factor
# would warn of outliers, and a higher one miss dark pictures given as 0 to 255.
_OTHER_UNIT = 16
# The samples of a batch that are looked at. A batch has one unit, so more would only cost time.
_INSPECTED = 16


@dataclass(frozen=True)
class TrainedOn:
    """The record that a trained model, its checkpoint and its artifact share.

    Attributes:
        task: "classification", "multilabel" or "regression".
        classes: The name of each output.
        input_shape, dtype, preprocessing: Those of the training samples.
        low, high: The range of the training inputs as the model saw them: 0 and 1 for uint8.
        guessed_scale: Whether nobody said what the model takes black and white to be.
        dataset, options: The reader and its options, which decide the split.
        samples, network: Fingerprints of the training set and of the layers.
        sketch: The lowest hashes of single training samples, by which to know them again.
    """

    task: str = "classification"
    classes: list[str] = field(default_factory=list, repr=False)
    input_shape: list[int] = field(default_factory=list)
    dtype: str | None = None
    preprocessing: dict[str, Any] | None = field(default=None, repr=False)
    low: float | None = None
    high: float | None = None
    guessed_scale: bool = False
    dataset: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    samples: str | None = None
    network: str | None = None
    sketch: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        kinds: dict[Any, tuple[Any, ...]] = {
            str: (self.task, self.sketch, *self.classes),
            list: (self.classes, self.input_shape),
            dict: (self.options, self.preprocessing or {}),
            int | float | None: (self.low, self.high),
        }
        if not all(isinstance(value, kind) for kind, values in kinds.items() for value in values):
            raise ValueError("its record of training has a field of the wrong type")

    @staticmethod
    def of(trained: object) -> TrainedOn | None:
        """The record of a model, a checkpoint or a program, if it has one."""
        record: TrainedOn | None = getattr(trained, "trained_on", None)
        return record or TrainedOn.from_report(getattr(trained, "report", None))

    @staticmethod
    def from_report(report: object) -> TrainedOn | None:
        """The record under the key "trained_on". Fields of later releases are passed over."""
        stored = report.get("trained_on") if isinstance(report, Mapping) else None
        if stored is None:
            return None
        return TrainedOn(**{f.name: stored[f.name] for f in fields(TrainedOn) if f.name in stored})

    def to_json(self) -> dict[str, Any]:
        """The record as plain data."""
        return asdict(self)

    @property
    def names(self) -> list[str] | None:
        """The outputs' names, or None if they are only numbered."""
        numbered = all(name == str(number) for number, name in enumerate(self.classes))
        return None if numbered else self.classes

    def fits(self, input_shape: Sequence[int], output_shape: Sequence[int]) -> bool:
        """Whether this can describe a model of these shapes; one with a new head may differ."""
        takes = not self.input_shape or list(input_shape) == self.input_shape
        return takes and (self.names is None or tuple(output_shape) == (len(self.classes),))

    def summary(self) -> str:
        """The record in a line."""
        line = f"trained for {self.task}" + (f" on {self.dataset}" if self.dataset else "")
        if self.low is None or self.high is None:
            return line
        return f"{line}, with inputs from {self.low:.4g} to {self.high:.4g}"


def warn_of_scale(
    batch: Array, record: TrainedOn | None, preprocessing: Mapping[str, Any] | None = None
) -> None:
    """Warn if a host batch is plainly in other units than the model was trained on."""
    is_silent = record is None or (record.low is None and not record.guessed_scale)
    if is_silent and preprocessing and "shape" in preprocessing:
        record = _PICTURES
    if record is None or not isinstance(batch, np.ndarray) or not batch.size:
        return
    if mismatch := _mismatch(batch, record):
        warnings.warn(f"{mismatch}: only uint8 is divided by 255", stacklevel=3)


def _mismatch(batch: Array, record: TrainedOn) -> str | None:
    pixels, low, high = batch.dtype == np.uint8, record.low, record.high
    if pixels and record.guessed_scale:
        return "the model does not say what scale its pixels have, so 0 to 1 is a guess"
    if low is None or high is None or batch.dtype.kind not in "iuf":
        return None
    if pixels:
        if low > -0.25 and 0.25 < high < 2:
            return None
        problem = "uint8 inputs become 0 to 1"
    else:
        head, seen = batch[:_INSPECTED], max(-low, high)
        # argmax starts up faster than max, which counts where a whole call takes microseconds.
        peak = max(head.item(head.argmax()), -head.item(head.argmin()))
        if peak > _OTHER_UNIT * seen > 0:
            problem = "the inputs are far too large"
        elif 0 < peak <= 1 and batch.ndim == 4 and low >= 0 and 128 <= high <= 255:
            problem = "the inputs go no higher than 1"
        else:
            return None
    return f"{problem}, and the model was trained on {low:.4g} to {high:.4g}"


_PICTURES = TrainedOn(dtype="uint8", low=0.0, high=1.0)

"""What a model remembers of its training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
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
    def of(trained: object) -> ModelInfo | None:
        """The record of a model, a checkpoint or a program, if it has one."""
        record: ModelInfo | None = getattr(trained, "trained_on", None)
        return record or ModelInfo.from_report(getattr(trained, "report", None))

    @staticmethod
    def from_report(report: object) -> ModelInfo | None:
        """The record under the key "trained_on". Fields of later releases are passed over."""
        stored = report.get("trained_on") if isinstance(report, Mapping) else None
        if stored is None:
            return None
        return ModelInfo(**{f.name: stored[f.name] for f in fields(ModelInfo) if f.name in stored})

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

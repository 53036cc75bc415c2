"""What a model takes and gives, and the part of that which a shipped file may hold."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from decimal import Decimal
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.runtime.affine import Dense
from nplayers.runtime.graph import Graph
from nplayers.runtime.primitive import Primitive, host_float64
from nplayers.runtime.quantized import Dequantize, weight_names

OUTPUTS = LOGITS, PROBABILITIES, LABEL_PROBABILITIES = (
    "logits",
    "probabilities",
    "label probabilities",
)

# Each probe is noise of one of these sizes: small for a softmax's middle, large for any tail.
_PROBE_SIZES = (10.0, 1.0, 3.0, 0.3) * 16
# Large outputs need fewer probes to show as much.
_PROBE_NUMBERS = 1 << 12
_ROUNDING = 1e-4

# All that an artifact or an export may hold of the record, and of a table's schema. A field that
# is not named here stays in the checkpoint.
_SHIPPED = (
    *("task", "classes", "outputs", "input_shape", "dtype", "preprocessing"),
    *("low", "high", "guessed_scale", "signature", "threshold", "false_alarms", "normal"),
)
_SHIPPED_OF_TABLE = (
    *("columns", "categories", "targets", "task", "length", "window", "hop"),
    *("decimal", "width", "units", "ranges", "smallest", "shortest", "interval", "sources"),
)


def signature_of(weight: Array) -> str:
    """A short hash of one trained array."""
    return hashlib.sha256(to_host(weight).tobytes()).hexdigest()[:16]


def kind_of_outputs(graph: Graph, shape: Shape) -> str:
    """One of `OUTPUTS`, from what follows the last learned layers.

    Those layers are replaced by noise, so neither their weights nor the data have a say, and it
    does not matter how the softmax or the sigmoid is spelled.
    """
    shapes, rng = graph.shapes(shape), np.random.default_rng(0)
    wanted, tail = {len(graph.nodes)}, set()
    for made, (primitive, inputs) in reversed(list(enumerate(graph.nodes, 1))):
        if made in wanted and not _is_learned(primitive):
            tail.add(made)
            wanted.update(inputs)
    if not tail:
        return LOGITS
    largest = max(math.prod(shapes[value]) for value in wanted)
    sizes, values = _PROBE_SIZES[: max(2, _PROBE_NUMBERS // largest)], dict[int, Array]()
    with np.errstate(all="ignore"):
        for made in sorted(wanted):
            if made in tail:
                primitive, inputs = graph.nodes[made - 1]
                values[made] = primitive.map_arrays(host_float64).run(*map(values.get, inputs))
                for value in graph.last_uses[made - 1]:
                    del values[value]
            else:
                values[made] = (rng.standard_normal((len(sizes), *shapes[made])).T * sizes).T
    return kind_of_values(values[len(graph.nodes)])


def kind_of_values(outputs: Array) -> str:
    """One of `OUTPUTS`, from a batch of outputs that would be far apart if they were logits."""
    rows = outputs.reshape(len(outputs), -1)
    rows = rows[~np.isnan(rows).any(axis=1)]
    if not rows.size or rows.min() < -_ROUNDING or rows.max() > 1 + _ROUNDING:
        return LOGITS
    if rows.shape[1] > 1 and np.abs(rows.sum(axis=1) - 1).max() <= _ROUNDING:
        return PROBABILITIES
    by_place = outputs.ndim > 2 and outputs.shape[1] > 1  # As a softmax for each pixel gives.
    if by_place and not (np.abs(outputs.sum(axis=1) - 1) > _ROUNDING).any():
        return PROBABILITIES
    return LABEL_PROBABILITIES if np.ptp(rows) else LOGITS


def as_logits(
    outputs: Any,
    kind: str | None,
    task: str,
    log: Callable[[Any], Any] = np.log,
    join: Callable[[list[Any], int], Any] = np.concatenate,
) -> Any:
    """A batch's outputs as the losses and the scores take them: a logit for each class or label.

    Values and scores stay as they are. For a `Tensor`, pass its own `log` and `join`.
    """
    if task in ("regression", "anomaly"):
        return outputs
    if kind in (PROBABILITIES, LABEL_PROBABILITIES):
        tiny = float(np.finfo(outputs.dtype).tiny)
        logits = log(outputs.clip(tiny, None))
        is_softmax = kind == PROBABILITIES and task in ("classification", "segmentation")
        outputs = logits if is_softmax else logits - log((1 - outputs).clip(tiny, None))
    if task == "classification" and outputs.shape[1:] in ((), (1,)):  # The second class's score.
        column = outputs.reshape(-1, 1)
        return join([column * -0.5, column * 0.5], 1)
    if task == "segmentation" and outputs.ndim > 2 and outputs.shape[1] == 1:
        return join([outputs * -0.5, outputs * 0.5], 1)
    return outputs


def _is_learned(primitive: Primitive) -> bool:
    """Whether this mixes its inputs by trained weights. Signs only pick or merge them."""
    if isinstance(primitive, Dequantize):  # What lies before it cannot take noise in floats.
        return True
    if isinstance(primitive, Dense):
        return not _are_signs(primitive.weight)
    return bool(primitive.inner() or weight_names(type(primitive)))


def _are_signs(weight: Array) -> bool:
    def check(values: Array) -> bool:
        return bool(np.isin(to_host(values), (-1, 0, 1)).all())

    return check(weight[0]) and check(weight) and bool(weight.any())


@dataclass(frozen=True)
class ModelInfo:
    """The record that a model, its checkpoint and its artifact share, as their `trained_on`.

    Attributes:
        task: "classification", "multilabel", "regression", "segmentation" or "anomaly". None
            until something tells.
        classes: The name of each output; or two classes for one output, which scores the second.
        outputs: "logits", "probabilities" that sum to 1, or "label probabilities", each on its own.
        input_shape, dtype, preprocessing: Those of the training samples.
        low, high: The range of the training inputs as the model saw them: 0 and 1 for uint8.
        guessed_scale: Whether nobody said what the model takes black and white to be.
        signature: In a run's artifact, a hash of the last weight, by which to know its checkpoint.
        threshold, false_alarms: A detector's one output is a score, and one above `threshold` is an
            anomaly. That was set so that about the fraction `false_alarms` of normal samples are.
        normal: The classes that a detector learned from; none if its data had no labels.
        dataset, options, split_by: The reader, its options, and how samples were held out.
        samples, network: Fingerprints of the training set and of the layers.
        sketch: The lowest hashes of single training samples, by which to know them again.
    """

    task: str | None = None
    classes: list[str] = field(default_factory=list, repr=False)
    outputs: str | None = None
    input_shape: list[int] = field(default_factory=list)
    dtype: str | None = None
    preprocessing: dict[str, Any] | None = field(default=None, repr=False)
    low: float | None = None
    high: float | None = None
    guessed_scale: bool = False
    signature: str | None = None
    threshold: float | None = None
    false_alarms: float | None = None
    normal: list[str] = field(default_factory=list)
    dataset: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    split_by: str | None = None
    samples: str | None = None
    network: str | None = None
    sketch: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        kinds: dict[Any, tuple[Any, ...]] = {
            str: (self.task or "", self.sketch, *self.classes, *self.normal),
            list: (self.classes, self.input_shape, self.normal),
            dict: (self.options, self.preprocessing or {}),
            int | float | None: (self.low, self.high),
            int | float: (self.threshold, self.false_alarms) * (self.task == "anomaly"),
        }
        typed = all(isinstance(value, kind) for kind, values in kinds.items() for value in values)
        if not typed or self.outputs not in (None, *OUTPUTS):
            raise ValueError("its record of training has a field of the wrong type")

    @staticmethod
    def of(model: object) -> ModelInfo:
        """The record of a model, a checkpoint or a program; an empty one if it has none."""
        return getattr(model, "trained_on", None) or ModelInfo()

    @staticmethod
    def from_json(stored: Mapping[str, Any] | None) -> ModelInfo:
        """The inverse of `to_json`. Fields of later releases are passed over."""
        stored = stored or {}
        return ModelInfo(**{f.name: stored[f.name] for f in fields(ModelInfo) if f.name in stored})

    def to_json(self) -> dict[str, Any]:
        """The fields that are set, as plain data."""
        unset = asdict(ModelInfo())
        return {name: value for name, value in asdict(self).items() if value != unset[name]}

    @property
    def names(self) -> list[str] | None:
        """The outputs' names, or None if they are only numbered."""
        numbered = all(name == str(number) for number, name in enumerate(self.classes))
        return None if numbered else self.classes

    @property
    def columns(self) -> list[str] | None:
        """The names along a sample's first axis, if it comes from a table with a header."""
        names: list[str] | None = (self.preprocessing or {}).get("table", {}).get("columns")
        return names

    @property
    def categories(self) -> dict[int, list[str]]:
        """By column, the names of the categories. A sample holds a name's index, or NaN."""
        lists = (self.preprocessing or {}).get("table", {}).get("categories") or []
        return {column: names for column, names in enumerate(lists) if names is not None}

    @property
    def takes_pixels(self) -> bool:
        """Whether the inputs are known to be uint8 pixels, divided by 255."""
        return self.dtype == "uint8" or "shape" in (self.preprocessing or {})

    @property
    def range(self) -> tuple[float, float] | None:
        """The least and the greatest input, as far as they are known."""
        if self.low is not None and self.high is not None:
            return self.low, self.high
        low, high = (self.preprocessing or {}).get("range", (0.0, 1.0))
        return (low, high) if self.takes_pixels or "range" in (self.preprocessing or {}) else None

    def task_for(self, output_shape: Sequence[int]) -> str:
        """The task; where none is recorded, the one that outputs of this shape and kind suggest."""
        is_single = math.prod(output_shape) == 1
        if is_single and len(self.classes) < 2 and self.task not in ("multilabel", "anomaly"):
            return "regression"  # A softmax of one number would always give 100%.
        is_labels = self.outputs == LABEL_PROBABILITIES and not is_single
        return self.task or ("multilabel" if is_labels else "classification")

    def fits(self, input_shape: Sequence[int], output_shape: Sequence[int]) -> bool:
        """Whether this can describe a model of these shapes; one with a new head may differ."""
        takes = not self.input_shape or list(input_shape) == self.input_shape
        return takes and (self.names is None or self.names_fit(output_shape))

    def names_fit(self, output_shape: Sequence[int]) -> bool:
        """Whether there is a name for each output along axis 1, or two for a single score."""
        count, shape = len(self.classes), tuple(output_shape) or (1,)
        if shape == (1,) and count == 2:
            return self.task in (None, "classification")
        if self.task == "segmentation":
            return len(shape) > 1 and count == max(shape[0], 2)
        return shape[0] == count and (len(shape) == 1 or self.task in ("multilabel", "regression"))

    def check_names(self, output_shape: Shape) -> None:
        """Refuse class names that do not fit the outputs."""
        if self.classes and not self.names_fit(output_shape):
            raise ValueError(
                f"{len(self.classes)} class names do not fit outputs of shape {output_shape}"
            )

    def shipped(self) -> ModelInfo:
        """Only what inference needs, with every range rounded outwards.

        The end of a range is one sample's value, and a hash of a short row gives the row away.
        """
        steps = None if self.preprocessing is None else dict(self.preprocessing)
        if steps and "range" in steps:
            steps["range"] = _rounded_scale(*steps["range"])
        if steps and "table" in steps:
            table = {k: v for k, v in steps["table"].items() if k in _SHIPPED_OF_TABLE}
            if table.get("ranges"):
                table["ranges"] = [_rounded_outwards(*ends) for ends in table["ranges"]]
            steps["table"] = table
        info = ModelInfo(**{name: getattr(self, name) for name in _SHIPPED})
        if self.low is not None and self.high is not None:
            low, high = _rounded_scale(self.low, self.high)
            info = replace(info, low=low, high=high)
        return replace(info, preprocessing=steps)

    def alarm_rule(self) -> str:
        """How to read a detector's output, in words."""
        return (
            f"a score above {self.threshold:g} is an anomaly, and that threshold is set for "
            f"{100 * (self.false_alarms or 0):.3g}% false alarms"
        )

    def summary(self, output_shape: Sequence[int]) -> str:
        """The record in a line."""
        task = self.task_for(output_shape)
        if task == "anomaly":
            normal = f"; normal: {', '.join(self.normal)}" * bool(self.normal)
            return f"for anomalies: {self.alarm_rule()}{normal}"
        outputs = f", with {self.outputs or LOGITS} as outputs" * (task != "regression")
        inputs = "; inputs from {:g} to {:g}".format(*self.range) if self.range else ""
        return f"for {task}{outputs}{inputs}"


def _rounded_scale(low: float, high: float) -> list[float]:
    """The range of all inputs. Those on the scale of bytes stay recognizable as such."""
    return [0.0, 255.0] if low >= 0 and 127 < high <= 255 else _rounded_outwards(low, high)


def _rounded_outwards(low: float, high: float) -> list[float]:
    """The range in whole multiples of the largest power of ten that fits in it."""
    if not math.isfinite(high - low):
        return [low, high]
    start, end = Decimal(repr(float(low))), Decimal(repr(float(high)))
    step = Decimal(10) ** ((end - start) or abs(end)).adjusted() if start or end else 1
    wider = [float(math.floor(start / step) * step), float(math.ceil(end / step) * step)]
    # Until it is stable, so that saving a file again changes nothing.
    return wider if wider == [low, high] else _rounded_outwards(*wider)

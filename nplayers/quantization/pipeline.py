"""`quantize`: calibrate on some samples, measure the loss on others, and back off until small."""

import bisect
import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nplayers import runtime as rt
from nplayers.artifact import Program
from nplayers.artifact.info import LOGITS, PROBABILITIES, ModelInfo, as_logits
from nplayers.artifact.inputs import check_scale, fills_gaps
from nplayers.artifact.program import check_float32
from nplayers.autograd.backend import Array, notify, to_host
from nplayers.datasets import Dataset
from nplayers.datasets.tables.frames import frame_rows, is_frame
from nplayers.progress import tracked
from nplayers.runtime import Graph, Node
from nplayers.runtime.primitive import as_floats, check_batch
from nplayers.runtime.quantized import is_quantized, keeping_nan, weight_names
from nplayers.runtime.sharing import Pool, is_weight

from . import calibration
from .lowering import starts_integers, to_integers

FEWEST_SAMPLES = 16

MOST_SAMPLES = 600
"""More would only take longer."""

TOLERANCE = 0.04
"""The loss on the measured samples. It leaves room for others to stay within about 5%."""

FORMS = INTEGER, WEIGHTS, FLOAT = "int8", "int8 weights", "float"
"""How a layer with weights can run, from the smallest to the most exact."""

# A margin below this fraction of the usual one is near a tie.
_NEAR_TIE = 0.25
# A classifier's logits may be off by twice the tolerance, as only margins near 0 matter. But a
# margin counts as at most this many logits: those of training samples flatter the model.
_WIDEST_MARGIN = 8.0
# Probabilities nearer than this to 0 or 1 all mean the same.
_CERTAIN = 1e-6
# The samples on which layers are ranked by their loss. That takes two passes for each layer, so
# large samples are held to about so many numbers, though never to fewer than a quarter as many.
_RANKED_ON, _RANKED_NUMBERS = 32, 1 << 21
# In integers, each use of a weight has scales of its own. Many of those would outgrow the weight.
_MOST_INTEGER_USES = 4


def quantize(program: Program, samples: Any) -> Program:
    """A program that computes in int8 wherever that changes its outputs little.

    Two thirds of the samples set the ranges of the activations, and the rest measure the loss. The
    layers that lose most stay in float, with int8 weights if they can, until these limits hold:

    - A classifier changes no answer, except near a tie. The margin between its two best classes
      changes by at most 8% of its usual size and 0.64 logits, as a root mean square, and no logit
      by more than 8% of the largest. A classifier is a model that was trained as one, names its
      classes, ends in a softmax, or is calibrated on a `Dataset` with a class per output.
    - An anomaly detector gets only int8 weights, and its normal scores move by at most 4% of their
      interquartile range, so its threshold still holds.
    - Other outputs change by at most 4% of the largest. A regression target's root mean square
      error is also within 4% of its standard deviation.

    `report["quantization"]` of the result has the `loss`, whose limit is 4%, and counts the
    `layers` of each form. The result holds no sample, only rounded ranges and bias corrections.

    Args:
        program: From `fold` or `load`.
        samples: A batch as the program takes it, or a `Dataset`, of at least 16 training samples.
            A hundred are enough. Of more than 600, a seeded choice is used.
    """
    check_float(program)
    shape, info = program.input_shape, program.trained_on
    graph = Program(program.tuned_for("microcontroller").graph, shape).graph  # The smallest form.
    x, are_bytes = _checked_samples(program, graph, samples)
    if are_bytes and info.dtype is None:
        info = dataclasses.replace(info, dtype="uint8")
    held_out, x = np.split(x, [len(x) // 3])
    # An imported file does not say that it classifies, but data with a class for each output does.
    fits = isinstance(samples, Dataset) and (len(samples.classes),) == program.output_shape
    task = info.task or (samples.task if fits else None)
    judge = _Judge(graph, held_out, dataclasses.replace(info, task=task))
    choices = _Choices(graph, x, info.takes_pixels and 0 <= x.min() <= x.max() <= 1)
    if task == "anomaly":  # Anomalies lie outside the ranges that normal samples would give.
        choices.layers = {made: {WEIGHTS: each[WEIGHTS]} for made, each in choices.layers.items()}
    forms, found, loss = _search(choices, judge)
    if not is_quantized(found, shape):
        why = "every layer loses too much in int8" if forms else "it has no weights"
        notify(f"the program stays in float, since {why}")
    layers = collections.Counter(_forms_in(found, shape))
    record = {"calibrated_on": len(x), "measured_on": len(held_out), "loss": float(f"{loss:.2g}")}
    report = program.report | {
        "quantization": record | {"layers": {form: layers[form] for form in FORMS}},
        "trained_on": info.to_json(),
    }
    return Program(found, shape, np.float32, program.classes, program.preprocessing, report)


def check_float(program: Program) -> None:
    """Refuse what is not a program that float32 can run, or is quantized already."""
    if not isinstance(program, Program):
        raise TypeError(
            f"quantize takes a Program, not {type(program).__name__}: make one with fold or load"
        )
    if is_quantized(program.graph, program.input_shape):
        raise ValueError("this model is quantized already: start from the float one")
    check_float32(program)


def _checked_samples(program: Program, graph: Graph, samples: Any) -> tuple[Array, bool]:
    """Distinct samples as float32 in a seeded order, and whether they were uint8."""
    if is_frame(samples) and program.trained_on.columns:
        samples = frame_rows(samples, program.preprocessing)
    batch = samples.images if isinstance(samples, Dataset) else np.asarray(to_host(samples))
    check_batch(batch, program.input_shape)
    advice = f"give at least {FEWEST_SAMPLES} real training samples, and better a hundred"
    if len(batch) < FEWEST_SAMPLES:
        raise ValueError(f"{len(batch)} samples are too few to quantize with: {advice}")
    chosen = np.random.default_rng(0).permutation(len(batch))[:MOST_SAMPLES]
    batch = np.asarray(batch[chosen])
    x = as_floats(batch, np.float32)
    rows = x.reshape(len(x), -1)
    gaps = x[~np.isfinite(rows).all(axis=1)]
    if not all(fills_gaps(graph, part) for part in calibration.batches(graph, gaps)):
        raise ValueError("the samples hold NaN or infinity, which this model does not fill in")
    # A copy of a calibration sample would flatter the measurement.
    distinct = list({row.tobytes(): place for place, row in enumerate(rows)}.values())
    if len(distinct) == 1 or (rows.shape[1] > 2 and (rows == rows[:, :1]).all()):
        raise ValueError(f"the samples are constant, so they show no range: {advice}")
    if len(distinct) < FEWEST_SAMPLES:
        raise ValueError(f"only {len(distinct)} of the samples differ: {advice}")
    check_scale(batch, program.trained_on)
    return x[distinct], batch.dtype == np.uint8


class _Choices:
    """A calibrated graph, each of whose layers can take any of the `FORMS`."""

    def __init__(self, graph: Graph, x: Array, are_pixels: bool) -> None:
        self.shape = shape = x.shape[1:]
        graph = _in_pairs(graph)
        seen = calibration.observe(graph, x)
        if not are_pixels and (even := calibration.standardized(graph, seen)) is not graph:
            graph, seen = even, calibration.observe(even, x)
        self.graph = graph = calibration.equalized(graph, shape, seen)
        seen = calibration.observe(graph, x)
        self.grids = calibration.choose_grids(graph, shape, seen)
        if are_pixels:
            self.grids |= calibration.pixel_grids(graph, shape)
        shapes = graph.shapes(shape)
        self.layers: dict[int, dict[str, rt.Primitive]] = {}
        # The uses of one weight take one form. The first stands for them all.
        self.uses = _uses(graph)
        for first, uses in self.uses.items():
            steps = [graph.nodes[made - 1].primitive for made in uses]
            layer, (source, *_) = graph.nodes[first - 1]
            if len(uses) <= _MOST_INTEGER_USES and all(map(starts_integers, steps)):
                for made, step in zip(uses, steps, strict=True):
                    rounded = calibration.rounded(step, seen[graph.nodes[made - 1].inputs[0]].mean)
                    self.layers[made] = {INTEGER: rounded, WEIGHTS: rounded}
            elif not isinstance(layer, rt.Join) and _forms_in(Graph.of([layer]), shapes[source]):
                self.layers |= {made: {WEIGHTS: s} for made, s in zip(uses, steps, strict=True)}

    def build(self, forms: Mapping[int, str]) -> Graph:
        """The graph with these forms, by a layer's first value. The others are float."""
        nodes, pool = list(self.graph.nodes), Pool()
        forms = {made: form for first, form in forms.items() for made in self.uses[first]}
        for made, form in forms.items():
            layer = self.layers[made][form]
            nodes[made - 1] = Node(layer, nodes[made - 1].inputs)
        in_float = [made for made in self.layers if forms.get(made) != INTEGER]
        graph = to_integers(Graph(nodes), self.shape, self.grids, in_float=in_float)
        small = {id(nodes[made - 1].primitive) for made in forms}
        shrunk = functools.cache(lambda layer: pool.primitive(calibration.with_int8_weights(layer)))
        return Graph(
            [Node(shrunk(p) if id(p) in small else p, inputs) for p, inputs in graph.nodes]
        )


class _Judge:
    """The loss of a graph against the float one, on samples that were not calibrated on."""

    def __init__(self, graph: Graph, x: Array, info: ModelInfo) -> None:
        self.x, self.kind, shape = x, info.outputs or LOGITS, graph.output_shape(x.shape[1:])
        self.task = info.task_for(shape)
        self.is_regression = info.task == "regression" or math.prod(shape) == 1
        is_known = info.task is not None or bool(info.classes) or self.kind == PROBABILITIES
        self.is_classifier = is_known and self.task == "classification" and len(shape) == 1
        self.expected = self._scores(graph, x)
        if np.isnan(self.expected).any() or not np.isfinite(self.expected).any():
            raise ValueError("the float model gives NaN or infinity for these samples")

    def loss(self, graph: Graph) -> float:
        """The largest of the relative errors that matter for the task."""
        errors = self._errors(graph, len(self.x))
        expected = np.where(np.isfinite(self.expected), self.expected, 0)
        if self.task == "anomaly":  # By quantiles, since a few outliers would dwarf the others.
            low, high, top = np.quantile(expected, [0.25, 0.75, 0.95])
            return _ratio(_rms(errors[expected <= top]), high - low)
        losses = [_ratio(np.abs(errors).max(), np.abs(expected).max())]
        if self.is_classifier:
            best = np.argsort(self.expected, axis=1)[:, -2:]
            margins, changes = (np.diff(np.take_along_axis(v, best, 1)) for v in (expected, errors))
            usual = min(_rms(margins), _WIDEST_MARGIN)
            is_clear = margins[:, 0] > _NEAR_TIE * usual
            if ((self.expected + errors).argmax(axis=1) != best[:, 1])[is_clear].any():
                return math.inf
            # The logarithms of small probabilities say nothing of the answer.
            largest = losses[0] if self.kind == LOGITS else 0.0
            losses = [max(_ratio(_rms(changes), usual), largest) / 2]
        elif self.is_regression:  # A target may be small beside another, or beside its own mean.
            spreads = zip(_rms(errors, 0), expected.std(axis=0), strict=True)
            losses += [_ratio(error, spread) for error, spread in spreads if spread]
        return max(losses)

    def damage(self, graph: Graph) -> float:
        """A smoother and quicker measure, by which to rank layers."""
        count = np.clip(_RANKED_NUMBERS // self.x[0].size, _RANKED_ON // 4, _RANKED_ON)
        errors = self._errors(graph, int(count))
        if self.is_regression:
            spreads = np.nan_to_num(self.expected, posinf=0, neginf=0).std(axis=0)
            errors /= np.where(spreads > 0, spreads, 1)
        return float(_rms(errors))

    def _errors(self, graph: Graph, count: int) -> Array:
        found, expected = self._scores(graph, self.x[:count]), self.expected[:count]
        with np.errstate(invalid="ignore"):
            errors = np.where(found == expected, 0, found - expected)
        return np.nan_to_num(errors, nan=1e100, posinf=1e100, neginf=-1e100)

    def _scores(self, graph: Graph, x: Array) -> Array:
        """A row for each sample, with logits in place of probabilities."""
        with np.errstate(all="ignore"):
            y = np.concatenate([*map(keeping_nan(graph).run, calibration.batches(graph, x))])
        y = y.astype(np.float64).reshape(len(x), -1)
        if self.kind != LOGITS and self.task != "regression":
            y = y.clip(_CERTAIN, 1 - _CERTAIN)
        return as_logits(y, self.kind, self.task) if y.shape[1] > 1 or self.is_classifier else y


def _search(choices: _Choices, judge: _Judge) -> tuple[dict[int, str], Graph, float]:
    """The smallest forms that lose little, with their graph and its loss."""
    options = [(made, form) for made in choices.uses for form in choices.layers.get(made, ())]

    @functools.cache
    def without(count: int) -> tuple[dict[int, str], Graph, float]:
        kept = options[: len(options) - count]
        forms = {made: form for form in (WEIGHTS, INTEGER) for made, f in kept if f == form}
        graph = choices.build(forms)
        return forms or dict.fromkeys(choices.layers, FLOAT), graph, judge.loss(graph)

    def is_enough(count: int) -> bool:
        return count == len(options) or without(count)[2] <= TOLERANCE

    if is_enough(0):
        return without(0)
    tried = tracked(options, "ranking the layers", "trials")
    damage = {option: judge.damage(choices.build(dict([option]))) for option in tried}
    options.sort(key=damage.__getitem__)
    # Give up twice as many of the worst until that is enough, then look between the last two tries.
    too_few, enough = 0, 1
    while not is_enough(enough):
        too_few, enough = enough, min(2 * enough, len(options))
    return without(bisect.bisect_left(range(enough), True, too_few + 1, key=is_enough))


def _uses(graph: Graph) -> dict[int, list[int]]:
    """The values of a flat graph, with those that one weight makes together, by the first."""
    groups, pool = collections.defaultdict[int, list[int]](list), Pool()
    for made, (step, _) in enumerate(graph.nodes, 1):
        layers = (each for each in (step, *step.inner()) if weight_names(type(each)))
        weight = next((pool.array(each.arrays()[0]) for each in layers), None)
        groups[id(weight) if weight is not None and is_weight(weight) else -made].append(made)
    return {uses[0]: uses for uses in groups.values()}


def _in_pairs(graph: Graph) -> Graph:
    """The same graph, where each sum and each product has two inputs."""
    nodes: list[Node] = []
    numbers = [0]
    for primitive, inputs in graph.nodes:
        reads = [numbers[value] for value in inputs]
        while isinstance(primitive, rt.Add | rt.Multiply) and len(reads) > 2:
            nodes.append(Node(primitive, tuple(reads[:2])))
            reads[:2] = [len(nodes)]
        nodes.append(Node(primitive, tuple(reads)))
        numbers.append(len(nodes))
    return Graph(nodes)


def _forms_in(graph: Graph, shape: tuple[int, ...]) -> list[str]:
    """The form of each layer with weights."""
    inside = [stage for stage, _ in graph.walk(shape)]
    small = sum(isinstance(stage, rt.Int8Weights) for stage in inside)
    floats = sum(bool(weight_names(type(stage))) for stage in inside) - small
    kinds = rt.IntegerDense | rt.IntegerConvolution
    integers = sum(isinstance(node.primitive, kinds) for node in graph.nodes)
    return [INTEGER] * integers + [WEIGHTS] * small + [FLOAT] * floats


def _rms(x: Array, axis: int | None = None) -> Any:
    return np.sqrt(np.mean(x * x, axis=axis))


def _ratio(error: float, size: float) -> float:
    return float(error / size) if size else math.inf if error else 0.0

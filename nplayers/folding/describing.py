"""What a folded model takes and gives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nplayers.autograd.backend import Shape
from nplayers.layers import Module
from nplayers.runtime import Elementwise, Graph, Program, Reshape, Softmax, chains
from nplayers.runtime.info import ModelInfo
from nplayers.runtime.primitive import Stages


class Described(NamedTuple):
    """All of a program that is not its arithmetic."""

    shape: Shape
    classes: Sequence[str] | None
    preprocessing: dict[str, Any] | None
    report: dict[str, Any]

    def program(self, stages: Stages, dtype: Any, report: dict[str, Any], device: str) -> Program:
        report = report | self.report
        return Program(stages, self.shape, dtype, self.classes, self.preprocessing, report, device)


def describe(
    model: Module,
    lowered: Stages,
    shape: Shape,
    classes: Sequence[str] | None,
    preprocessing: dict[str, Any] | None,
) -> Described:
    """What `model`, which was lowered to these stages, knows of its inputs and outputs."""
    report: dict[str, Any] = {}
    record = ModelInfo.of(model)
    if record is not None and record.fits(shape, chains.shapes(lowered, shape)[-1]):
        report["trained_on"] = record.to_json()
        classes = record.names if classes is None else classes
        preprocessing = record.preprocessing if preprocessing is None else preprocessing
    task, outputs = _probabilities(lowered, shape)
    if outputs and (record is None or record.task == task):
        report["outputs"] = outputs  # So that `predict` does not take them for logits.

    return Described(shape, classes, preprocessing, report)


def _probabilities(stages: Stages, shape: Shape) -> tuple[str, str] | tuple[None, None]:
    """If the outputs are probabilities, the task that they suit and the report's name for them.

    They are after one softmax over them all or a sigmoid of several, whatever reshapes follow.
    """
    graph = Graph.of(stages)
    shapes, value = graph.shapes(shape), len(graph.nodes)
    size = math.prod(shapes[-1])
    while value:
        last, (value, *_) = graph.nodes[value - 1]
        if isinstance(last, Softmax) and not last.log and shapes[value][last.axis] == size:
            return "classification", "probabilities"
        if isinstance(last, Elementwise) and last.function == "sigmoid" and size > 1:
            return "multilabel", "label probabilities"
        if not isinstance(last, Reshape):
            break
    return None, None

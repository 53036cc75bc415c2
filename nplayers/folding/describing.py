"""What a folded model takes and gives."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo
from nplayers.artifact.outputs import kind_of_outputs
from nplayers.autograd.backend import Shape
from nplayers.layers import Module
from nplayers.runtime import Graph, chains
from nplayers.runtime.primitive import Stages


class Described(NamedTuple):
    """All of a program that is not its arithmetic."""

    shape: Shape
    info: ModelInfo

    def program(self, stages: Stages, dtype: Any, report: dict[str, Any], device: str) -> Program:
        """The program of these stages."""
        report = report | {"trained_on": self.info.to_json()}
        return Program(stages, self.shape, dtype, self.info.classes or None, None, report, device)


def describe(
    model: Module,
    lowered: Stages,
    shape: Shape,
    classes: Sequence[str] | None,
    preprocessing: dict[str, Any] | None,
) -> Described:
    """What `model`, which was lowered to these stages, knows of its inputs and outputs."""
    info, outputs = ModelInfo.of(model), chains.shapes(lowered, shape)[-1]
    if not info.fits(shape, outputs):
        # A new head takes what the old one did, and pixels keep their scale at another size.
        same = info.preprocessing if list(shape) == info.input_shape else None
        info = replace(info, task=None, classes=[], input_shape=[], preprocessing=same)
    if classes is not None:
        info = replace(info, classes=[str(name) for name in classes])
        if len(classes) == 2 and math.prod(outputs) == 1 and info.task == "multilabel":
            info = replace(info, task="classification")
    else:
        # The digits of a run's data set are names. Other numbers only count the outputs.
        is_binary = len(info.classes) == 2 and math.prod(outputs) == 1
        if not (info.names_fit(outputs) and (info.names or info.dataset or is_binary)):
            info = replace(info, classes=[])
    info = replace(
        info,
        preprocessing=info.preprocessing if preprocessing is None else preprocessing,
        outputs=kind_of_outputs(Graph.of(lowered), shape),
    )
    return Described(shape, info.shipped())

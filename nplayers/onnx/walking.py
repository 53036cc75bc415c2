"""A walk over a file's nodes, which works out constants and converts the rest."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape

from . import constants
from .builder import Builder, Operand, Value
from .operators.table import OPERATORS
from .planning import needed_nodes
from .reading import Source, prefixed


class Walk:
    """One pass over a file, for one batch size."""

    def __init__(self, source: Source, builder: Builder, entry: Any) -> None:
        self.source, self.builder = source, builder
        self.known: dict[str, Operand | None] = {"": None, entry.name: builder.input}
        self.weights: dict[str, Any] = {}
        self.missing: dict[str, str] = {}
        # Values are all computed in one type, but `CastLike` gives constants the file's.
        kind = source.dtype(entry.type.tensor_type.elem_type)
        self.file_type = kind if kind.kind == "f" else np.dtype(np.float32)

    def run(self, graph: Any, outputs: Sequence[str]) -> list[Operand]:
        """Convert what `outputs` need of a graph, and give their values."""
        self.weights |= {tensor.name: tensor for tensor in graph.initializer}
        for node in needed_nodes(graph, outputs):
            inputs = [self._get(name) for name in node.input]
            with prefixed(_describe(node)):
                results = self._convert(node, inputs)
            self.known.update((k, v) for k, v in zip(node.output, results, strict=False) if k)
            self.missing |= dict.fromkeys(node.output[len(results) :], _describe(node))
        return [self._get(name) for name in outputs]

    def _get(self, name: str) -> Any:
        if name not in self.known:
            if name in self.missing:
                raise ValueError(f"{self.missing[name]}: only its first output is supported")
            if name not in self.weights:
                raise ValueError(f"it uses {name!r}, which nothing computes")
            self.known[name] = self.source.array(self.weights[name], self.builder.budget)
        return self.known[name]

    def _convert(self, node: Any, inputs: list[Any]) -> Sequence[Operand]:
        builder, operator = self.builder, node.op_type
        if operator == "If":
            branch = self.source.attributes(node)["then_branch" if inputs[0] else "else_branch"]
            return self.run(branch, [each.name for each in branch.output])
        if operator in ("Shape", "Size") and isinstance(inputs[0], Value):
            return [
                _measure(operator, builder.file_shape(inputs[0]), **self.source.attributes(node))
            ]
        if operator == "CastLike" and isinstance(inputs[1], Value):
            inputs[1] = np.zeros((), self.file_type)
        if not any(isinstance(each, Value) for each in inputs):
            return constants.evaluate(self.source, builder.budget, node, inputs)
        converter, attributes = OPERATORS[operator], self.source.attributes(node)
        _check_arguments(converter, inputs, attributes)
        builder.outputs = len(node.output)
        results = converter(builder, *inputs, **attributes)
        return results if isinstance(results, list) else [results]


def _check_arguments(converter: Any, inputs: Sequence[Any], attributes: dict[str, Any]) -> None:
    """A converter's signature says what it honours, and which inputs may be computed."""
    parameters = list(inspect.signature(converter).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY]
    if unknown := [name for name in attributes if name not in names]:
        raise ValueError(f"its attribute {', '.join(unknown)} is not supported")
    for parameter, given in zip(parameters, inputs, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            break
        if isinstance(given, Value) and parameter.annotation not in (Value, Operand):
            raise ValueError(f"its {parameter.name} must be a constant, but depends on the input")
        if not isinstance(given, Value) and parameter.annotation is Value:
            raise ValueError(f"its {parameter.name} must depend on the input")


def _measure(operator: str, shape: Shape, start: int = 0, end: int | None = None) -> Array:
    return np.array(shape[start:end] if operator == "Shape" else math.prod(shape), np.int64)


def _describe(node: Any) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"

"""`from_onnx`: which of a file's values are the input and the output, and the module between."""

import inspect
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nplayers.artifact.hdf5 import Limits
from nplayers.artifact.info import ModelInfo
from nplayers.autograd import no_grad
from nplayers.autograd.backend import Array, Shape
from nplayers.datasets.targets import TASKS
from nplayers.layers.embedding import Embedding
from nplayers.layers.module import graph_of
from nplayers.runtime.embedding import as_indices

from . import reading
from .builder import Builder, Computed, Operand
from .network import Imported
from .operators.quantized import TRUNCATED, look_up, whole_type
from .operators.table import ML_OPERATORS, OPERATORS
from .outputs import Output, choose_output, final_softmax, made_by
from .qdq import KEEP_NAN
from .reading import (
    CONSTANT_ONLY,
    ML_DOMAIN,
    OWN_DOMAINS,
    Budget,
    Entry,
    Source,
    branches,
    input_entry,
    needed_nodes,
    prefixed,
    reads,
)

FIRST_OPSET, LAST_OPSET = 7, 29
"""The versions whose changes to the operators are heeded."""

# Placeholders for a free batch size: primes that no layer's width is likely to be taken for.
_PLACEHOLDER_BATCHES = (13, 17)
_WIDE, _DYNAMIC = (np.int32, np.int64), "DynamicQuantizeLinear"


def unsupported(source: Source, nodes: Sequence[Any], live: set[str]) -> Iterator[str]:
    """The operators that cannot be run. `live` gains the names that depend on the input."""
    for node in nodes:
        name, computed = node.op_type, not live.isdisjoint(node.input)
        if node.domain == ML_DOMAIN and name in ML_OPERATORS and computed:
            pass
        elif node.domain not in OWN_DOMAINS:
            yield f"{node.domain}.{name}"
        elif name not in OPERATORS and name not in CONSTANT_ONLY:
            yield name
        elif computed and name not in (*OPERATORS, "Shape", "Size"):
            yield f"{name} (but on constants)"
        elif not _version_is_known(source, name):
            yield f"{name} of opset {source.opset} (opsets {FIRST_OPSET} to {LAST_OPSET} are read)"
        for branch in branches(node):
            yield from unsupported(source, branch.node, live)
        shape_only = name in ("Shape", "Size") or (name == "CastLike" and node.input[0] not in live)
        if not shape_only and not live.isdisjoint(reads(node)):
            live.update(filter(None, node.output))


def _version_is_known(source: Source, name: str) -> bool:
    """Whether the operator has a meaning at the file's opset that it also has in our range."""
    defs = source.onnx.defs
    try:
        since = defs.get_schema(name, max(source.opset, FIRST_OPSET)).since_version
    except defs.SchemaError:
        return False
    return bool(since <= min(source.opset, LAST_OPSET))


class Walk:
    """One pass over a file, for one batch size."""

    def __init__(self, source: Source, builder: Builder, entry: Any) -> None:
        self.source, self.builder = source, builder
        self.known: dict[str, Operand | None] = {"": None, entry.name: builder.input}
        self.weights: dict[str, Any] = {}
        self.missing: dict[str, str] = {}
        self.whole: dict[str, Any] = {}  # The types of the values that are integers in the file.
        # Values are all computed in one type, but `CastLike` gives constants the file's.
        kind = source.dtype(entry.type.tensor_type.elem_type)
        self.file_type = kind if kind.kind == "f" else np.dtype(np.float32)
        if kind in _WIDE:
            self.whole[entry.name] = np.int64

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
        if operator in ("Shape", "Size") and isinstance(inputs[0], Computed):
            return [
                _measure(operator, builder.file_shape(inputs[0]), **self.source.attributes(node))
            ]
        if operator == "CastLike" and isinstance(inputs[1], Computed):
            inputs[1] = np.zeros((), self.file_type)
        if not any(isinstance(each, Computed) for each in inputs):
            return reading.evaluate(self.source, builder.budget, node, inputs)
        converter = (ML_OPERATORS if node.domain == ML_DOMAIN else OPERATORS)[operator]
        attributes, types = self.source.attributes(node), list(map(self.whole.get, node.input))
        if operator == "Cast" and self.source.dtype(attributes["to"]) in _WIDE:
            self.whole[node.output[0]] = np.int64 if types[0] is np.bool_ else types[0] or TRUNCATED
            return inputs
        if operator == "Gather" and types == [None, np.uint8] and _is_bytes(inputs[0]):
            self.whole[node.output[0]] = np.uint8
            return [look_up(builder, *inputs)]
        if operator == "DequantizeLinear" and types[0] and [*inputs, None][2] is None:
            inputs = [*inputs[:2], np.zeros((), types[0])]
        _check_arguments(converter, inputs, attributes)
        if kind := whole_type(operator, inputs, types, attributes):
            self.whole |= dict.fromkeys(node.output[:: 2 if operator == _DYNAMIC else 1], kind)
        builder.outputs = len(node.output)
        results = converter(builder, *inputs, **attributes)
        return results if isinstance(results, list) else [results]


def _is_bytes(operand: Operand) -> bool:
    return isinstance(operand, np.ndarray) and operand.dtype == np.uint8


def _check_arguments(converter: Any, inputs: Sequence[Any], attributes: dict[str, Any]) -> None:
    """A converter's signature says what it honors, and which inputs may be computed."""
    parameters = list(inspect.signature(converter).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY]
    if unknown := [name for name in attributes if name not in names]:
        raise ValueError(f"its attribute {', '.join(unknown)} is not supported")
    for parameter, given in zip(parameters, inputs, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            break
        if isinstance(given, Computed) and parameter.annotation not in (Computed, Operand):
            raise ValueError(f"its {parameter.name} must be a constant, but depends on the input")
        if not isinstance(given, Computed) and parameter.annotation is Computed:
            raise ValueError(f"its {parameter.name} must depend on the input")


def _measure(operator: str, shape: Shape, start: int = 0, end: int | None = None) -> Array:
    return np.array(shape[start:end] if operator == "Shape" else math.prod(shape), np.int64)


def _describe(node: Any) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"


def from_onnx(
    path: str | os.PathLike[str],
    input_shape: Sequence[int] | None = None,
    *,
    output: str | None = None,
    logits: bool = False,
    per_sample: bool = False,
    limits: Limits | None = None,
) -> Imported:
    """The network in an ONNX file, as a module in evaluation mode. Needs the onnx extra.

    It takes what the file takes, in the file's axis order, in batches of any size.

    Args:
        input_shape: The sizes of one sample, where the file leaves some free or has no batch axis.
        output: The name of the value to compute: one of several outputs, or an inner one.
        logits: Leave out a final softmax, so that the model can be trained by cross-entropy.
        per_sample: Take a free batch size to be 1, so that the file is applied to each sample
            alone. It may then move its batch axis, as attention does.
        limits: Its `max_bytes` bounds the file, the weights, and any one value of a sample.

    Raises:
        ValueError: The file cannot be run. The message lists every unsupported operator.
    """
    limits = limits or Limits()
    with prefixed(f"cannot import {path}"):
        source = Source(path, limits)
        for node in source.graph.node:
            if (node.name, node.op_type) == (KEEP_NAN, "Where"):  # Every program does that itself.
                node.op_type = "Identity"
                del node.input[:2]
        if output is None and (shared := _shared_nodes(source.graph)):
            # Before asking for a choice among the outputs, tell what no choice would avoid.
            _only_input(source, shared)
            _check_operators(source, shared)
        chosen = choose_output(source, output, Budget(limits))
        name, softmax = chosen.name, final_softmax(source.graph, chosen.name)
        if logits and softmax is not None:
            name, softmax = softmax.input[0], None
        nodes = needed_nodes(source.graph, [name])
        described = _only_input(source, nodes)
        _check_operators(source, nodes)
        entry = _entry_of(source, described, nodes, input_shape)
        probabilities = softmax is not None and softmax.op_type == "Softmax"
        dtype, batch = _working_type(source, described, nodes), entry.batch

        def convert(batch: int) -> Imported:
            builder = Builder(entry, batch, source.opset, dtype, Budget(limits))
            builder.budget.check_sample(entry.sample)
            walk = Walk(source, builder, described)
            (y,) = walk.run(source.graph, [name])
            if not isinstance(y, Computed):
                raise ValueError(f"{made_by(nodes, [name])} does not depend on the input's values")
            if walk.whole.get(name) is TRUNCATED:
                raise ValueError(f"{made_by(nodes, [name])} is a Cast of floats to integers")
            with prefixed(made_by(nodes, [name])):
                operations = builder.finish(y)
            model = Imported(operations, entry, name, probabilities, source.metadata)
            model.trained_on = _described(source.metadata, chosen)
            return model.to(dtype=dtype).eval()

        if per_sample and batch not in (None, 1):
            raise ValueError(f"it fixes its batch at {batch}, so it cannot take each sample alone")
        # Such a file takes its scales from the whole batch, and no output may depend on the others.
        is_dynamic = batch is None and any(node.op_type == _DYNAMIC for node in nodes)
        batch = 1 if per_sample or is_dynamic else batch
        model = convert(batch or _PLACEHOLDER_BATCHES[0])
        if batch is None and any(node.op_type in ("Shape", "Size") for node in nodes):
            _check_same(model, convert(_PLACEHOLDER_BATCHES[1]))
        return model


def _described(metadata: Mapping[str, str], output: Output) -> ModelInfo:
    """What `to_onnx` wrote of a model, or its own nodes say. An inner value has no classes."""

    def entry(key: str, kind: type[Any]) -> Any:
        try:
            value = json.loads(metadata.get(key, "null"))
        except ValueError:
            return kind()
        return value if isinstance(value, kind) else kind()  # Another exporter's use of the key.

    steps, task, ends = entry("preprocessing", dict), entry("task", str), entry("input", dict)
    low, high = (
        ends["range"] if "range" in ends and ends.get("dtype") == "float32" else (None, None)
    )
    is_ours = bool(steps.keys() & {"shape", "table", "range", "audio"})
    threshold, false_alarms = entry("threshold", float), entry("false_alarms", float)
    is_detector = output.is_whole and task == "anomaly" and bool(false_alarms)
    return ModelInfo(
        task=task if is_detector or (output.is_whole and task in TASKS) else output.task,
        threshold=threshold if is_detector else None,
        false_alarms=false_alarms if is_detector else None,
        classes=[str(name) for name in output.classes or entry("classes", list) * output.is_whole],
        preprocessing=steps if is_ours else None,
        low=low,
        high=high,
        guessed_scale=not is_ours and low is None,
    )


def _check_operators(source: Source, nodes: Sequence[Any]) -> None:
    if faults := sorted(set(unsupported(source, nodes, {each.name for each in source.inputs}))):
        raise ValueError(f"it has operators that are not supported: {', '.join(faults)}")


def _shared_nodes(graph: Any) -> list[Any]:
    """The nodes that every output needs, if there are several outputs."""
    if len(graph.output) == 1:
        return []
    first, *others = (needed_nodes(graph, [each.name]) for each in graph.output)
    made = [{tuple(node.output) for node in nodes} for nodes in others]
    return [node for node in first if all(tuple(node.output) in each for each in made)]


def _only_input(source: Source, nodes: Sequence[Any]) -> Any:
    """The one input, as the file describes it."""
    read = {name for node in nodes for name in reads(node)}
    inputs = [each for each in source.inputs if each.name in read] or source.inputs
    if len(inputs) != 1:
        listed = [_read_by(each.name, nodes) for each in inputs]
        listed = listed or sorted({node.op_type for node in nodes})
        is_frame = source.producer == "skl2onnx"
        raise ValueError(
            f"a model has one input and one output, and it has {len(inputs)} inputs: "
            + ", ".join(listed)
            + "; give skl2onnx an array, since it makes an input of each column" * is_frame
        )
    return inputs[0]


def _read_by(name: str, nodes: Sequence[Any]) -> str:
    users = {node.op_type for node in nodes if name in reads(node)}
    return f"{name!r} (read by {', '.join(sorted(users))})"


def _entry_of(
    source: Source, entry: Any, nodes: Sequence[Any], given: Sequence[int] | None
) -> Entry:
    """The input as a model takes it."""
    with prefixed(f"its input {_read_by(entry.name, nodes)}"):
        kind = source.onnx.TensorProto.DataType.Name(entry.type.tensor_type.elem_type).lower()
        cast_at_once = kind == "uint8" and _only_moved_until_cast(nodes, entry.name)
        if kind not in ("float", "float16", "double", "int32", "int64") and not cast_at_once:
            raise ValueError(f"its type is {kind}, and a model takes floats, int32 or int64")
        return input_entry(entry, given)


def _only_moved_until_cast(nodes: Sequence[Any], name: str) -> bool:
    """Whether an input of whole numbers meets no arithmetic, so that floats can stand for it."""
    whole = {name}
    for node in nodes:
        ends = node.op_type in ("Cast", "Shape", "DequantizeLinear", "MatMulInteger", "ConvInteger")
        if not whole.isdisjoint(reads(node)) and not ends:
            if node.op_type not in ("Identity", "Transpose", "Reshape", "Unsqueeze", "Squeeze"):
                return False
            whole.update(node.output)
    return True


def _working_type(source: Source, entry: Any, nodes: Sequence[Any]) -> Any:
    """float64 if the file computes anything in it, since that may be for want of range."""
    live, types = {entry.name}, [entry.type.tensor_type.elem_type]
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not live.isdisjoint(reads(node)):
            live.update(node.output)
            types += [each.i for each in node.attribute if each.name == "to"]
    return np.dtype(np.float64 if source.onnx.TensorProto.DOUBLE in types else np.float32)


def _check_same(model: Imported, other: Imported) -> None:
    """Refuse a file whose numbers follow its batch size, such as one that divides by it."""
    x: Array = np.random.default_rng(0).random((1, *model.input_shape))
    if any(isinstance(layer, Embedding) for layer in model.layers):
        x = as_indices(x, graph_of(model, model.input_shape))
        if x is None:
            return
    with no_grad(), np.errstate(all="ignore"):
        y, z = model(x).numpy(), other(x).numpy()
    if y.shape != z.shape or not np.allclose(y, z, rtol=1e-5, atol=0, equal_nan=True):
        raise ValueError("through Shape or Size, a sample's output depends on the batch's size")

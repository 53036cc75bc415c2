"""`from_onnx`: which of a file's values are the input and the output, and the module between."""

import graphlib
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
from nplayers.datasets.dataset import TASKS

from . import reading
from .builder import Builder, Computed, Operand
from .network import Imported
from .operators.quantized import look_up, whole_type
from .operators.table import OPERATORS
from .reading import CONSTANT_ONLY, OWN_DOMAINS, Budget, Source, branches, input_sizes, prefixed

FIRST_OPSET, LAST_OPSET = 7, 29
"""The versions whose changes to the operators are heeded."""

# Placeholders for a free batch size: primes that no layer's width is likely to be taken for.
_PLACEHOLDER_BATCHES = (13, 17)
_WIDE, _DYNAMIC = (np.int32, np.int64), "DynamicQuantizeLinear"


def needed_nodes(graph: Any, outputs: Sequence[str]) -> list[Any]:
    """The nodes that `outputs` depend on, in the file's order if that can be run."""
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    before: dict[int, set[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (place := pending.pop()) not in before:
            before[place] = {makers[name] for name in reads(nodes[place]) if name in makers}
            pending += before[place]
    if all(max(earlier, default=-1) < place for place, earlier in before.items()):
        return [nodes[place] for place in sorted(before)]
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError:
        raise ValueError("its nodes form a cycle") from None


def reads(node: Any) -> Iterator[str]:
    """The names that a node reads, those in its branches included."""
    yield from filter(None, node.input)
    for branch in branches(node):
        yield from (each.name for each in branch.output)
        yield from (name for inner in branch.node for name in reads(inner))


def unsupported(source: Source, nodes: Sequence[Any], live: set[str]) -> Iterator[str]:
    """The operators that cannot be run. `live` gains the names that depend on the input."""
    for node in nodes:
        name, computed = node.op_type, not live.isdisjoint(node.input)
        if node.domain not in OWN_DOMAINS:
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
        converter, attributes = OPERATORS[operator], self.source.attributes(node)
        types = [self.whole.get(name) for name in node.input]
        if operator == "Cast" and types[0] and self.source.dtype(attributes["to"]) in _WIDE:
            self.whole[node.output[0]] = types[0]
            return inputs
        if operator == "Gather" and types == [None, np.uint8] and isinstance(inputs[0], np.ndarray):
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


def _check_arguments(converter: Any, inputs: Sequence[Any], attributes: dict[str, Any]) -> None:
    """A converter's signature says what it honours, and which inputs may be computed."""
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
        input_shape: The sizes of one sample, where the file leaves some free.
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
        _check_operators(source, [output] if output else [y.name for y in source.graph.output])
        is_whole = output is None
        output = _choose_output(source.graph, output)
        softmax = _final_softmax(source.graph, output)
        if logits and softmax is not None:
            output, softmax = softmax.input[0], None
        nodes = needed_nodes(source.graph, [output])
        entry, batch, sample = _find_input(source, nodes, input_shape)
        probabilities = softmax is not None and softmax.op_type == "Softmax"
        dtype = _working_type(source, entry, nodes)

        def convert(batch: int) -> Imported:
            builder = Builder(sample, batch, source.opset, dtype, Budget(limits))
            builder.budget.check_sample(sample)
            walk = Walk(source, builder, entry)
            (y,) = walk.run(source.graph, [output])
            if not isinstance(y, Computed):
                raise ValueError(
                    f"{_makers(nodes, [output])} does not depend on the input's values"
                )
            model = Imported(builder.finish(y), sample, probabilities, source.metadata)
            model.trained_on = _described(source.metadata, is_whole)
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


def _described(metadata: Mapping[str, str], is_whole: bool) -> ModelInfo:
    """What `to_onnx` wrote of a model. Its classes and task are not those of an inner value."""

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
    is_ours = bool(steps.keys() & {"shape", "table", "range"})
    return ModelInfo(
        task=task if is_whole and task in TASKS else None,
        classes=[str(name) for name in entry("classes", list)] if is_whole else [],
        preprocessing=steps if is_ours else None,
        low=low,
        high=high,
        guessed_scale=not is_ours and low is None,
    )


def _check_operators(source: Source, outputs: Sequence[str]) -> None:
    nodes, live = needed_nodes(source.graph, outputs), {each.name for each in source.inputs}
    if faults := sorted(set(unsupported(source, nodes, live))):
        hint = f"; --output keeps only one of {', '.join(outputs)}" if len(outputs) > 1 else ""
        raise ValueError(f"it has operators that are not supported: {', '.join(faults)}{hint}")


def _choose_output(graph: Any, chosen: str | None) -> str:
    names = [each.name for each in graph.output]
    if chosen is None and len(names) > 1:
        raise ValueError(
            f"it has {len(names)} outputs, {_makers(graph.node, names)}: choose one with --output, "
            "or output= in Python"
        )
    if chosen is not None and not (chosen and any(chosen in node.output for node in graph.node)):
        raise ValueError(f"it computes no {chosen!r}; its output is {_makers(graph.node, names)}")
    return chosen or str(names[0])


def _final_softmax(graph: Any, output: str) -> Any:
    """The softmax that makes `output`, if one does."""
    for node in reversed(needed_nodes(graph, [output])):
        if output in node.output:
            if node.op_type in ("Softmax", "LogSoftmax"):
                return node
            idle = "Identity", "Cast", "Reshape", "Flatten", "Squeeze"
            if node.op_type not in (*idle, "QuantizeLinear", "DequantizeLinear"):
                break
            output = node.input[0]
    return None


def _find_input(
    source: Source, nodes: Sequence[Any], given: Sequence[int] | None
) -> tuple[Any, int | None, Shape]:
    """The one input, its batch size and a sample's shape."""
    inputs = source.inputs
    users = {each.name: [n.op_type for n in nodes if each.name in reads(n)] for each in inputs}
    inputs = [each for each in inputs if users[each.name]] or inputs
    shown = [f"{each.name!r} (read by {', '.join(sorted({*users[each.name]}))})" for each in inputs]
    if len(inputs) != 1:
        listed = ", ".join(shown) or ", ".join(sorted({node.op_type for node in nodes}))
        raise ValueError(f"a model takes one input, and it has {len(inputs)}: {listed}")
    (entry,) = inputs
    with prefixed(f"its input {shown[0]}"):
        kind = source.onnx.TensorProto.DataType.Name(entry.type.tensor_type.elem_type).lower()
        cast_at_once = kind == "uint8" and _only_moved_until_cast(nodes, entry.name)
        if kind not in ("float", "float16", "double") and not cast_at_once:
            raise ValueError(f"its type is {kind}, and a model takes floats")
        return entry, *input_sizes(entry, given)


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
    x = np.random.default_rng(0).random((1, *model.input_shape))
    with no_grad(), np.errstate(all="ignore"):
        y, z = model(x).numpy(), other(x).numpy()
    if y.shape != z.shape or not np.allclose(y, z, rtol=1e-5, atol=0, equal_nan=True):
        raise ValueError("through Shape or Size, a sample's output depends on the batch's size")


def _makers(nodes: Sequence[Any], names: Sequence[str]) -> str:
    operators = {name: node.op_type for node in nodes for name in node.output}
    return ", ".join(f"{name!r} from {operators.get(name, 'no node')}" for name in names)

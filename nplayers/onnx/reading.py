"""An ONNX file, parsed and checked against the limits, and the constants that it computes."""

import graphlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nplayers.artifact.hdf5 import Limits
from nplayers.autograd.backend import Array, Shape
from nplayers.extras import require
from nplayers.runtime.primitive import as_shape

MAX_NODES = 20_000
OWN_DOMAINS, ML_DOMAIN = ("", "ai.onnx"), "ai.onnx.ml"
_MALFORMED_FILE_ERRORS = (
    *(ValueError, TypeError, LookupError),
    *(ArithmeticError, RuntimeError, AttributeError),
)

# These are taken on constants only. Each one's size is known before it runs.
CONSTANT_ONLY = frozenset(
    """
    Constant ConstantOfShape Range Shape Size If Floor Ceil Round Mod Xor IsNaN IsInf
    Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Trilu EyeLike OneHot ArgMax ArgMin TopK
    ReduceProd CumSum ScatterND ScatterElements GatherElements
    """.split()  # noqa: SIM905
)
# Shapes, axes and bounds are short: inference needs no other array's numbers.
_MAX_SHAPE_DATA = 64


class Budget:
    """Counts arrays as float32, and refuses each that is past the limit before it exists."""

    def __init__(self, limits: Limits) -> None:
        self._limit, self._spent = limits.max_bytes, 0

    def spend(self, shape: Sequence[int]) -> None:
        """Count an array that is kept."""
        self.check_sample(shape)
        self._spent += 4 * math.prod(shape)
        if self._spent > self._limit:
            raise ValueError(f"the weights and constants are {self._over}")

    def check_sample(self, shape: Sequence[int]) -> None:
        """Refuse an array that alone is past the limit."""
        if min(shape, default=0) < 0:
            raise ValueError(f"an array cannot have the shape {tuple(shape)}")
        if 4 * math.prod(shape) > self._limit:
            raise ValueError(f"an array of shape {tuple(shape)} is {self._over}")

    @property
    def _over(self) -> str:
        return f"over the limit of {self._limit:,} bytes: to allow more, raise max_bytes in Limits"


class Source:
    """A parsed file. Its weights are decoded, and read from other files, only when asked for."""

    def __init__(self, path: str | os.PathLike[str], limits: Limits) -> None:
        self.onnx, self.path = require("onnx", "onnx"), Path(path)
        if (size := self.path.stat().st_size) > limits.max_bytes:
            raise ValueError(f"it has {size:,} bytes, over the limit of {limits.max_bytes:,}")
        if not self.path.is_file():
            raise ValueError("it is not a file")
        damaged = require("google.protobuf.message", "onnx").DecodeError
        try:
            model = self.onnx.load(self.path, format="protobuf", load_external_data=False)
        except damaged:
            model = self.onnx.ModelProto()
        opsets = [each.version for each in model.opset_import if each.domain in OWN_DOMAINS]
        if not model.graph.output or not model.opset_import:
            raise ValueError("it is not an ONNX model, or it is damaged or cut short")
        if _count_nodes(model) > MAX_NODES:
            raise ValueError(f"it has more nodes than the limit of {MAX_NODES:,}")
        if model.functions:
            model = require("onnx.inliner", "onnx").inline_local_functions(model)
        self.graph, self.opset = model.graph, max(opsets, default=1)
        self.producer = model.producer_name
        # Old files list their weights among the inputs too.
        weights = {tensor.name for tensor in self.graph.initializer}
        self.inputs = [each for each in self.graph.input if each.name not in weights]
        self.metadata = {each.key: each.value for each in model.metadata_props}
        if self.opset > (newest := self.onnx.defs.onnx_opset_version()):
            raise ValueError(
                f"it has opset {self.opset}, and the installed onnx package knows up to {newest}: "
                "run pip install --upgrade onnx"
            )

    def array(self, tensor: Any, budget: Budget) -> Array:
        """The numbers of a `TensorProto`."""
        budget.spend(tensor.dims)
        folder = self.path.parent
        if self.onnx.external_data_helper.uses_external_data(tensor):
            location = {each.key: each.value for each in tensor.external_data}.get("location", "")
            file = (folder / location).resolve()
            if not file.is_relative_to(folder.resolve()):
                raise ValueError(f"its external data {location!r} is outside its own folder")
            if not file.is_file():
                raise ValueError(f"its weights are in {location!r}, which must lie beside it")
        try:
            return self.onnx.numpy_helper.to_array(tensor, str(folder))
        except (self.onnx.checker.ValidationError, ValueError, TypeError, KeyError) as error:
            raise ValueError(f"cannot read the tensor {tensor.name!r}: {error}") from error

    def attributes(self, node: Any) -> dict[str, Any]:
        """A node's attributes, with text decoded."""
        found = {each.name: self.onnx.helper.get_attribute_value(each) for each in node.attribute}
        return {name: v.decode() if isinstance(v, bytes) else v for name, v in found.items()}

    def dtype(self, code: int) -> Any:
        """The NumPy type for one of ONNX's."""
        return np.dtype(self.onnx.helper.tensor_dtype_to_np_dtype(code))


class Entry(NamedTuple):
    """A file's input.

    Attributes:
        batch: Its batch size, or None if that is free.
        sample: The shape of a sample, as the model takes it.
        shape: The shape that the file's operators see, at a batch of 1.
    """

    name: str
    batch: int | None
    sample: Shape
    shape: Shape


def input_entry(described: Any, given: Sequence[int] | None) -> Entry:
    """An input, for samples of the shape that it states, or else of the `given` one."""
    name, kind = described.name, described.type.tensor_type
    sizes = [each.dim_value if each.dim_value > 0 else None for each in kind.shape.dim]
    shown = ", ".join(
        str(size or each.dim_param or "?") for size, each in zip(sizes, kind.shape.dim, strict=True)
    )
    if given is None:
        if kind.HasField("shape") and not sizes:
            raise ValueError("it is a single number, and a sample needs an axis")
        if None in (given := sizes[1:] or sizes or [None]):  # type: ignore[assignment]
            raise ValueError(
                f"its shape is ({shown or 'not given'}), with sizes left free: give all the sizes "
                "of one sample, as in --input-shape 3 224 224, or input_shape= in Python"
            )
    sample = as_shape(given, "input_shape")
    if not kind.HasField("shape"):
        return Entry(name, None, sample, (1, *sample))
    row = (math.prod(sample),)  # A file that takes a row of numbers may be given an image.
    for seen in [sample, row] if sizes and sizes[-1] else [sample]:
        if sizes and _fits(sizes[1:], seen):
            return Entry(name, sizes[0], sample, (1, *seen))
        # It has no batch axis; or time comes first, and then a batch of 1.
        if _fits(sizes, seen) and (
            len(sizes) == 1 or (sizes[0] or 1) > 1 or seen[0] > seen[1] == 1
        ):
            return Entry(name, 1, sample, seen)
    raise ValueError(
        f"it has the shape ({shown}), which --input-shape {' '.join(map(str, sample))} does "
        "not fit: give one sample's sizes, in the file's order and without the batch"
    )


def _fits(sizes: Sequence[int | None], shape: Shape) -> bool:
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) > 0 and all(size in (None, own) for size, own in pairs)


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


def branches(node: Any) -> Iterator[Any]:
    """The graphs inside a node."""
    return (each.g for each in node.attribute if each.HasField("g"))


@contextmanager
def prefixed(subject: str) -> Iterator[None]:
    """Say where an error arose. A malformed file may cause one of any kind."""
    try:
        yield
    except _MALFORMED_FILE_ERRORS as error:
        raise ValueError(f"{subject}: {error}") from error


def _count_nodes(model: Any) -> int:
    """The nodes that there will be once functions are opened up, or some number past the limit."""
    functions = {(each.domain, each.name): each for each in model.functions}
    pending, count = [model.graph], 0
    while pending and count <= MAX_NODES:
        for node in pending.pop().node:
            count += 1
            pending += branches(node)
            if (node.domain, node.op_type) in functions:
                pending.append(functions[node.domain, node.op_type])
    return count


def evaluate(source: Source, budget: Budget, node: Any, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of `node`, by the onnx package's reference implementation."""
    if node.op_type == "Constant":
        return [_constant(source, budget, node)]
    onnx, helper = source.onnx, source.onnx.helper
    feeds = {name: array for name, array in zip(node.input, inputs, strict=True) if name}
    if any(each.t.external_data for each in node.attribute):
        raise ValueError("an attribute of it is kept in another file")
    plain = onnx.NodeProto()
    plain.CopyFrom(node)
    plain.domain = ""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    }
    short = {name: a for name, a in feeds.items() if a.size <= _MAX_SHAPE_DATA}
    try:
        results = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, source.opset),
            plain,
            types,
            {name: onnx.numpy_helper.from_array(array, name) for name, array in short.items()},
            opset_imports=[helper.make_opsetid("", source.opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(str(error)) from error
    for result in results.values():
        budget.spend([each.dim_value or 1 for each in result.tensor_type.shape.dim])

    # Only inside a graph does the evaluator heed the opset.
    inlets, outlets = (
        [helper.make_empty_tensor_value_info(name) for name in names]
        for names in (feeds, node.output)
    )
    graph = helper.make_graph([plain], "constant", inlets, outlets)
    evaluator = require("onnx.reference", "onnx").ReferenceEvaluator
    # It lacks the older DequantizeLinear, to which version 19 only added types.
    opset = max(source.opset, 19) if node.op_type == "DequantizeLinear" else source.opset
    return list(map(np.asarray, evaluator(graph, opsets={"": opset}).run(None, feeds)))


def _constant(source: Source, budget: Budget, node: Any) -> Array:
    ((name, value),) = source.attributes(node).items()
    if name == "value":
        return source.array(value, budget)
    if name in ("value_int", "value_ints", "value_float", "value_floats"):
        return np.array(value, np.int64 if "int" in name else np.float32)
    raise ValueError(f"its attribute {name} is not supported")

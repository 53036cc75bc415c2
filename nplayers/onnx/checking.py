"""A converted model against ONNX Runtime on the file that it came from."""

import math
import os
from typing import Any, NamedTuple

import numpy as np

from nplayers.artifact import Program
from nplayers.autograd import no_grad
from nplayers.extras import require
from nplayers.folding.checking import INT8_AGREEMENT, INT8_MARGIN, jittered
from nplayers.runtime.embedding import as_indices, lookups
from nplayers.runtime.quantized import is_quantized

from .network import ImageInput, Imported

_TYPES = {"float": np.float32, "double": np.float64} | {
    name: np.dtype(name).type for name in ("float16", "uint8", "int32", "int64")
}
# Of the largest output. Rounding stays well below these, and a misread operator well above.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
# Enough to show what rounding does to a quantized model's outputs. About one integer in a thousand
# is a step from ONNX's, which changes later roundings.
_INT8_SAMPLES = 16


class Difference(NamedTuple):
    """The largest difference between two outputs, the largest output, and the fraction allowed."""

    largest: float
    scale: float
    tolerance: float
    judge: str | None = None
    """Who gave the expected outputs, if ONNX Runtime did not."""

    @property
    def acceptable(self) -> bool:
        """Whether rounding explains it. A NaN does not pass."""
        return self.largest <= self.tolerance * self.scale

    def __str__(self) -> str:
        if self.largest == math.inf and not self.scale:
            return "the size of its output"
        judge = f" (measured from {self.judge})" if self.judge else ""
        return f"{self.largest:.2g}, where the largest output is {self.scale:.3g}{judge}"


class RuntimeRefusal(Exception):
    """ONNX Runtime cannot run a file, so there is nothing to compare with."""


def compare_with_runtime(
    program: Program,
    path: str | os.PathLike[str],
    front: ImageInput,
    imported: Imported,
    per_sample: bool,
) -> Difference:
    """Run `program` on random pixels, and the file on what `front` makes of them."""
    runtime, onnx = require("onnxruntime", "bench"), require("onnx", "onnx")
    quantized = is_quantized(program.graph, program.input_shape)
    try:
        model = onnx.load(path, format="protobuf")
        operators = {node.op_type for node in model.graph.node}
        _prepare(onnx, model.graph, imported.output)
        session = _session(runtime, model, quantized)
        entry = imported.entry
        (kind,) = (each.type for each in session.get_inputs() if each.name == entry.name)
        dtype = _TYPES[kind.removeprefix("tensor(").removesuffix(")")]
        size = 1 if per_sample or "DynamicQuantizeLinear" in operators else entry.batch or 4
        calls = -(-_INT8_SAMPLES // size) if quantized else 1
        shape, is_whole = (calls * size, *program.input_shape), np.dtype(dtype).kind != "f"
        x: Any = np.random.default_rng(0).integers(256, size=shape).astype(program.dtype)
        # A file of integers needs whole numbers, whether or not `front` scales them up.
        x /= 1 if is_whole and front.scale.data.max() == 1 else 255
        if (x := as_indices(x, program.graph)) is None:
            raise ValueError("its embedding accepts none of the random indices that were tried")

        def run(judge: Any, x: np.ndarray) -> np.ndarray:
            with no_grad():
                fed = front(x).numpy()
            fed = np.rint(fed) if is_whole else fed
            fed = (fed.clip(0, 255) if dtype is np.uint8 else fed).astype(dtype)
            parts = fed.reshape(calls, -1, *entry.shape[1:])
            return np.stack([judge.run(None, {entry.name: part})[0] for part in parts])

        expected = run(session, x)
    except Exception as error:  # Its errors have no common base.
        raise RuntimeRefusal(str(error)) from error
    halves = dtype is np.float16 or any(
        each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer
    )
    found, tolerance = program(x), _HALF_TOLERANCE if halves else _TOLERANCE
    if quantized and lookups(program.graph):  # Indices cannot be moved a little.
        tolerance = max(tolerance, INT8_MARGIN * INT8_AGREEMENT)
    elif quantized:
        noise = _difference(run(session, jittered(x)), expected, 0)
        tolerance = max(tolerance, INT8_AGREEMENT, INT8_MARGIN * noise.largest / (noise.scale or 1))
    difference = _difference(found, expected, tolerance)
    if difference.acceptable:
        return difference
    try:
        reference = run(require("onnx.reference", "onnx").ReferenceEvaluator(model), x)
    except Exception:  # It lacks some operators.
        return difference
    if (between := _difference(reference, expected, tolerance)).acceptable:
        return difference
    # For instance, midway between two pixels they may take different ones.
    if (second := _difference(found, reference, tolerance)).acceptable:
        return second._replace(judge="ONNX's reference, from which ONNX Runtime differs")
    shapes = f"in shape, {expected.shape[1:]} and {reference.shape[1:]}"
    raise ValueError(
        "ONNX Runtime and ONNX's reference disagree on this file, "
        f"{shapes if expected.shape != reference.shape else f'by {between}'}, and the converted "
        "model matches neither, so it was not saved; --no-check saves it anyway"
    )


def _session(runtime: Any, model: Any, quantized: bool) -> Any:
    options, levels = runtime.SessionOptions(), runtime.GraphOptimizationLevel
    options.log_severity_level = 4
    # Higher levels are less exact: they quantize the inputs of a product with int8 weights. Between
    # quantized values, even the basic level rounds float weights.
    level = levels.ORT_DISABLE_ALL if quantized else levels.ORT_ENABLE_BASIC
    options.graph_optimization_level = level
    return runtime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _prepare(onnx: Any, graph: Any, output: str) -> None:
    """Leave a graph one output, and give its integer products uint8 weights.

    With int8 ones, ONNX Runtime's sums saturate without VNNI.
    """
    if [each.name for each in graph.output] != [output]:
        del graph.output[:]
        graph.output.add().name = output
    signed = {
        each.name: each for each in graph.initializer if each.data_type == onnx.TensorProto.INT8
    }
    for place, node in enumerate(graph.node):
        if node.op_type in ("MatMulInteger", "ConvInteger") and node.input[1] in signed:
            node.input.extend([""] * (4 - len(node.input)))
            if node.input[3] not in (*signed, ""):
                continue
            for slot in 1, 3:
                name = node.input[slot]
                array = onnx.numpy_helper.to_array(signed[name]) if name else np.zeros((), np.int8)
                node.input[slot] = f"unsigned input {slot} of node {place}"
                unsigned = np.asarray(array.astype(np.int16) + 128, np.uint8)
                graph.initializer.append(onnx.numpy_helper.from_array(unsigned, node.input[slot]))


def _difference(found: np.ndarray, expected: np.ndarray, tolerance: float) -> Difference:
    if found.size != expected.size:
        return Difference(math.inf, 0.0, tolerance)
    found, expected = found.reshape(expected.shape), expected.astype(np.float64)
    agree = (found == expected) | (np.isnan(found) & np.isnan(expected))
    largest = np.abs(found[~agree] - expected[~agree]).max(initial=0)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return Difference(float(largest), float(scale), tolerance)

"""Nodes that do not depend on the input's values, such as shape arithmetic, worked out at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.extras import require

from .reading import Budget, Source

# These are taken on constants only. Each one's size is known before it runs.
CONSTANT_ONLY = frozenset(
    """
    Constant ConstantOfShape Range Shape Size If Floor Ceil Round Mod Not And Or Xor
    ReduceProd CumSum ScatterND ScatterElements GatherElements DequantizeLinear
    """.split()  # noqa: SIM905
)
# Shapes, axes and bounds are short: inference needs no other array's numbers.
_MAX_SHAPE_DATA = 64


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

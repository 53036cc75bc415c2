"""A whole program as an ONNX file."""

import json
import os
from typing import Any

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.instructions import feeding, instructions
from nplayers.artifact.program import check_float32, check_program
from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.files import writing
from nplayers.runtime import Graph
from nplayers.runtime.quantized import quantized_values
from nplayers.runtime.sharing import distinct_arrays

from . import sequences  # noqa: F401 (It registers its primitives.)
from .nodes import OnnxGraph
from .qdq import convert_quantized

# The oldest that will do, so that older runtimes open the file.
_OPSET, _IR_VERSION = 18, 8
_MAX_BYTES = 2**31 - 2**24  # What one protobuf message holds, less room for the nodes.


def to_onnx(program: Program, path: str | os.PathLike[str]) -> None:
    """Write a program from `fold` or `load` as an ONNX model, atomically. Needs the onnx extra.

    The model maps "input" to "output", both float32 with a free first axis, "batch": divide uint8
    pixels by 255 first. A float64 program is refused unless samples show that float32 gives its
    results. The model's metadata holds the class names, the task, the preprocessing and the input's
    layout and scale as JSON, and its doc string says in words how to feed and read it. A quantized
    program is written in QDQ form, where a residual sum may be off by two steps.
    """
    check_program(program)
    network = program.graph.map_arrays(_float32)
    check_float32(program)
    if (size := sum(array.nbytes for array in distinct_arrays(network))) > _MAX_BYTES:
        raise ValueError(
            f"the model has {size:,} bytes of weights, and an ONNX file holds {_MAX_BYTES:,}: "
            'fold it with strategy="layers" or a larger tolerance'
        )
    graph = OnnxGraph()
    helper = graph.onnx.helper
    flat = Graph.of([network])
    # Pixels are never NaN, so a model of images stays plain QDQ, as accelerators want it.
    watched = [value for value in quantized_values(flat) if not program.trained_on.takes_pixels]
    result = convert_quantized(flat, graph, "input", program.input_shape, watched)

    def batch(name: str, shape: Shape) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, graph.onnx.TensorProto.FLOAT, ["batch", *shape])
        ]

    model = helper.make_model(
        helper.make_graph(
            [*graph.nodes, helper.make_node("Identity", [result], ["output"])],
            "nplayers",
            batch("input", program.input_shape),
            batch("output", program.output_shape),
            graph.constants,
        ),
        producer_name="nplayers",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    info = program.trained_on.shipped()
    metadata = {
        "classes": program.classes,
        "preprocessing": info.preprocessing,
        "input": feeding(program),
        "task": info.task,
        "threshold": info.threshold,
        "false_alarms": info.false_alarms,
    }
    model.doc_string = model.graph.input[0].doc_string = instructions(program)
    helper.set_model_props(model, {k: json.dumps(v) for k, v in metadata.items() if v is not None})
    with writing(path, "onnx") as temporary:
        temporary.write_bytes(model.SerializeToString())


def _float32(array: Array) -> Array:
    """`array` on the host in float32, if that can hold its largest number."""
    if array.dtype.kind != "f":
        return array
    array, limits = to_host(array), np.finfo(np.float32)
    largest = float(np.abs(array).max())
    if 0 < largest < float(limits.tiny) or float(limits.max) < largest < np.inf:
        raise ValueError(f"an ONNX model is float32, which cannot hold weights of {largest:.3g}")
    return array.astype(np.float32, copy=False)

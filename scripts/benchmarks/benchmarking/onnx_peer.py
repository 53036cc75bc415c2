"""The ReLU network that a ReSPro network stands in for, as a plain ONNX graph.

The graph has one standard node a layer and a fixed batch size, which is what ONNX Runtime
optimises best, and owes nothing to nplayers' own exporter.
"""

from pathlib import Path
from typing import Any

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.extras import require
from nplayers.layers import Module, from_config


def relu_twin(model: Module) -> Module:
    """`model` with ReLU for ReSPro, biases, and new weights: `lenet` for `lenet-cl`.

    Normalize is left out, to the twin's advantage.
    """
    twin = []
    for layer in model.config()["layers"]:
        if layer["type"] == "ReSPro":
            twin.append({"type": "ReLU"})
        elif layer["type"] == "Conv2d":
            twin.append(layer | {"bias": True})
        elif layer["type"] not in ("Rescale", "Normalize"):
            twin.append(layer)
    return from_config({"type": "Sequential", "layers": twin})


def build(model: Module, batch_shape: Shape) -> bytes:
    """A flat `Sequential` of the ReLU baselines' layers, from "input" of `batch_shape`."""
    onnx = require("onnx", "bench")
    state, nodes, value = model.state_dict(), [], "input"
    for index, layer in enumerate(model.config()["layers"]):
        operator, attributes = _operator(layer)
        weights = [key for key in (f"{index}.weight", f"{index}.bias") if key in state]
        nodes.append(onnx.helper.make_node(operator, [value, *weights], [str(index)], **attributes))
        value = str(index)
    output_shape = (batch_shape[0], *model.output_shape(batch_shape[1:]))
    graph = onnx.helper.make_graph(
        nodes,
        "relu",
        [onnx.helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, batch_shape)],
        [onnx.helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, output_shape)],
        [onnx.numpy_helper.from_array(array, key) for key, array in state.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    return bytes(
        onnx.helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()
    )


def _operator(layer: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    match layer["type"]:
        case "Conv2d":
            dilations, group = _pair(layer["dilation"]), layer["groups"]
            return "Conv", _window(layer) | {"dilations": dilations, "group": group}
        case "AvgPool2d":
            return "AveragePool", _window(layer) | {"count_include_pad": layer["count_include_pad"]}
        case "Linear":
            return "Gemm", {"transB": 1}
        case "ReLU":
            return "Relu", {}
        case "Flatten":
            return "Flatten", {}
    raise ValueError(f"the ONNX Runtime peer has no {layer['type']} layer")


def _window(layer: dict[str, Any]) -> dict[str, Any]:
    return {
        "kernel_shape": _pair(layer["kernel_size"]),
        "strides": _pair(layer["stride"] or layer["kernel_size"]),
        "pads": 2 * _pair(layer["padding"]),
    }


def _pair(size: int | list[int]) -> list[int]:
    return [int(n) for n in np.broadcast_to(size, 2)]


def with_batch(path: Path, size: int) -> bytes:
    """The file with a fixed batch size, which ONNX Runtime optimises best."""
    model = require("onnx", "bench").load(path)
    weights = {each.name for each in model.graph.initializer}
    for value in (*model.graph.input, *model.graph.output):
        if value.name not in weights:
            value.type.tensor_type.shape.dim[0].dim_value = size
    return bytes(model.SerializeToString())

"""Small ONNX files from their text form, and ONNX Runtime as the judge."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.onnx import from_onnx
from tests.support.checks import assert_close

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")


def write(folder, shape, body, opset=17, kind="float", **weights):
    """A file from x of `shape` to y. A weight is an array, or a shape to fill at random."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.example" : 1]>'
        f"g ({kind}[{shape}] x) => (float[] y) {{ {body} }}"
    )
    model.graph.output[0].ClearField("type")
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = rng.uniform(-1, 1, weight).astype(np.float16 if kind == "float16" else "f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    onnx.save(model, path := folder / "model.onnx")
    return path


def run_in_runtime(path, x):
    """ONNX Runtime's outputs for a batch, in as many calls as the file's batch size needs."""
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(path, options)
    (entry,) = session.get_inputs()
    size = entry.shape[0] if isinstance(entry.shape[0], int) and entry.shape[0] > 0 else len(x)
    outputs = [session.run(None, {entry.name: x[i : i + size]})[0] for i in range(0, len(x), size)]
    return np.concatenate([each.reshape(size, -1) for each in outputs])


def assert_imports(path, x=None, tolerance=1e-4, **options):
    """The module and its fold both give ONNX Runtime's outputs."""
    model = from_onnx(path, **options)
    if x is None:
        x = np.random.default_rng(1).normal(size=(6, *model.input_shape)).astype(np.float32)
    expected, floats = run_in_runtime(path, x), x.astype(np.float32)
    with nl.no_grad():
        assert_close(model(floats).numpy().reshape(len(x), -1), expected, tolerance)
    assert_close(nl.fold(model, model.input_shape)(floats).reshape(len(x), -1), expected, tolerance)
    return model

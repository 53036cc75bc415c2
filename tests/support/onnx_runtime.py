"""A program's export, run by ONNX Runtime."""

import numpy as np
import pytest

from nplayers.export import to_onnx


def in_onnx_runtime(program, x, folder):
    """The outputs of a program's export. Skips the test where there is no ONNX Runtime."""
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    to_onnx(program, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return session.run(None, {"input": x.astype(np.float32)})[0]

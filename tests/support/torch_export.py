"""PyTorch's networks as ONNX files."""

import warnings

import pytest

torch = pytest.importorskip("torch")


def export(model, shape, path, dynamo, free, opset=None, dtype=None):
    if dynamo:
        pytest.importorskip("onnxscript")
    sizes = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            (torch.zeros(2 if free else 1, *shape, dtype=dtype),),
            path,
            input_names=["x"],
            dynamo=dynamo,
            opset_version=opset,
            verbose=False,
            **(sizes if free else {}),
        )
    return path

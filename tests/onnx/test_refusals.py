"""Files that cannot be run say why."""

import re
from pathlib import Path

import numpy as np
import pytest

from nplayers.artifact.hdf5 import Limits
from nplayers.onnx import from_onnx, reading
from nplayers.onnx.operators.table import ML_OPERATORS, OPERATORS
from nplayers.onnx.reading import CONSTANT_ONLY
from tests.support.onnx_files import assert_imports, onnx, write


def test_one_error_lists_every_operator(tmp_path):
    body = "a = Det(x)  b = com.example.Relu(a)  c = Floor(b)  d = Hardmax(c)  y = Det(d)"
    with pytest.raises(
        ValueError, match=r"Det, Floor \(but on constants\), Hardmax, com.example.Relu$"
    ):
        from_onnx(write(tmp_path, "N,3", body))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("y = Relu<slope=0.1>(x)", "Relu.*attribute slope"),
        ("y = AveragePool<kernel_shape=[2], dilations=[2]>(x)", "AveragePool.*dilations"),
        ('y = MaxPool<kernel_shape=[2], auto_pad="ODD">(x)', "auto_pad"),
        ("a, y = MaxPool<kernel_shape=[2]>(x)", "MaxPool.*first output"),
        ("i = Cast<to=7>(x)  y = Cast<to=1>(i)", "Cast"),
        ("y = Cast<to=7>(x)", "Cast of floats"),
        ("y = ArgMax<axis=1>(x)", "is a label.*--output x"),
        ('y = Einsum<equation="abc,dbc->ad">(x, x)', "Einsum.*mixes samples"),
        ("y = Conv(x, x)", "Conv.*weight must be a constant"),
        ("y = Softmax<axis=0>(x)", "Softmax.*mixes samples"),
        ("y = ReduceMean(x)", "ReduceMean.*mixes samples"),
        ("y = Flatten<axis=0>(x)", "Flatten.*mixes samples"),
        ("y = Concat<axis=0>(x, x)", "Concat.*mixes samples"),
        ("y = Transpose(x)", "Transpose.*batch"),
        ("s = Size(x)  f = Cast<to=1>(s)  y = Div(x, f)", "depends on the batch's size"),
        ("y = Add(x, nothing)", "nothing computes"),
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Shape(x)", "does not depend on the input"),
    ],
)
def test_says_what_is_wrong(body, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        from_onnx(write(tmp_path, "N,3,4", body, 19))


def test_an_operator_that_is_too_old(tmp_path):
    with pytest.raises(ValueError, match="Add of opset 6"):
        from_onnx(write(tmp_path, "N,3", "r = Relu(x)  y = Add(r, x)", 6))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x08\x07\x3a\xff\x01cut"])
def test_another_kind_of_file(content, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.onnx: it is not an ONNX model"):
        from_onnx(path)


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(huge)  y = Add(x, c)",
        "y = Tile(x, huge)",
        "p = Concat<axis=0>(none, huge)  q = Mul(p, last)  y = Pad(x, q)",
    ],
)
def test_nothing_huge_is_allocated(body, tmp_path):
    sizes = {"huge": [1, 2**40], "none": [0, 0], "last": [0, 0, 0, 1]}
    with pytest.raises(ValueError, match="over the limit"):
        from_onnx(write(tmp_path, "1,1", body, **{k: np.array(v) for k, v in sizes.items()}))


def test_limits(tmp_path, monkeypatch):
    path = write(tmp_path, "N,30", "m = MatMul(x, w)  y = Relu(m)", w=(30, 30))
    with pytest.raises(ValueError, match="over the limit of 1,000"):
        from_onnx(path, limits=Limits(max_bytes=1000))
    monkeypatch.setattr(reading, "MAX_NODES", 1)
    with pytest.raises(ValueError, match="more nodes"):
        from_onnx(path)


def test_external_data(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    path = write(folder, "N,3", "y = MatMul(x, w)", w=(3, 2))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    assert_imports(path)
    outside = (folder / "w").rename(tmp_path / "w")
    with pytest.raises(ValueError, match="must lie beside it"):
        from_onnx(path)
    (folder / "link").symlink_to(outside)
    links = ["link"] if (folder / "link").is_symlink() else []  # Wine makes none.
    for location in ("../w", str(outside), *links):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="outside its own folder"):
            from_onnx(path)


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[2] / "docs" / "importing.md").read_text(encoding="utf-8")
    section = page.split("# Operators\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| [A-Z][^|]* \| (`.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == {
        *OPERATORS,
        *ML_OPERATORS,
        *CONSTANT_ONLY,
    }

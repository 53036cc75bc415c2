"""The onnx package's own cases: each gives its value, or is refused by its operator's name."""

import collections
import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest

import nplayers as nl
from nplayers.onnx import from_onnx
from nplayers.onnx.operators.table import OPERATORS

# Earlier releases lack cases for some of our operators.
onnx = pytest.importorskip("onnx", minversion="1.20")
NEVER_REFUSED = {"GRU", "LSTM"}


@pytest.fixture(scope="module")
def cases():
    """The cases by operator. Only our operators' modules are imported, since each computes."""
    package, found = importlib.import_module("onnx.backend.test.case.node"), {}
    prefixes = (*(name.lower() for name in OPERATORS), "batchnorm", "instancenorm")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(package.__path__):
            if module.name.replace("_", "") in prefixes:
                importlib.import_module(f"{package.__name__}.{module.name}")
    found = collections.defaultdict(list)
    for case in package._NodeTestCases:
        if len(case.model.graph.node) == 1:
            found[case.model.graph.node[0].op_type].append(case)
    return found


def with_one_input(case, path, batch_of_one):
    """Save the case with its other inputs as weights, perhaps behind a new batch axis."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, (inputs, _) = model.graph, case.data_sets[0]
    live = int(graph.node[0].op_type == "Where")
    for place, (entry, value) in enumerate(zip(graph.input, inputs, strict=True)):
        if place != live:
            is_proto = isinstance(value, onnx.TensorProto)
            graph.initializer.append(value if is_proto else onnx.numpy_helper.from_array(value))
            graph.initializer[-1].name = entry.name
    x = inputs[live]
    x = onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
    if getattr(x, "dtype", None) == np.dtype(bool) and x.size:  # A model takes numbers.
        entry, x = graph.input[live], x.astype(np.float32)
        graph.node.insert(0, onnx.helper.make_node("Cast", ["numbers"], [entry.name], to=9))
        entry.CopyFrom(onnx.helper.make_tensor_value_info("numbers", 1, x.shape))
        model.opset_import[0].version = max(model.opset_import[0].version, 7)
    if batch_of_one and isinstance(x, np.ndarray) and x.size:
        entry, shape = graph.input[live], np.array(x.shape, np.int64)
        graph.initializer.append(onnx.numpy_helper.from_array(shape, "own shape"))
        graph.node.insert(0, onnx.helper.make_node("Reshape", ["flat", "own shape"], [entry.name]))
        kind, x = entry.type.tensor_type.elem_type, x.reshape(1, -1)
        entry.CopyFrom(onnx.helper.make_tensor_value_info("flat", kind, x.shape))
        model.opset_import[0].version = max(model.opset_import[0].version, 5)
    onnx.save(model, path)
    return x


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", OPERATORS)
def test_right_or_refused(name, cases, tmp_path):
    passed, path = 0, tmp_path / "case.onnx"
    for case in cases[name]:
        for batch_of_one in (False, True):
            x = with_one_input(case, path, batch_of_one)
            for output, expected in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
                try:
                    model = from_onnx(path, output=output.name)
                except ValueError as error:
                    assert not (batch_of_one and name in NEVER_REFUSED), case.name
                    assert re.search(rf"\b({name}|Reshape)\b", str(error)), case.name
                    continue
                if isinstance(expected, onnx.TensorProto):
                    expected = onnx.numpy_helper.to_array(expected)
                half = 2 in (x.itemsize, expected.itemsize)
                x = x if x.dtype.kind == "f" else x.astype(np.float32)
                x = x[None] if x.ndim == 1 else x  # It has no batch axis.
                for found in model(x).numpy(), nl.fold(model, model.input_shape)(x):
                    if not batch_of_one and expected.ndim > 1 and len(expected) == len(x):
                        assert found.shape == expected.shape, case.name
                    np.testing.assert_allclose(
                        found.reshape(expected.shape),
                        expected.astype(np.float64),
                        rtol=1e-2 if half else 1e-3,
                        atol=1e-5,
                        err_msg=case.name,
                    )
                passed += 1
    assert cases[name] and passed

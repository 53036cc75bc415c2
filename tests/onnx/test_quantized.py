"""Quantized files, exported and imported, against ONNX Runtime."""

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.cli import main
from nplayers.export import to_onnx
from nplayers.folding.rules import integers
from nplayers.onnx.operators.table import OPERATORS
from tests.support.checks import assert_close
from tests.support.onnx_files import assert_imports, onnx, run_in_runtime, runtime, write
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.quantized import KINDS, random_inputs, random_program

quantization = pytest.importorskip("onnxruntime.quantization")

SHAPE = (3, 8, 8)
X = np.random.default_rng(0).standard_normal((64, *SHAPE), np.float32)
FLOAT_LAYERS = {"convolution", "dense", "int8_weights", "add", "average_pool", "reduce"}
GRIDS = {"s": np.float32(0.03), "z": np.int8(-7), "t": np.float32(0.05), "u": np.uint8(101)}


def kinds(program):
    return [node.primitive.kind for node in program.graph.nodes]


@pytest.fixture
def float_file(tmp_path):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)
        c = Conv<pads=[1,1,1,1], group=8>(r, w2)  k = Relu(c)  s = Add(k, r)
        m = MaxPool<kernel_shape=[2,2]>(s)
        d = Conv<pads=[0,0,1,1], strides=[2,2]>(m, w3)  e = Relu(d)  g = GlobalAveragePool(e)
        f = Flatten(g)  h = MatMul(f, w4)  y = Add(h, b4)
    """
    weights = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (16, 8, 3, 3), "w4": (16, 5)}
    path = write(tmp_path, "N,3,8,8", body, b1=(8,), b4=(5,), **weights)
    model = onnx.load(path)
    del model.opset_import[1:]
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["N", 5]))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_each_step_is_exported_and_comes_back(kind, tmp_path):
    for seed in range(4):
        program = random_program(seed, [kind], steps=1)
        x, steps = random_inputs(program.input_shape), 2 if kind in ("residual", "excite") else 1
        fused = in_onnx_runtime(program, x, tmp_path)
        back = nl.fold(nl.from_onnx(tmp_path / "model.onnx"), program.input_shape)
        for found in fused, run_in_runtime(tmp_path / "model.onnx", x), back(x):
            assert np.abs(found.reshape(fused.shape) - program(x)).max() <= steps


def test_an_export_is_fused_and_holds_int8(float_file, tmp_path):
    program = nl.quantize(nl.fold(nl.from_onnx(float_file), SHAPE), X)
    to_onnx(program, path := tmp_path / "int8.onnx")
    onnx.checker.check_model(path, full_check=True)
    weights = [each for each in onnx.load(path).graph.initializer if len(each.dims) > 1]
    assert [each.data_type for each in weights] == [onnx.TensorProto.INT8] * 4

    options = runtime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    assert_close(
        runtime.InferenceSession(path, options).run(None, {"input": X})[0], program(X), 0.03
    )
    operators = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert {"QLinearConv", "QLinearAdd", "QGemm"} <= operators
    assert not operators & {"Conv", "FusedConv", "Add", "Gemm"}

    assert main(["fold", str(path), str(tmp_path / "back.h5")]) == 0
    back = nl.load(tmp_path / "back.h5")
    assert not FLOAT_LAYERS & {*kinds(back)}
    assert_close(back(X), program(X), 0.03)


@pytest.mark.parametrize("layer", [rt.Dense, rt.Convolution, rt.TransposedConvolution])
def test_a_float_layer_keeps_int8_weights_and_float_inputs(layer, rng, tmp_path):
    weight = rng.standard_normal((8, 8) if layer is rt.Dense else (3, 3, 3, 3), np.float32)
    scales = np.abs(weight).reshape(len(weight), -1).max(axis=1) / 127
    rounding = rt.Quantize(0.03, 128), rt.Dequantize(0.03, 128)
    program = nl.Program([*rounding, rt.Int8Weights(layer(weight), [scales])], SHAPE)
    assert_close(in_onnx_runtime(program, X, tmp_path), program(X), 1e-5)
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert [each.data_type for each in stored if tuple(each.dims) == weight.shape] == [3]
    assert "int8_weights" in kinds(nl.fold(nl.from_onnx(tmp_path / "model.onnx"), SHAPE))


def test_a_channel_of_only_a_large_bias_is_exported(tmp_path):
    weight, gains = np.int8([[5, -9], [0, 0], [7, 1]]), np.int32([1, 0, -(2**27)])
    layer = rt.IntegerDense(weight, gains, np.int32([200, 90, 150]) * 256 + 128)
    program, x = (
        nl.Program([rt.Quantize(1.0), layer, rt.Dequantize(1.0)], (2,)),
        random_inputs((2,)),
    )
    assert np.abs(in_onnx_runtime(program, x, tmp_path) - program(x)).max() <= 1


@pytest.mark.parametrize(
    ("activations", "weights", "options"),
    [
        ("QInt8", "QInt8", {}),
        ("QUInt8", "QInt8", {"per_channel": True}),
        ("QInt8", "QInt8", {"extra_options": {"AddQDQPairToWeight": True}}),
        ("QInt8", "QInt8", {"extra_options": {"ActivationSymmetric": True}}),
        ("QUInt8", "QUInt8", {"per_channel": True}),
    ],
)
def test_static_quantization(activations, weights, options, float_file, tmp_path):
    class Samples(quantization.CalibrationDataReader):
        batches = iter([{"x": X}])

        def get_next(self):
            return next(self.batches, None)

    path, types = tmp_path / "int8.onnx", quantization.QuantType
    options |= {"activation_type": types[activations], "weight_type": types[weights]}
    # Given a path, it fails on Windows if a letter is outside the code page.
    quantization.quantize_static(onnx.load(float_file), path, Samples(), **options)
    assert_imports(path, X, 0.02)
    assert main(["fold", str(path), str(tmp_path / "model.h5")]) == 0
    program = nl.load(tmp_path / "model.h5")
    assert bool(FLOAT_LAYERS & {*kinds(program)}) == (weights == "QUInt8")
    assert_close(program(X), run_in_runtime(path, X), 0.02)


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
def test_dynamic_quantization_takes_each_sample_alone(weights, float_file, tmp_path):
    path, kind = tmp_path / "int8.onnx", quantization.QuantType[weights]
    quantization.quantize_dynamic(onnx.load(float_file), path, weight_type=kind, reduce_range=True)
    assert main(["fold", str(path), str(tmp_path / "model.h5")]) == 0
    x = np.stack([X[0], 100 * X[1], np.abs(X[2]), -np.abs(X[3]), 0 * X[4]])
    for found, sample in zip(nl.load(tmp_path / "model.h5")(x), x, strict=True):
        assert_close(found, run_in_runtime(path, sample[None])[0], 2e-3)


def test_dynamic_quantization_breaks_ties_as_onnx_does(rng, tmp_path):
    path = write(tmp_path, "1,256", "y, s, z = DynamicQuantizeLinear(x)")
    x = np.float32(np.linspace(-1, 1, 256) * rng.uniform(0.1, 10, (20, 1)))
    assert_imports(path, x, 1e-6)


def test_the_check_is_not_misled_by_sums_that_saturate(tmp_path):
    body = """
        q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, z)
        f = Cast<to=1>(i)  y = Mul(f, s)
    """
    path = write(tmp_path, "N,64", body, w=np.full((64, 16), 127, np.int8))
    assert main(["fold", str(path), str(tmp_path / "model.h5")]) == 0


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("g = Sigmoid(a)  b = Mul(a, g)", ["lookup"]),
        ("b = LeakyRelu(a)", ["lookup"]),
        ("b = Concat<axis=1>(a, a)", ["concat", "lookup"]),
        ("g = Transpose<perm=[0,1,3,2]>(a)  b = Mul(a, g)", ["transpose", "integer_multiply"]),
        ("b = ReduceMean<axes=[3]>(a)", ["integer_average_pool"]),
        ("g = Conv(a, w)  h = Add(a, g)  b = Relu(h)", ["residual_convolution"]),
        ("b = Conv(a, floats)", ["dequantize", "convolution", "quantize"]),
        ("b = Softmax(a)", ["dequantize", "softmax", "quantize"]),
        (
            "b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
            ["dequantize", "average_pool", "quantize"],
        ),
    ],
)
def test_what_a_step_becomes(step, expected, rng, tmp_path):
    body = f"""
        p = QuantizeLinear(x, s, z)  a = DequantizeLinear(p, s, z)  {step}
        q = QuantizeLinear(b, t, u)  y = DequantizeLinear(q, t, u)
    """
    w = rng.integers(-90, 90, (3, 3, 1, 1)).astype(np.float32) / 200
    floats = rng.standard_normal((3, 3, 3, 3), np.float32)
    path = write(tmp_path, "N,3,8,8", body, w=w, floats=floats, **GRIDS)
    program = nl.fold(nl.from_onnx(path), SHAPE)
    assert kinds(program) == ["quantize", *expected, "dequantize"]
    errors = np.abs(program(X).reshape(len(X), -1) - run_in_runtime(path, X))
    assert errors.max() < 0.051 and errors.mean() < 0.002


def test_activations_scaled_per_channel_are_exact(tmp_path):
    body = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    path = write(tmp_path, "N,3,8,8", body, s=np.float32([0.5, 0.25, 2**-7]), z=np.int8([3, -8, 1]))
    assert_imports(path, np.round(X * 8) / 8, 1e-6)


def test_a_rounded_softmax_still_gives_probabilities(tmp_path):
    body = "m = MatMul(x, w)  p = Softmax(m)  q = QuantizeLinear(p, s)  y = DequantizeLinear(q, s)"
    path = write(tmp_path, "N,4", body, w=(4, 9), s=np.float32(1 / 256))
    assert nl.fold(nl.from_onnx(path), (4,)).trained_on.outputs == "probabilities"
    assert kinds(nl.fold(nl.from_onnx(path, logits=True), (4,))) == ["dense"]


def test_gradients_pass_through_a_rounding_but_not_past_its_range(tmp_path):
    body = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    x = nl.Tensor(np.float32([[0.4, -1, 50]]), requires_grad=True)
    (
        nl.from_onnx(write(tmp_path, "N,3", body, **GRIDS))(x) * np.float32([2, 3, 4])
    ).sum().backward()
    assert_close(np.asarray(x.grad), np.float32([[2, 3, 0]]), 1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("q = QuantizeLinear(x, s)  r = Add(q, q)  y = Cast<to=1>(r)", "Add.*whole numbers"),
        ("q = QuantizeLinear(x, s, wide)  y = DequantizeLinear(q, s, wide)", "int8 or uint8"),
    ],
)
def test_refusals(body, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        nl.from_onnx(write(tmp_path, "N,3", body, 21, wide=np.int16(0), **GRIDS))


def test_the_check_finds_a_misread_file(float_file, tmp_path, monkeypatch, capsys):
    to_onnx(
        nl.quantize(nl.fold(nl.from_onnx(float_file), SHAPE), X), path := tmp_path / "int8.onnx"
    )
    monkeypatch.setitem(OPERATORS, "Add", OPERATORS["Sub"])
    assert main(["fold", str(path), str(tmp_path / "model.h5")]) != 0
    assert "differs from ONNX Runtime" in capsys.readouterr().err


def test_only_whole_multiples_count_as_int8(rng):
    whole, scales = rng.integers(-50, 50, (6, 40)), rng.uniform(1e-6, 1, (6, 1))
    whole[0], whole[1, :20] = 0, 0
    found, steps = integers.int8_rows(np.float32(whole * scales))
    assert_close(found * steps[:, None], whole * scales, 1e-6)
    whole[1, -2:] = -128, 1
    assert integers.int8_rows(whole * scales) is None

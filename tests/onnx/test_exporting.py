import json

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime
from nplayers.artifact import Program
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.export import to_onnx
from nplayers.kernels import banded
from nplayers.runtime import KINDS
from nplayers.runtime.graph import chain
from tests.support.primitives import all_examples
from tests.support.tampering import FIXTURES

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def exported(tmp_path):
    """Turns a program into a function that runs its export in ONNX Runtime."""

    def export(program):
        to_onnx(program, tmp_path / "model.onnx")
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(
            tmp_path / "model.onnx", options, providers=["CPUExecutionProvider"]
        )
        return lambda x: session.run(["output"], {"input": x})[0]

    return export


@pytest.fixture
def agrees(exported, rng):
    """Checks a program's export on batches of two sizes, one with an all-zero sample."""

    def check(program):
        run = exported(program)
        x = rng.standard_normal((4, *program.input_shape), np.float32)
        x[-1] = 0
        for batch in (x, x[:1]):
            expected = program(batch).astype(np.float32)
            assert np.isfinite(expected).all()
            tolerance = 2e-5 * np.abs(expected).max()
            np.testing.assert_allclose(run(batch), expected, 0, tolerance, strict=True)

    return check


def test_the_examples_of_the_primitives(agrees):
    agrees(all_examples())


def test_every_kind_of_stage_in_one_model(exported):
    program, expected = nl.load(FIXTURES / "model.h5"), np.load(FIXTURES / "expected.npz")
    held = {stage.kind for stage, _ in chain(program.stages).walk(program.input_shape)}
    assert held == {name for name, kind in KINDS.items() if kind.version == 1}
    output = exported(program)(expected["inputs"])
    np.testing.assert_allclose(output, expected["artifact"], rtol=1e-4, atol=1e-5)


def numbers(rng, count, low, high):
    return tuple(rng.integers(low, high + 1, count).tolist())


def random_window_stage(kind, rng):
    rank, groups, ceil_mode = int(rng.integers(1, 4)), int(rng.integers(1, 3)), rng.random() < 0.5
    kernel, stride, dilation = (numbers(rng, rank, 1, 3) for _ in range(3))
    padding = numbers(rng, rank, 0, 2)
    if kind == "convolution":
        weight = rng.normal(size=(6, 4 // groups, *kernel))
        stage = runtime.Convolution(weight, rng.normal(size=6), stride, padding, dilation, groups)
    elif kind == "transposed_convolution":
        weight, bias = rng.normal(size=(4, 6 // groups, *kernel)), rng.normal(size=6)
        extra = tuple(rng.integers(np.maximum(stride, dilation)).tolist())
        stage = runtime.TransposedConvolution(
            weight, bias, stride, padding, dilation, groups, extra
        )
    else:
        padding = tuple(min(each, size // 2) for each, size in zip(padding, kernel, strict=True))
        last = rng.random() < 0.5 if kind == "average_pool" else dilation
        stage = KINDS[kind](kernel, stride, padding, ceil_mode, last)
    return stage, (4, *numbers(rng, rank, 7, 10))


@pytest.mark.parametrize(
    "kind", ["convolution", "transposed_convolution", "average_pool", "max_pool"]
)
def test_random_windows(kind, agrees, rng):
    for _ in range(40):
        stage, shape = random_window_stage(kind, rng)
        agrees(Program([stage], shape))


@pytest.mark.parametrize(
    ("kept", "contract", "produce"), [((2, 3), (3, 4), (2, 5)), ((), (2, 3), ()), ((2,), (), (3,))]
)
def test_tensor_convolution(kept, contract, produce, agrees, rng):
    weight = rng.normal(size=(3, 2, 3, 2, *reversed(contract), *produce))
    stage = runtime.TensorConvolution(weight, len(contract), rng.normal(size=3), (2, 1), (1, 0))
    agrees(Program([stage], (2, 5, 6, *kept, *contract)))


@pytest.mark.parametrize("shape", [(3,), (3, 3), (3, 2, 3)])
def test_stages_that_take_any_rank(shape, agrees, rng):
    for stage in [
        runtime.Dense(rng.normal(size=(2, 3))),
        runtime.Dense(rng.normal(size=(2, 3)), rng.normal(size=2)),
        runtime.ScaleShift(rng.normal(size=3), rng.normal(size=3)),
        runtime.ScaleShift(rng.normal(size=1)),
        runtime.Rectifier(),
        runtime.Rectifier(rng.normal(size=3)),
        runtime.Rectifier(rng.normal(size=1)),
        runtime.Clip(-np.inf, 0.5),
        runtime.Binarize(),
        runtime.Reshape((1, *reversed(shape))),
        runtime.Transpose(np.roll(range(len(shape)), 1)),
        runtime.Skip([runtime.Rectifier()]),
        runtime.Block([[], []], [0.5], 2.0),
    ]:
        agrees(Program([stage], shape))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("shape", "tile", "band"),
    [
        ((6,), (1, 1), (0, 0)),
        ((2, 7), (2, 1), (3, 0)),
        ((3, 5, 7), (2, 3), (1, 2)),
        ((2, 4, 3, 3), (1, 2), (2, 1)),
    ],
)
def test_collapsed(shape, tile, band, biased, agrees, rng):
    size = int(np.prod(shape))
    form = rng.normal(size=banded.Layout(banded.grid(shape), tile, band).blocks)
    biases = {"numerator_bias": 6, "form_bias": size, "bias": 6} if biased else {}
    stage = runtime.Collapsed(
        *((2, 3), rng.normal(size=(6, size)), 3.0, form, 0.1 / size, tile, band),
        **{name: rng.normal(size=count) for name, count in biases.items()},
        constant=0.5 * biased,
    )
    agrees(Program([stage], shape))


def test_a_block_whose_squares_are_out_of_float32_range(agrees):
    shrink = runtime.ScaleShift(np.array([1e-30]))
    agrees(Program([runtime.Block([[shrink], []], [1e60], 1e30)], (2, 5)))


def test_no_stages(agrees):
    agrees(Program([], (3,)))


def test_float64_is_rounded_or_refused(agrees, rng):
    weight = rng.normal(size=(2, 3))
    agrees(Program([runtime.Dense(weight)], (3,), np.float64))
    for scale in (1e-60, 1e60):
        with pytest.raises(ValueError, match="float32, which cannot hold"):
            agrees(Program([runtime.Dense(weight * scale)], (3,), np.float64))


def test_a_program_on_any_device(device, agrees, rng):
    agrees(Program([runtime.Dense(rng.normal(size=(2, 3)))], (3,), device=device))


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("lenet-cl", "layers"), ("lenet-cl", "collapse"), ("lenet", "auto"), ("tcnn-mnist", "auto")],
)
def test_presets(name, strategy, agrees):
    nl.manual_seed(0)
    shape = nl.models.PRESETS[name].input_shape
    agrees(nl.fold(nl.models.build(name), shape, strategy=strategy))


def test_classes_and_preprocessing_are_in_the_metadata(tmp_path):
    program = Program([], (2,), classes=["chat", "猫"], preprocessing={"resize": "pad"})
    to_onnx(program, tmp_path / "model.onnx")
    entries = onnx.load(tmp_path / "model.onnx").metadata_props
    assert {entry.key: json.loads(entry.value) for entry in entries} == {
        "classes": ["chat", "猫"],
        "preprocessing": {"resize": "pad"},
    }


def test_the_task_and_an_unknown_scale_are_stated(tmp_path):
    report = {"trained_on": {"task": "regression", "guessed_scale": True}}
    to_onnx(Program([], (3, 4, 4), report=report), tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    assert {each.key: each.value for each in model.metadata_props}["task"] == '"regression"'
    assert "converted from" in model.doc_string and "inside the model" not in model.doc_string


@pytest.mark.parametrize(
    ("shape", "preprocessing", "facts", "words"),
    [
        ((3, 4, 4), {"shape": [3, 4, 4]}, {"colour": "RGB", "range": [0, 1]}, "0 to 1: divide"),
        ((1, 4, 4), {"shape": [1, 4, 4]}, {"colour": "grey", "layout": "NCHW"}, "are grey"),
        ((3, 4, 4), None, {"shape": [3, 4, 4]}, "RGB, from 0 to 1"),
        ((3, 4, 4), {"range": [-5, 72]}, {"range": [-10, 80]}, "from -10 to 80."),
        ((2,), {"table": {"columns": ["age", "kg"]}}, {"columns": ["age", "kg"]}, "age, kg"),
    ],
)
def test_the_metadata_says_how_to_feed_it(shape, preprocessing, facts, words, tmp_path):
    to_onnx(Program([], shape, preprocessing=preprocessing), tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    (stated,) = (json.loads(each.value) for each in model.metadata_props if each.key == "input")
    assert facts.items() <= stated.items()
    assert words in model.doc_string


def test_what_cannot_be_exported_is_named(tmp_path):
    class Softplus(runtime.Primitive):
        kind = "softplus"

    with pytest.raises(TypeError, match="Softplus has no ONNX form"):
        to_onnx(Program([Softplus()], (3,)), tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="call fold"):
        to_onnx(nl.Linear(2, 3), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_elementwise(function, exported):
    x = np.float32([[-90, -4, -1, -0.3, 0, 0.2, 1, 3.5, 30, 80]]).T
    x = x[x[:, 0] > 0] if function in ("log", "power") else x
    program = Program([runtime.Elementwise(function, 1.5)], (1,))
    np.testing.assert_allclose(exported(program)(x), program(x), 1e-5, 1e-6)


def test_a_mask_of_infinities(agrees):
    nodes = [
        (runtime.Constant((3,), np.array([1.0, 0, 2])), [0]),
        (runtime.Constant((1,), np.array([-np.inf])), [0]),
        (runtime.Where(), [1, 0, 2]),
        (runtime.Softmax(), [3]),
        (runtime.Multiply(), [4, 0, 4]),
    ]
    agrees(Program([runtime.Graph(nodes)], (3,)))

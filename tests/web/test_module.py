"""The exported module under Node: its outputs, its answers, its refusals and its building."""

import re
import sys

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.cli import main
from nplayers.native import BuildError, compilers
from nplayers.runtime.quantized import Int8Weights
from tests.support.browser import in_node, mirror, program_of
from tests.support.c_programs import assert_close
from tests.support.primitives import SHAPE, all_examples, side_by_side
from tests.support.quantized import random_inputs, random_program

RUN = "given.map((x) => [...model.run(Float32Array.from(x))])"
PREDICT = "Promise.all(given.map((x) => model.predict(Float32Array.from(x))))"
# What a module takes besides its weights, which base64 makes a third larger.
CODE_BYTES = 70_000


def exported(program, folder):
    nl.export.to_mjs(program, path := folder / "model.mjs")
    return path


def outputs(module, samples):
    return np.float32(in_node(module, RUN, samples.reshape(len(samples), -1).tolist()))


def test_every_primitive_and_function_runs_with_no_c_library(tmp_path, rng):
    positive = [rt.Elementwise("abs"), rt.Clip(1e-3, np.inf)]
    chains = [
        [
            rt.ScaleShift(np.float32([2])),
            *positive * (name in ("log", "power")),
            rt.Elementwise(name, 1.5),
        ]
        for name in FUNCTIONS
    ]
    x = rng.uniform(-2.5, 2.5, (2, *SHAPE)).astype(np.float32)
    for program in (all_examples(), side_by_side(SHAPE, chains)):
        found = outputs(exported(program, tmp_path), x)
        np.testing.assert_allclose(found, program(x), rtol=1e-4, atol=1e-5)


def winograd_network():
    """Its 3×3 layers take tiles of both sizes."""
    nl.manual_seed(0)
    layers = (
        nl.Conv2d(18, 40, 3, padding=1),
        nl.ReLU(),
        nl.MaxPool2d(4),
        nl.Conv2d(40, 48, 3, padding=1),
    )
    return nl.fold(nl.Sequential(*layers).eval(), (18, 16, 16))


def test_winograds_weights_are_made_as_the_module_loads(tmp_path, rng):
    program, x = winograd_network(), rng.random((16, 18, 16, 16), np.float32)
    weights = sum(array.size for stage in program.stages for array in stage.arrays())
    module = exported(program, tmp_path)
    assert_close(outputs(module, x[:1]), program(x[:1]).reshape(1, -1), 1e-5)
    assert module.stat().st_size < CODE_BYTES + 4 / 3 * 4 * weights

    small = nl.quantize(program, x)
    module = exported(small, tmp_path)
    np.testing.assert_array_equal(outputs(module, x[:1]), small(x[:1]).reshape(1, -1))
    assert module.stat().st_size < CODE_BYTES + 4 / 3 * weights


def test_float_layers_with_int8_weights_are_stored_as_bytes(tmp_path, rng):
    def layer(kind, *shape):
        weight, bias = (rng.normal(0, 0.1, each).astype(np.float32) for each in (shape, shape[0]))
        return Int8Weights(kind(weight, bias), [np.abs(weight).reshape(shape[0], -1).max(1) / 127])

    stages = [layer(rt.Convolution, 32, 16, 3, 3), rt.Rectifier(), rt.Reshape((2048,))]
    program = nl.Program([*stages, layer(rt.Dense, 50, 2048)], (16, 10, 10))
    x, module = rng.random((2, 16, 10, 10), np.float32), exported(program, tmp_path)
    assert_close(outputs(module, x), program(x), 1e-5)
    assert module.stat().st_size < CODE_BYTES + 4 / 3 * 50 * 2048


@pytest.mark.toolchains
@pytest.mark.parametrize("seed", range(6))
def test_random_int8_programs_give_numpys_integers(tmp_path, seed):
    program = random_program(seed)
    x = random_inputs(program.input_shape)
    found = outputs(exported(program, tmp_path), x)
    np.testing.assert_array_equal(found, program(x).reshape(len(x), -1))


@pytest.mark.parametrize(
    ("last", "count", "info"),
    [
        ([], 4, {"classes": ["10", "__proto__", "2", "10"]}),
        ([rt.Softmax(0)], 3, {}),
        ([], 1, {"classes": ["no", "yes"], "task": "classification"}),
        ([rt.Elementwise("sigmoid")], 3, {"classes": ["a", "b", "a"], "task": "multilabel"}),
    ],
)
def test_answers_are_those_of_python(tmp_path, rng, last, count, info):
    program = program_of([rt.Dense(rng.normal(size=(count, 5))), *last], (5,), **info)
    x = rng.normal(size=(6, 5)).astype(np.float32)
    answers = in_node(exported(program, tmp_path), PREDICT, x.tolist())
    for found, wanted in zip(answers, program.predict(x), strict=True):
        assert found["label"] == wanted.label
        assert found["probabilities"] == pytest.approx(wanted.probabilities, abs=1e-5)


def test_a_detector_compares_its_score_with_the_threshold(tmp_path):
    info = {"task": "anomaly", "threshold": 2.0, "false_alarms": 0.05}
    module = exported(program_of([rt.Dense(np.ones((1, 2)))], (2,), **info), tmp_path)
    assert in_node(module, f"Promise.all([model.threshold, {PREDICT}])", [[1, 1], [1, 2]]) == [
        2,
        [{"label": "normal", "score": 2}, {"label": "anomaly", "score": 3}],
    ]


def test_a_wrong_input_is_refused_in_words(tmp_path):
    calls = {
        "run(new Float32Array(11))": r"RangeError: .* 12 numbers, .*\(3, 2, 2\), not 11",
        "run(new Float32Array(24))": "RangeError: .* not 24",
        "run(new Float64Array(12))": "TypeError: run takes a Float32Array, not Float64Array",
        "run(Array(12).fill(0))": "TypeError: .* not Array",
        "run()": "TypeError: .* not Undefined",
        "predict('cat.jpg')": "TypeError: expected an image, .* not String",
        "predict(new Blob([]))": "TypeError: only a browser can decode",
        "predict({data: new Uint8Array(7), width: 2, height: 1})": "TypeError: .* RGB or RGBA",
        "predict({data: new Float32Array(6), width: 2, height: 1})": "TypeError: .* bytes",
        "predict(new Float32Array(12).fill(NaN))": "RangeError: a value is missing",
        "predict(new Float32Array(12).fill(200))": "RangeError: .* divide them by 255",
        "predictFile(new Blob([]))": "TypeError: .* use predict",
    }
    module = exported(mirror((3, 2, 2), dtype="uint8"), tmp_path)
    attempts = ", ".join(f"failure(() => model.{call})" for call in calls)
    errors = in_node(module, f"Promise.all([{attempts}])")
    for error, pattern in zip(errors, calls.values(), strict=True):
        assert re.match(pattern, error), error


def test_a_model_whose_output_is_an_image_only_runs(tmp_path):
    module = exported(program_of([rt.Rectifier()], (3, 1, 1), task="segmentation"), tmp_path)
    sample = "Float32Array.of(1, -2, 3)"
    both = f"Promise.all([[...model.run({sample})], failure(() => model.predict({sample}))])"
    assert in_node(module, both) == [
        [1, 0, 3],
        "TypeError: the model outputs (3, 1, 1), so use run",
    ]
    assert "Answer = never" in (tmp_path / "model.d.mts").read_text()


def test_the_command_writes_a_module_for_workers_and_its_declarations(tmp_path, capsys):
    program_of([rt.Dense(np.eye(2))], (2,), classes=["a", "b"]).save(model := tmp_path / "m.h5")
    module = tmp_path / "my net.v2.mjs"
    for _ in range(2):
        assert main(["export", str(model), str(module)]) == 0
    assert "my net.v2.d.mts" in capsys.readouterr().out
    assert "Answer = ClassificationAnswer" in (tmp_path / "my net.v2.d.mts").read_text()
    (tmp_path / "worker.mjs").write_text(
        'import { parentPort } from "node:worker_threads"; import { load } from "./my net.v2.mjs";'
        "parentPort.postMessage([...(await load()).run(Float32Array.of(3, 4))]);"
    )
    worker = """import("node:worker_threads").then(({Worker}) => new Promise((resolve) =>
        new Worker("./worker.mjs", {execArgv: []}).on("message", resolve)))"""
    expression = f"Promise.all([model.classes, model.inputShape, {worker}])"
    assert in_node(module, expression) == [["a", "b"], [2], [3, 4]]


@pytest.mark.parametrize(
    ("mine", "out"), [("a.mjs", "a.mjs"), ("a.d.mts", "a.mjs"), ("index.html", "index.html")]
)
def test_a_users_own_file_is_never_replaced(tmp_path, mine, out):
    (tmp_path / mine).write_text("mine")
    export = nl.export.to_mjs if out.endswith("mjs") else nl.export.to_html
    with pytest.raises(FileExistsError, match="not written by nplayers"):
        export(mirror((2,)), tmp_path / out)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [(mine, "mine")]


def test_with_no_compiler_the_error_names_the_extra(tmp_path, no_compiler, monkeypatch):
    with pytest.raises(BuildError, match=r"no compiler for WebAssembly .*\[compiler\]"):
        exported(mirror((2,)), tmp_path)
    monkeypatch.setenv("CC", sys.executable)
    with pytest.raises(BuildError, match=r"no compiler for WebAssembly .*\[compiler\]"):
        exported(mirror((2,)), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.toolchains
def test_the_extra_builds_it_where_there_is_no_clang(tmp_path, monkeypatch, rng):
    if not compilers.extra_compiler():
        pytest.skip("needs ziglang")
    program, x = all_examples(), rng.normal(size=(2, *SHAPE)).astype(np.float32)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setenv("CC", sys.executable)  # Like GCC, it cannot build WebAssembly.
        module = exported(program, tmp_path)
    assert_close(outputs(module, x), program(x))

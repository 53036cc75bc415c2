"""The features' float and int8 artifacts in each format, against their checkpoints and NumPy."""

from pathlib import Path

import pytest

import nplayers as nl
from nplayers.training.network import load_model
from tests.support import c_programs
from tests.support.browser import in_node, need_wasm
from tests.support.checks import assert_close
from tests.support.crossing import ARTIFACTS, FEATURES, assert_same_answers, flag, floats, held_out
from tests.support.onnx_runtime import in_onnx_runtime

# Of the largest output. Where float layers come before integer ones, a rounding may flip a step.
ROUNDING = {"model.h5": 1e-4, "small.h5": 1e-2}


def builds(*usual):
    """Each feature's two files. Only the int8 ones of `usual` are built without --toolchains."""
    return [
        pytest.param(
            name, file, marks=[] if name in usual and file == "small.h5" else pytest.mark.toolchains
        )
        for name in FEATURES
        for file in ROUNDING
    ]


@pytest.mark.parametrize("name", FEATURES)
def test_the_artifacts_give_the_checkpoints_outputs(name, run, files):
    own = flag(name, "--model").partition(" data")[2]
    model, x = load_model(run / "checkpoint.h5", f"{files}{own}" if own else None), held_out(run)
    wanted = model(floats(x.images)).numpy()
    assert_close(nl.load(run / "model.h5")(x.images), wanted, 1e-4)
    small = nl.load(run / "small.h5")
    layers = small.report["quantization"]["layers"]
    assert layers["int8"] or layers["int8 weights"]
    assert_close(small(x.images), wanted, 0.1)


@pytest.mark.parametrize(("name", "file"), ARTIFACTS)
def test_onnx_and_back(name, file, run, command, tmp_path):
    program, x = nl.load(run / file), floats(held_out(run).images)
    assert_close(in_onnx_runtime(program, x, tmp_path), program(x), ROUNDING[file])
    command("fold model.onnx back.h5 --no-check")
    back = nl.load("back.h5")
    assert back.preprocessing == program.preprocessing
    assert back.trained_on.threshold == program.trained_on.threshold
    assert_same_answers(back.predict(x), program.predict(x), ROUNDING[file])


@pytest.mark.parametrize("name", ["row detector"])
def test_a_detector_from_onnx_with_another_task_has_no_threshold(name, run, command):
    pytest.importorskip("onnx")
    nl.export.to_onnx(nl.load(run / "model.h5"), "model.onnx")
    command("fold model.onnx back.h5 --no-check --task regression")
    assert nl.load("back.h5").trained_on.threshold is None


@pytest.mark.parametrize("compact", [True, pytest.param(False, marks=pytest.mark.toolchains)])
@pytest.mark.parametrize(("name", "file"), builds("table", "log detector"))
def test_c(name, file, compact, run, tmp_path):
    cases = [(nl.load(run / file), floats(held_out(run).images[:8]))]
    sources = c_programs.write(tmp_path, cases, compact=compact)
    main = tmp_path / "main.c"  # A missing value has no literal in C.
    main.write_text(main.read_text().replace("nanf", "0.0f / 0.0f"))
    c_programs.check(c_programs.on_this_machine(tmp_path, sources), cases, ROUNDING[file])


@pytest.mark.parametrize(("name", "file"), builds("table"))
def test_compile(name, file, run, compiler):
    program, x = nl.load(run / file), held_out(run).images
    assert_close(program.compile()(x), program(x), ROUNDING[file])


@pytest.mark.parametrize(("name", "file"), builds("table", "sound detector"))
def test_javascript_answers_for_the_raw_data_as_predict_does(name, file, run, files, tmp_path):
    need_wasm()
    program = nl.load(run / file)
    nl.export.to_mjs(program, module := tmp_path / "model.mjs")
    if "visits" in FEATURES[name]:
        rows = [["Rye", 101.5, 39], ["Ely", None, 37.1], ["Paris", 70, 36.5]]
        given = [dict(zip(("town", "pulse", "heat"), row, strict=True)) for row in rows]
        source = Path("rows.csv")
        source.write_text("town,pulse,heat\nRye,101.5,39\nEly,,37.1\nParis,70,36.5\n")
        calls = "Promise.all(given.map((row) => model.predict(row)))"
    elif name == "lstm":
        source = held_out(run).images
        given = source.transpose(0, 2, 3, 1).reshape(len(source), -1).tolist()
        pixels = "{data: Uint8Array.from(x), width: 8, height: 8}"
        calls = f"Promise.all(given.map((x) => model.predict({pixels})))"
    else:
        source = files / ("logs/0.csv" if "logs" in FEATURES[name] else "words/1.wav")
        given, calls = str(source), "model.predictFile(file(given))"
    found = [
        (a["label"] == "anomaly", a["score"]) if "score" in a else (a["label"], a["probabilities"])
        for a in in_node(module, calls, given)
    ]
    assert_same_answers(found, program.predict(source), ROUNDING[file])

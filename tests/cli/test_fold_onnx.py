"""`nplayers fold MODEL.onnx MODEL.h5`."""

import json
import warnings

import numpy as np
import pytest

import nplayers as nl
from nplayers import datasets
from nplayers.artifact.info import ModelInfo
from nplayers.cli import main
from nplayers.export import to_onnx
from nplayers.onnx.operators.elementwise import identity
from nplayers.onnx.operators.table import OPERATORS
from tests.support.checks import assert_close
from tests.support.layouts import save_picture
from tests.support.onnx_files import run_in_runtime, write

KERAS = "f = Flatten(x)  m = MatMul(f, w)  y = Softmax(m)"


@pytest.fixture
def fold(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(path, flags="", status=0):
        assert main(["fold", str(path), "model.h5", *flags.split()]) == status
        assert (tmp_path / "model.h5").exists() == (status == 0)
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def keras(tmp_path):
    return write(tmp_path, "N,4,5,3", KERAS, w=(60, 2))


@pytest.mark.parametrize(("black", "white"), [(-1, 1), (2, 0)])
def test_pictures(black, white, fold, keras, tmp_path, rng, capsys):
    (tmp_path / "names.txt").write_text("ant\r\nbee\r\n", encoding="utf-8-sig")
    flags = f"--pixels {black} {white} --mean .1 .2 .3 --std 2 --channels-last --classes names.txt"
    assert "largest difference from ONNX Runtime" in fold(keras, flags)
    pixels = rng.integers(256, size=(1, 3, 4, 5), dtype=np.uint8)
    fed = (black + (white - black) / 255 * pixels.transpose(0, 2, 3, 1) - [0.1, 0.2, 0.3]) / 2
    expected = run_in_runtime(keras, fed.astype(np.float32))
    with warnings.catch_warnings(action="error"):
        assert_close(nl.load("model.h5")(pixels), expected, 1e-5)

    save_picture(tmp_path / "one.png", pixels[0])
    assert main(["predict", "model.h5", "one.png", "--format", "json"]) == 0
    (best,) = json.loads(capsys.readouterr().out)[0]["predictions"]
    assert best["class"] == ["ant", "bee"][expected.argmax()]
    assert best["probability"] == pytest.approx(expected.max(), abs=1e-5)


def test_without_pixels_floats_are_the_files_and_bytes_refused(fold, keras, rng):
    assert "add --pixels BLACK WHITE and --channels-last" in fold(keras)
    program, x = nl.load("model.h5"), 255 * rng.random((2, 4, 5, 3), np.float32)
    with warnings.catch_warnings(action="error"):
        assert_close(program(x), run_in_runtime(keras, x), 1e-4)
    with pytest.raises(ValueError, match="--pixels"):
        program(x.astype(np.uint8))


def test_free_sides_and_an_inner_output(fold, tmp_path):
    path = write(tmp_path, "N,3,H,W", "g = GlobalMaxPool(x)  y = Sin(g)")
    assert "--input-shape" in fold(path, "--output g", status=1)
    assert "largest difference" in fold(path, "--output g --input-shape 3 4 6")
    assert nl.load("model.h5").input_shape == (3, 4, 6)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--mean 1 2 3", "--channels-last"),
        ("--pixels 1 1", "--pixels"),
        ("--std 0", "--std"),
        ("--classes absent.txt", "absent.txt"),
        ("--model mine.py:build", "--model"),
    ],
)
def test_says_what_is_wrong(flags, named, fold, keras):
    assert named in fold(keras, flags, status=1)


def test_a_checkpoint_takes_no_flags_for_onnx(fold):
    assert "--pixels is for an .onnx file" in fold("checkpoint.h5", "--pixels 0 1", status=1)


def test_a_wrong_conversion_is_not_saved(fold, keras, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Softmax", identity)
    assert "differs from ONNX Runtime" in fold(keras, status=1)
    assert "difference" not in fold(keras, "--no-check")


def test_our_own_export_keeps_its_classes_and_pictures(fold):
    facts = {"classes": ["a", "b"], "preprocessing": {"shape": [1, 2, 2], "resize": "pad"}}
    to_onnx(nl.fold(nl.Sequential(nl.Flatten(), nl.Linear(4, 2)), (1, 2, 2), **facts), "own.onnx")
    fold("own.onnx")
    assert {name: getattr(nl.load("model.h5"), name) for name in facts} == facts


def predicted(x, capsys):
    np.save("x.npy", x)
    assert main(["predict", "model.h5", "x.npy", "--format", "json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("last", ["Identity", "Sigmoid", "Softmax"])
def test_a_regression_gives_the_files_own_values(last, fold, tmp_path, rng, capsys):
    path, x = (
        write(tmp_path, "N,3", f"m = MatMul(x, w)  y = {last}(m)", w=(3, 2)),
        rng.random((4, 3)),
    )
    fold(path, "--task regression")
    values = [list(row["values"].values()) for row in predicted(x, capsys)]
    assert_close(np.array(values), run_in_runtime(path, x.astype(np.float32)), 1e-5)


@pytest.mark.parametrize("flags", ["", "--task multilabel"])
def test_a_final_sigmoid_gives_each_labels_probability(flags, fold, tmp_path, rng, capsys):
    path = write(tmp_path, "N,3", "m = MatMul(x, w)  y = Sigmoid(m)", w=(3, 4))
    x = rng.normal(size=(20, 3)).astype(np.float32)
    expected = run_in_runtime(path, x)
    fold(path, flags)
    rows = predicted(x, capsys)
    shares = [[each["probability"] for each in row["predictions"]] for row in rows]
    assert_close(np.array(shares), expected, 1e-5)
    assert [sorted(map(int, row["labels"])) for row in rows] == [
        np.flatnonzero(each > 0.5).tolist() for each in expected
    ]
    np.savez("data.npz", x=x, y=expected > 0.5)
    assert main(["evaluate", "model.h5", "--dataset=npz", "--data=data.npz", "--split=all"]) == 0
    assert "F1 100.00%" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_our_own_export_keeps_its_task(task, fold):
    model = nl.Linear(3, 2)
    model.trained_on = ModelInfo(task)
    to_onnx(nl.fold(model, (3,)), "own.onnx")
    fold("own.onnx")
    assert nl.load("model.h5").trained_on.task == task


@pytest.mark.parametrize("preprocessing", [{"range": [0.0, 255.0]}, {"table": {"columns": ["a"]}}])
def test_our_own_export_keeps_its_table_or_range(preprocessing, fold):
    to_onnx(nl.fold(nl.Linear(1, 2), (1,), preprocessing=preprocessing), "own.onnx")
    fold("own.onnx")
    assert nl.load("model.h5").preprocessing == preprocessing
    fold("own.onnx", "--std 2")
    assert nl.load("model.h5").preprocessing is None


def test_the_published_resnet8_on_real_pictures(fold, test_data):
    path = test_data / "models" / "mlperf-resnet8-tf2onnx.onnx"
    fold(path, "--pixels 0 255 --channels-last")
    pixels = datasets.load("cifar10", test_data, "test").take(slice(64))
    expected = run_in_runtime(path, pixels.transpose(0, 2, 3, 1).astype(np.float32))
    assert_close(nl.load("model.h5")(pixels), expected, 1e-4)


def test_a_classifier_that_ends_in_a_pool(fold, tmp_path):
    fold(write(tmp_path, "1,3,4,4", "y = GlobalAveragePool(x)"), "--pixels 0 1")
    assert nl.load("model.h5").output_shape == (3,)


def test_per_sample(fold, tmp_path):
    path = write(
        tmp_path, "N,3,4", "t = Transpose(x)  s = Softmax<axis=0>(t)  y = Flatten<axis=0>(s)"
    )
    assert "--per-sample" in fold(path, status=1)
    assert "largest difference" in fold(path, "--per-sample")


@pytest.mark.parametrize("name", ["out.onnx", "out.tflite"])
def test_an_artifact_does_not_take_the_name_of_another_format(name, keras, tmp_path, capsys):
    assert main(["fold", str(keras), str(tmp_path / name)]) == 1
    assert "fold writes an artifact" in capsys.readouterr().err
    assert not (tmp_path / name).exists()


def test_images_are_refused_until_their_scale_is_given(fold, tmp_path, capsys):
    path = write(tmp_path, "N,3,4,5", KERAS, w=(60, 2))
    image = save_picture(tmp_path / "album/0/a.png")
    save_picture(tmp_path / "album/1/b.png")
    fold(path)
    for line in ("predict model.h5 album/0/a.png", "evaluate model.h5 --data album --split all"):
        assert main(line.split()) == 1
        assert "--pixels" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--pixels"):
        nl.fold(nl.from_onnx(path), (3, 4, 5)).predict(image)


def test_a_file_that_says_it_takes_blue_first_gets_it(fold, tmp_path, rng):
    path, onnx = write(tmp_path, "N,3,4,5", KERAS, w=(60, 2)), pytest.importorskip("onnx")
    onnx.helper.set_model_props(model := onnx.load(path), {"Image.BitmapPixelFormat": "Bgr8"})
    onnx.save(model, path)
    fold(path, "--pixels 0 1 --mean 0.1 0.2 0.3")
    x = rng.random((2, 3, 4, 5), np.float32)
    fed = x[:, ::-1] - np.float32([0.1, 0.2, 0.3])[:, None, None]
    assert_close(nl.load("model.h5")(x), run_in_runtime(path, fed), 1e-5)


@pytest.mark.parametrize(
    ("ending", "flags"),
    [
        ("p = Sigmoid(m)  q = Sub(one, p)  y = Concat <axis = 1> (q, p)", ""),
        ("p = Sigmoid(m)  y = Gemm(p, signs, first)", ""),
        ("p = Sigmoid(m)  y = Identity(p)", "--classes names.txt"),
        ("p = Sigmoid(m)  y = Identity(p)", "--task classification"),
        ("p = Sigmoid(m)  y = Identity(p)", "--task multilabel"),
    ],
)
def test_a_binary_classifiers_probability_is_the_files(ending, flags, fold, tmp_path, rng, capsys):
    constants = {"one": np.float32(1), "signs": np.float32([[-1, 1]]), "first": np.float32([1, 0])}
    path = write(tmp_path, "N,3", f"m = MatMul(x, w)  {ending}", w=(3, 1), **constants)
    (tmp_path / "names.txt").write_text("0\n1\n")
    fold(path, flags)
    x = 10 * rng.normal(size=(20, 3)).astype(np.float32)
    found = [each.probabilities for each in nl.load("model.h5").predict(x)]
    assert_close(
        np.array([each[max(each)] for each in found]), run_in_runtime(path, x)[:, -1], 1e-5
    )

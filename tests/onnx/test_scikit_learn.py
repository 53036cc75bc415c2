"""scikit-learn's networks, as skl2onnx writes them."""

import re
import warnings

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from tests.support.checks import assert_close
from tests.support.onnx_files import onnx, runtime

skl2onnx = pytest.importorskip("skl2onnx")
compose, decomposition, impute, multioutput, networks, pipeline, scalers = (
    pytest.importorskip(f"sklearn.{name}")
    for name in (
        *("compose", "decomposition", "impute", "multioutput"),
        *("neural_network", "pipeline", "preprocessing"),
    )
)

X = np.random.default_rng(0).normal(5, 3, (60, 4)).astype(np.float32)
CLASS, VALUES = X[:, :3].argmax(axis=1), X[:, :3] @ np.tri(3)
OPTIONS = {"hidden_layer_sizes": (7, 5), "solver": "lbfgs", "max_iter": 15, "random_state": 0}
FRONTS = {
    "standard": lambda: [scalers.StandardScaler()],
    "several": lambda: [scalers.MinMaxScaler(), scalers.Normalizer(), decomposition.PCA(3)],
    "columns": lambda: [
        compose.ColumnTransformer(
            [("a", scalers.RobustScaler(), [2, 0]), ("b", scalers.Binarizer(threshold=5), [1])],
            remainder="passthrough",
        )
    ],
    "gaps": lambda: [impute.SimpleImputer(), scalers.MaxAbsScaler()],
}


def converted(steps, targets, folder, x=X, **options):
    """A trained pipeline, and its artifact from the command, which checks it in ONNX Runtime."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trained = pipeline.make_pipeline(*steps).fit(x, targets)
        onnx.save(skl2onnx.to_onnx(trained, x[:1], options=options or None), folder / "model.onnx")
    assert main(["fold", str(folder / "model.onnx"), str(folder / "model.h5")]) == 0
    return trained, nl.load(folder / "model.h5")


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (np.array(["wren", "émeu", "owl"])[CLASS], {}),
        (np.array(["yes", "no"])[CLASS % 2], {}),
        (np.array([7, 3, 40])[CLASS], {"zipmap": False}),
        (CLASS % 2 + 1, {"zipmap": False, "output_class_labels": True}),
        (CLASS + 1, {"zipmap": "columns"}),
    ],
)
def test_a_classifier_keeps_its_classes(labels, options, tmp_path, capsys):
    steps = scalers.StandardScaler(), networks.MLPClassifier(**OPTIONS)
    trained, program = converted(steps, labels, tmp_path, **options)
    assert "largest difference from ONNX Runtime" in capsys.readouterr().out
    assert program.classes == [str(each) for each in trained.classes_]
    answers = program.predict(X)
    assert [each.label for each in answers] == [str(each) for each in trained.predict(X)]
    found = [[each.probabilities[name] for name in program.classes] for each in answers]
    assert_close(np.array(found), trained.predict_proba(X), 1e-4)


@pytest.mark.parametrize("front", FRONTS)
def test_what_prepares_the_rows(front, tmp_path):
    x = np.where(X > 9, np.nan, X) if front == "gaps" else X
    steps = *FRONTS[front](), networks.MLPClassifier(activation="tanh", **OPTIONS)
    _, program = converted(steps, CLASS, tmp_path, x)
    maps = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": x})[1]
    assert_close(program(x), np.array([[*each.values()] for each in maps]), 1e-4)
    assert len(program.predict(x)) == len(x)


@pytest.mark.parametrize("front", ["standard", "picked"])
def test_a_table_of_whole_numbers(front, tmp_path):
    x, picked = np.int64(X * 10), [("a", scalers.StandardScaler(), [2, 0, 1])]
    first = compose.ColumnTransformer(picked) if front == "picked" else scalers.StandardScaler()
    trained, program = converted([first, networks.MLPClassifier(**OPTIONS)], CLASS, tmp_path, x)
    assert_close(program(x), trained.predict_proba(x), 1e-4)


def test_a_file_that_cannot_come_in_says_what_stops_it(tmp_path, capsys):
    linear, pandas = (pytest.importorskip(name) for name in ("sklearn.linear_model", "pandas"))
    with pytest.raises(AssertionError):
        converted([linear.LogisticRegression()], CLASS, tmp_path)
    assert "not supported: ai.onnx.ml.LinearClassifier" in capsys.readouterr().err
    steps = scalers.StandardScaler(), networks.MLPClassifier(**OPTIONS)
    with pytest.raises(AssertionError):
        converted(steps, CLASS, tmp_path, pandas.DataFrame(X, columns=list("abcd")))
    assert re.search(r"one output, and it has 4 inputs.*an array", capsys.readouterr().err)


def test_several_labels_for_each_sample(tmp_path):
    trained, program = converted([networks.MLPClassifier(**OPTIONS)], (X > 5) * 1, tmp_path)
    assert_close(program(X), trained.predict_proba(X), 1e-4)
    expected = [set(map(str, np.flatnonzero(row))) for row in trained.predict(X)]
    assert [set(each.label) for each in program.predict(X)] == expected


@pytest.mark.parametrize("targets", [VALUES[:, 0], VALUES])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_regressor_gives_its_targets(targets, dtype, tmp_path):
    steps = scalers.StandardScaler(), networks.MLPRegressor(**OPTIONS)
    trained, program = converted(steps, targets, tmp_path, X.astype(dtype))
    assert_close(np.array(program.predict(X)), trained.predict(X), 1e-4)


def test_one_regressor_for_each_target(tmp_path):
    steps = [multioutput.MultiOutputRegressor(networks.MLPRegressor(**OPTIONS))]
    trained, program = converted(steps, VALUES, tmp_path)
    assert_close(np.array(program.predict(X)), trained.predict(X), 1e-4)


def test_choosing_an_output_by_name(tmp_path):
    trained, _ = converted([networks.MLPClassifier(**OPTIONS)], CLASS + 4, tmp_path)
    model = nl.from_onnx(path := tmp_path / "model.onnx", output="output_probability")
    assert_close(model(X).data, trained.predict_proba(X), 1e-4)
    assert nl.from_onnx(path, logits=True).trained_on.classes == ["4", "5", "6"]
    with pytest.raises(ValueError, match=r"is a label.*--output out_activations_result"):
        nl.from_onnx(path, output="output_label")
    assert nl.from_onnx(path, output="out_activations_result").trained_on.classes == ["4", "5", "6"]


@pytest.mark.parametrize("name", ["array_feature_extractor", "binarizer"])
def test_onnxs_own_cases(name, tmp_path):
    pytest.importorskip(f"onnx.backend.test.case.node.ai_onnx_ml.{name}")
    cases = onnx.backend.test.case.node._NodeTestCases
    (case,) = (each for each in cases if each.name == f"test_ai_onnx_ml_{name}")
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (x, *constants), (expected,) = case.data_sets[0]
    for entry, value in zip(model.graph.input[1:], constants, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, entry.name))
    onnx.save(model, tmp_path / "case.onnx")
    np.testing.assert_array_equal(nl.from_onnx(tmp_path / "case.onnx")(x).data, expected)

"""`Program.predict` gives names and probabilities for each kind of input."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact.info import ModelInfo
from nplayers.runtime import Dense, Reduce, Reshape, Softmax

COLOURS = ["red", "green", "blue"]
BRIGHTEST = [Reduce("mean", (1, 2)), Reshape((3,))]


def test_every_form_of_a_picture_gets_the_same_answer(tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (20, 14), (0, 255, 0))
    image.save(path := tmp_path / "green.png")
    preprocessing = {"shape": [3, 8, 8], "resize": "crop"}
    program = nl.Program(BRIGHTEST, (3, 8, 8), classes=COLOURS, preprocessing=preprocessing)
    small = np.asarray(image)[:8, :8]
    arrays = [np.asarray(image), small, small.transpose(2, 0, 1), small[None] / 255]
    forms = [path, str(path), tmp_path, image, path.read_bytes(), *arrays[:3]]
    forms.append(arrays[3].transpose(0, 3, 1, 2))
    found = program.predict(forms)
    assert found == [program.predict(form)[0] for form in forms]
    for label, probabilities in found:
        assert (label, list(probabilities)) == ("green", ["green", "red", "blue"])
        assert probabilities["green"] == pytest.approx(np.e / (np.e + 2))


def test_a_final_softmax_is_not_applied_again():
    program = nl.Program([Softmax()], (2,), report={"outputs": "probabilities"})
    [(label, probabilities)] = program.predict([0.0, np.log(3)])
    assert (label, probabilities) == ("1", pytest.approx({"1": 0.75, "0": 0.25}))


@pytest.mark.parametrize(
    "ending",
    [
        [nl.Softmax(1)],
        [nl.LogSoftmax(1)],
        [nl.Unflatten(1, (2, 1, 1)), nl.Softmax(1), nl.Flatten()],
        [],
    ],
)
def test_fold_notes_a_final_softmax(ending, tmp_path):
    nl.fold(nl.Sequential(nl.Identity(), *ending), (2,)).save(tmp_path / "model.h5")
    [(_, probabilities)] = nl.load(tmp_path / "model.h5").predict([0.0, np.log(3)])
    assert probabilities == pytest.approx({"1": 0.75, "0": 0.25})


def test_several_labels_a_sample():
    report = {"trained_on": ModelInfo(task="multilabel").to_json()}
    program = nl.Program([], (3,), classes=COLOURS, report=report)
    found = program.predict([[1, -1, 2], [-1, -1, 0]])
    assert [each.label for each in found] == [["blue", "red"], []]
    assert found[1].probabilities["blue"] == 0.5


def test_a_final_sigmoid_gives_a_probability_for_each_label():
    [(labels, probabilities)] = nl.fold(nl.Sigmoid(), (3,)).predict([np.log(3), -200, 200])
    assert labels == ["2", "0"]
    assert probabilities == pytest.approx({"2": 1, "0": 0.75, "1": 0})


def test_a_regression_gives_its_values():
    assert nl.Program([Dense(np.ones((1, 2)))], (2,)).predict([[1, 2], [3, 4]]) == [3, 7]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [(np.ones(4), r"shape \(4,\)"), ([np.nan, 1.0], "NaN"), (b"\x89PNG", "not images")],
)
def test_a_mistake_is_named(inputs, cause):
    with pytest.raises(ValueError, match=cause):
        nl.Program([], (2,)).predict(inputs)

"""The estimators, in scikit-learn's own checks and tools."""

import numpy as np
import pytest

import nplayers as nl

checks = pytest.importorskip("sklearn.utils.estimator_checks")
selection = pytest.importorskip("sklearn.model_selection")
pipeline = pytest.importorskip("sklearn.pipeline")
SMALL = {"width": 16, "epochs": 20, "lr": 0.02}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Classifier", "Regressor"])
def test_scikit_learns_checks_pass(name):
    checks.check_estimator(getattr(nl.estimators, name)(**SMALL))


@pytest.fixture(params=["pandas", "polars"])
def table(request, rng):
    """A raw frame with a category and gaps, and a value that both decide."""
    kind, size = rng.choice(["1 min", "15 min", "none"], 300), rng.normal(5e6, 1e5, 300)
    value = (kind == "15 min") * 4 + (size - 5e6) / 1e5
    sizes = [None if row % 20 == 0 else each for row, each in enumerate(size.tolist())]
    return pytest.importorskip(request.param).DataFrame(
        {"kind": kind.tolist(), "size": sizes}
    ), value


def test_a_raw_frame_goes_through_cross_validation_and_a_search(table):
    frame, value = table
    model = pipeline.make_pipeline(nl.estimators.Regressor(**SMALL))
    assert selection.cross_val_score(model, frame, value, cv=2).min() > 0.85
    grid = {"lr": [1e-7, 0.02]}
    search = selection.GridSearchCV(nl.estimators.Classifier(**SMALL), grid, cv=2)
    search.fit(frame, np.where(value > 2, "long", "short"))
    assert (search.best_params_, search.best_score_ > 0.9) == ({"lr": 0.02}, True)


def test_the_program_gives_the_estimators_answers_by_name(table, tmp_path):
    frame, value = table
    model = nl.estimators.Classifier(**SMALL).fit(frame, np.where(value > 2, "long", "short"))
    model.program_.save(tmp_path / "model.h5")
    swapped = frame[["size", "kind"]]
    found = nl.load(tmp_path / "model.h5").predict(swapped)
    assert [each.label for each in found] == model.predict(frame).tolist()
    expected = model.predict_proba(swapped)[:, 0]
    assert [each.probabilities["long"] for each in found] == pytest.approx(expected, abs=1e-5)

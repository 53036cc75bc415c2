"""`fit`, `evaluate` and `predict` on frames of pandas and Polars."""

import numpy as np
import pytest

import nplayers as nl


@pytest.fixture(params=["pandas", "polars"])
def frame(request):
    return pytest.importorskip(request.param).DataFrame


def test_columns_are_matched_by_name(frame, rng):
    x = frame({"a": rng.normal(size=200), "b": rng.normal(size=200)})
    y, swapped, model = (
        np.where(x["a"].to_numpy() > 0, "up", "down"),
        x[["b", "a"]],
        nl.Linear(2, 2),
    )
    history = nl.fit(model, (x, y), (swapped, y), epochs=10, lr=0.1, seed=0)
    program, accuracy = nl.fold(model, (2,)), history.epochs[-1].validation_accuracy
    assert accuracy > 0.95
    assert [nl.evaluate(each, (swapped, y)).accuracy for each in (model, program)] == [accuracy] * 2
    assert program.predict(swapped) == program.predict(x.to_numpy())
    np.testing.assert_array_equal(program(swapped), program(x.to_numpy()))
    assert nl.fit(model, (swapped, y), epochs=1).step_losses[0] < 0.3
    with pytest.raises(ValueError, match="'b'"):
        program.predict(x[["a"]])


@pytest.mark.parametrize("inputs", [1, 2])
def test_a_subjects_rows_stay_on_one_side(inputs, frame, rng):
    x = frame({"subject": np.arange(70) // 7, "a": rng.normal(size=70)})
    seen = []

    def loss(outputs, targets):
        seen.append(set(targets[:, 0].tolist()))
        return nl.mse_loss(outputs, targets)

    y = np.float32(np.arange(70) // 7)[:, None]
    history = nl.fit(nl.Linear(inputs, 1), (x, y), 0.2, loss=loss, epochs=1, seed=0)
    assert (len(seen[0]), len(history.step_losses)) == (8, 1)


def test_a_table_that_was_read_with_other_categories_is_refused(tmp_path, rng):
    for name, kinds in ("one", "abc"), ("other", "bcd"):
        rows = [f"{kinds[n % 3]},{rng.random()},{n % 2}" for n in range(30)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["kind,size,label", *rows]))
    train = nl.datasets.load("table", tmp_path / "one.csv", "all")
    nl.fit(model := nl.models.build("mlp", 2, (2,)), train, epochs=1)
    with pytest.raises(ValueError, match="like="):
        nl.evaluate(model, nl.datasets.load("table", tmp_path / "other.csv", "all"))
    other = nl.datasets.load("table", tmp_path / "other.csv", "all", like=train)
    assert np.isfinite(nl.evaluate(model, other).loss)

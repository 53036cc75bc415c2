"""`mlp` on raw tables: through `fit`, and in a loop of the user's own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.datasets import Dataset
from nplayers.models import PRESETS, build
from nplayers.training import read_checkpoint
from tests.support.mpi import MPIEXEC, needs_mpi

QUIET = {"progress": False, "seed": 0}


def table(rng, count=300, names="abc"):
    """The class needs a category, and numbers near 10,000,000 and 0.2. One column has gaps."""
    kind, large, small = rng.integers(3, size=count), *rng.choice([-1, 1], (2, count))
    other = np.where(rng.random(count) < 0.2, np.nan, rng.standard_cauchy(count))
    x = np.stack([kind, 1e7 + large, 0.2 + small / 1e3, other, np.full(count, 5e6)], axis=1)
    labels = (kind == 1) ^ (large > 0) ^ ((small > 0) & (kind == 0))
    schema = {"columns": list("vwxyz"), "categories": [list(names), *[None] * 4]}
    return Dataset(x.astype(np.float32), labels.astype(int), preprocessing={"table": schema})


@pytest.mark.parametrize("as_pair", [False, True])
def test_fit_needs_no_scaling_and_no_options(as_pair, rng):
    train, model = table(rng), build("mlp", 2, (5,))
    nl.fit(model, (train.images, train.labels) if as_pair else train, **QUIET)
    assert nl.evaluate(model, table(rng)).accuracy > 0.98


def test_what_fit_is_not_told_comes_from_the_recipe(rng, tmp_path):
    recipe, train = PRESETS["mlp"].recipe, table(rng, 40)
    nl.fit(build("mlp", 2, (5,)), train, max_steps=1, checkpoint=tmp_path / "c.h5", **QUIET)
    state = read_checkpoint(tmp_path / "c.h5").state
    assert state["plan"]["lr"] == [recipe.lr]
    assert state["epochs"] == -(-recipe.min_steps // 3)  # Batches of 16, 16 and 8.
    model = build("mlp", 2, (5,))
    optimizer = nl.SGD(model.parameters(), lr=0.03)
    history = nl.fit(model, train, epochs=2, optimizer=optimizer, **QUIET)
    assert [epoch.lr for epoch in history.epochs] == [0.03, 0.03]


def test_regression_targets_may_have_any_scale(rng):
    x = rng.normal(size=(500, 3)).astype(np.float32)
    y = np.stack([1e-9 * x[:, 0], 1e12 * (5 + x[:, 1] - x[:, 2])], axis=1)
    model = build("mlp", 2, (3,))
    nl.fit(model, (x[:400], y[:400]), task="regression", **QUIET)
    errors = nl.fold(model, (3,))(x[400:]) - y[400:]
    assert (np.sqrt((errors**2).mean(axis=0)) < 0.15 * y.std(axis=0)).all()


def test_a_run_resumes_exactly_from_a_new_or_a_loaded_model(rng, tmp_path):
    train = table(rng)
    train = Dataset(
        train.images, 1e4 * train.labels, None, "t", train.preprocessing, task="regression"
    )

    def trained(model, **options):
        nl.fit(model, train, epochs=3, **options, **QUIET)
        return model.state_dict()

    def new():
        nl.manual_seed(0)
        return build("mlp", 1, (5,), width=8)

    expected, saving = trained(new()), {"checkpoint": tmp_path / "c.h5", "resume": True}
    trained(new(), max_steps=2, **saving)
    trained(new(), max_steps=5, **saving)
    np.testing.assert_equal(trained(nl.load_checkpoint(tmp_path / "c.h5"), **saving), expected)


def test_a_second_fit_keeps_the_encoding_and_refuses_other_categories(rng):
    model = build("mlp", 2, (5,), width=8)
    nl.fit(model, table(rng), epochs=1, **QUIET)
    centers = model[0].centers.numpy().copy()
    nl.fit(model, table(rng), epochs=1, **QUIET)
    np.testing.assert_array_equal(model[0].centers.numpy(), centers)
    with pytest.raises(ValueError, match="column 'v' has other categories"):
        nl.fit(model, table(rng, names="bcd"), epochs=1, **QUIET)


def test_categories_must_reach_the_encoder_unchanged(rng):
    model = nl.Sequential(nl.Normalize(1, 2), build("mlp", 2, (5,)))
    with pytest.raises(ValueError, match="put no layer before it"):
        nl.fit(model, table(rng), **QUIET)


def test_a_loop_of_your_own_needs_no_scaling(rng):
    train, model = table(rng, 320), build("mlp", 2, (5,))
    order = np.argsort(train.images[:, 1], kind="stable")
    optimizer = nl.Adam(model.parameters(), lr=0.01)
    for _ in range(30):
        for batch in order.reshape(10, 32):  # In the first batch, one column is constant.
            optimizer.zero_grad()
            nl.CrossEntropyLoss()(model(train.take(batch)), train.labels[batch]).backward()
            optimizer.step()
        order = rng.permutation(320)
    assert model[0].fitted.item()
    assert nl.evaluate(model, table(rng)).accuracy > 0.95


def test_thresholds_among_useless_columns_are_learnt_as_trees_learn_them(rng):
    ensemble = pytest.importorskip("sklearn.ensemble")
    x = rng.normal(size=(3000, 30)).astype(np.float32)
    y = 3 * (x[:, 0] > 0.3) + 2 * (x[:, 1] > -0.5) * (x[:, 2] < 0.4) + rng.normal(size=3000)
    model, trees = build("mlp", 1, (30,)), ensemble.HistGradientBoostingRegressor(random_state=0)
    nl.fit(model, (x[:1000], y[:1000]), task="regression", **QUIET)
    theirs = trees.fit(x[:1000], y[:1000]).predict(x[1000:]) - y[1000:]
    assert (model(x[1000:]).numpy()[:, 0] - y[1000:]).std() < 1.05 * theirs.std()


@needs_mpi
def test_the_number_of_ranks_does_not_change_the_result(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{'abc'[n % 3]},{rng.normal() if n % 7 else ''},{1e3 * (n % 3)}" for n in range(90)]
    Path("a.csv").write_text("\n".join(["kind,size,price", *lines]))
    train = "train --data a.csv --target price --task regression --epochs 2 --batch-size 15"
    train += " --optimizer sgd --option width=8 --quiet --out"
    assert main([*train.split(), "alone"]) == 0
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "nplayers", *train.split(), "shared"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=120)
    alone, shared = (read_checkpoint(f"{out}/checkpoint.h5").weights for out in ("alone", "shared"))
    for key, expected in alone.items():
        np.testing.assert_allclose(shared[key], expected, rtol=1e-3, atol=2e-5, err_msg=key)

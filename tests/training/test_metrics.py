"""AUC and confidence intervals, against scikit-learn, SciPy and simulation."""

import numpy as np
import pytest
from scipy import stats

import nplayers as nl
from nplayers.datasets import Dataset


def test_auc_is_scikit_learns_also_with_ties(rng):
    expected = pytest.importorskip("sklearn.metrics").roc_auc_score
    labels = rng.integers(2, size=200)
    logits = (rng.normal(size=(200, 2)) + np.eye(2)[labels]).round()
    found = nl.evaluate(nl.Identity(), (logits, labels))
    assert found.metrics["auc"] == pytest.approx(expected(labels, logits[:, 1] - logits[:, 0]))
    assert np.isnan(nl.evaluate(nl.Identity(), (logits, np.zeros(200, int))).auc)


@pytest.mark.parametrize("right", [0, 310, 400])
def test_without_groups_the_interval_is_wilsons(right):
    labels = (np.arange(400) < right).astype(int)
    found = nl.evaluate(nl.Identity(), (np.tile([0.0, 1], (400, 1)), labels)).interval
    expected = stats.binomtest(right, 400).proportion_ci(method="wilson")
    assert found == pytest.approx(tuple(expected), abs=1e-3)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_the_interval_covers_the_truth_when_a_groups_samples_are_alike(task, rng):
    groups, covered = np.arange(200) // 10, 0
    for _ in range(200):
        z = 0.8 * rng.normal(size=20)[groups] + 0.6 * rng.normal(size=200)
        outputs, targets, truth = {
            "classification": (np.stack([0 * z, z + 1], 1), np.ones(200, int), stats.norm.cdf(1)),
            "multilabel": (z[:, None], np.ones(200), 2 / 3),
            "regression": (z[:, None], np.zeros(200), 1),
        }[task]
        data = Dataset(outputs, targets, task=task, groups=groups)
        low, high = nl.evaluate(nl.Identity(), data, 200).interval
        covered += low <= truth <= high
    assert 180 <= covered <= 198


@pytest.mark.parametrize("order", ["times", "spans"])
def test_the_interval_covers_the_truth_when_neighbors_in_time_are_alike(order, rng):
    starts, covered = rng.permutation(1000), 0
    for _ in range(200):
        z = np.convolve(rng.normal(size=1019), np.full(20, 20**-0.5), "valid")[starts]
        data = Dataset(np.stack([0 * z, z + 0.5], 1), np.ones(1000, int))
        setattr(data, order, starts / 7 if order == "times" else np.add.outer(starts, [0, 20]))
        low, high = nl.evaluate(nl.Identity(), data, 1000).interval
        covered += low <= stats.norm.cdf(0.5) <= high
    assert 180 <= covered <= 198


def test_windows_that_all_overlap_give_no_interval():
    data = Dataset(np.eye(2)[np.arange(30) % 2], np.ones(30, int))
    data.spans = np.add.outer(np.arange(30), [0, 100])
    assert np.isnan(nl.evaluate(nl.Identity(), data).interval).all()


def test_one_group_gives_no_interval():
    data = Dataset(np.eye(2), [0, 1], groups=["only", "only"])
    assert np.isnan(nl.evaluate(nl.Identity(), data).interval).all()

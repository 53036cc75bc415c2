"""A detector's features and its mixture, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import signal, stats

from nplayers.layers.anomalies import GaussianMixture, RowFeatures, SignalFeatures, SoundFeatures
from tests.support.checks import assert_close

NAN = np.nan


def test_a_row_becomes_numbers_categories_and_gaps():
    layer = RowFeatures([0, 2, 0])
    layer.adapt(np.float32([[1, 0, NAN], [2, 1, NAN], [4, 0, NAN], [1000, 0, NAN]]))
    rows = np.float32([[7, 1, 5], [NAN, NAN, 5], [7, 2, NAN]])
    expected = [[7, 5, 0, 0, 0, 1, 0], [3, 5, 1, 0, 0, 0, 1], [7, 0, 0, 1, 0, 0, 1]]
    np.testing.assert_array_equal(layer(rows).numpy(), expected)


def test_a_signals_features(rng):
    x = rng.standard_normal((3, 2, 64)) ** 2 + [[0], [100]]
    found = SignalFeatures(2, 64).to(dtype=np.float64)(x).numpy()
    mean, spectrum, _, levels, skewness, _, correlation, *_ = np.split(
        found, np.cumsum([2, 18, 16, 16, 2, 2, 1]), axis=1
    )
    wave = x - x.mean(2, keepdims=True)
    power = signal.welch(wave, nperseg=16, detrend=False, return_onesided=False, scaling="spectrum")
    assert_close(mean, x.mean(2), 1e-9)
    assert_close(spectrum, np.log(64 * power[1][..., :9]).reshape(3, -1), 1e-4)
    assert_close(levels, stats.zscore(x, 2).reshape(3, 16, 8).mean(2), 1e-4)
    assert_close(skewness, stats.skew(x, 2), 1e-4)
    assert_close(correlation[:, 0], [np.corrcoef(each)[0, 1] for each in x], 1e-4)


def test_a_sounds_place_in_silence_hardly_matters(rng):
    early = np.zeros((1, 1, 8000), np.float32)
    early[..., 1024:3024] = rng.standard_normal(2000) * np.hanning(2000) / 4
    layer = SoundFeatures(8000)
    first, moved, louder = (layer(x).numpy() for x in (early, np.roll(early, 2560), 2 * early))
    assert np.abs(moved - first)[:, :64].max() < 0.01 < np.abs(louder - first)[:, :32].min()


def test_one_gaussians_score_is_the_mahalanobis_distance(rng):
    samples = rng.standard_normal((50, 3)) @ rng.standard_normal((3, 3)) + 10
    points, spread = 10 + rng.standard_normal((5, 3)), samples.std(0)
    covariance = np.cov(samples.T, bias=True) + (0.001 + 0.3 * 3 / 50) * np.diag(spread**2)
    gaussian = stats.multivariate_normal(samples.mean(0), covariance)
    expected = 2 * (gaussian.logpdf(samples.mean(0)) - gaussian.logpdf(points)) / 3
    layer = GaussianMixture.fitted(samples, 0.0, 0.0, seed=0)
    assert_close(layer(points.astype(np.float32)).numpy()[:, 0], expected, 1e-3)


@pytest.mark.parametrize("features", [2, 60])
def test_the_space_between_two_normal_states_is_not_normal(features, rng):
    samples = rng.standard_normal((400, features)) + rng.choice([-8, 8], (400, 1))
    layer = GaussianMixture.fitted(samples, 0.0, 0.05, seed=0)
    middle = rng.standard_normal((50, features), np.float32)
    usual = np.quantile(layer(samples.astype(np.float32)).numpy(), 0.95)
    assert np.median(layer(middle).numpy()) > 1.5 * usual

"""Detectors of anomalies from Python: what they catch, their false alarms, and their files."""

import json
import re

import numpy as np
import pytest

import nplayers as nl
from nplayers.datasets import Dataset
from tests.support.checks import assert_close

STEPS = np.arange(96)


def circles(rng, count, turn=1, speed=0.5):
    """A sensor that goes round. Every kind has the same strength."""
    angles = speed * STEPS + rng.uniform(0, 7, (count, 1))
    x = np.stack([np.cos(angles), np.sin(turn * angles), np.ones_like(angles)], 1)
    return (x + 0.2 * rng.standard_normal(x.shape) * [[1], [1], [0]]).astype(np.float32)


def rows(rng, count):
    hidden = rng.standard_normal((count, 2))
    noise = 0.1 * rng.standard_normal((count, 5))
    return (hidden @ [[1, 2, 0, -1, 1], [0, 1, 3, 1, -2]] + noise + 50).astype(np.float32)


def flagged(program, x):
    return np.mean([each.anomaly for each in program.predict(x)])


@pytest.fixture(scope="module")
def detector():
    return nl.fit_detector(circles(np.random.default_rng(1), 400))


def test_motions_of_like_strength_are_told_apart(detector, rng):
    knocked = circles(rng, 50)
    knocked[:, 0, 40] += 3
    for others in (circles(rng, 50, turn=-1), circles(rng, 50, speed=0.6), knocked):
        assert flagged(detector, others) == 1


@pytest.mark.parametrize("size", [1e3, 1e30, 0])
def test_inputs_on_another_scale_are_anomalies_and_no_error(detector, size, rng):
    assert flagged(detector, size * circles(rng, 4)) == 1


@pytest.mark.parametrize("rate", [0.02, 0.2])
def test_false_alarms_are_as_frequent_as_asked(rate, rng):
    new = rows(rng, 4000)
    programs = (nl.fit_detector(rows(rng, 150), false_alarms=rate) for _ in range(8))
    found = [(each(new) > each.trained_on.threshold).mean() for each in programs]
    assert 0.6 * rate < np.mean(found) < 1.3 * rate


def test_the_threshold_is_set_for_new_subjects(rng):
    def subjects(count):
        centers = rng.standard_normal((count, 12)).repeat(10, 0)
        return (centers + 0.2 * rng.standard_normal(centers.shape)).astype(np.float32)

    data = Dataset(subjects(20), ["normal"] * 200, groups=np.arange(200) // 10)
    new = subjects(100)
    assert flagged(nl.fit_detector(data), new) < 0.2 < flagged(nl.fit_detector(data.images), new)


def test_the_figures_are_scikit_learns(detector, rng):
    metrics = pytest.importorskip("sklearn.metrics")
    x = np.concatenate([circles(rng, 60), circles(rng, 40, speed=0.525)])
    scores = nl.evaluate(detector, (x, ["normal"] * 60 + ["fast"] * 40))
    outputs, truth = detector(x)[:, 0], np.arange(100) >= 60
    alarms = outputs > detector.trained_on.threshold
    assert 1 > scores.auc == pytest.approx(metrics.roc_auc_score(truth, outputs))
    assert scores.caught == pytest.approx(metrics.recall_score(truth, alarms))
    assert scores.false_alarms == pytest.approx(1 - metrics.recall_score(~truth, ~alarms))
    with pytest.raises(ValueError, match="no sample of arrays is of the normal class, normal"):
        nl.evaluate(detector, (x, truth.astype(int)))


def test_other_classes_have_no_effect(rng):
    good, bad = rows(rng, 100), 3 * rows(rng, 30)
    alone = nl.fit_detector(good)
    beside = nl.fit_detector((np.concatenate([bad, good]), [0] * 30 + [1] * 100), normal=1)
    assert alone.trained_on.threshold == beside.trained_on.threshold
    np.testing.assert_array_equal(alone(bad), beside(bad))


def test_a_few_anomalies_among_unlabeled_samples_are_not_learnt(rng):
    def faults(count):
        return rows(rng, count) + np.float32([0, 0, 30, 0, 0])

    program = nl.fit_detector(np.concatenate([rows(rng, 500), faults(15)]))
    assert flagged(program, faults(50)) == 1


def test_a_frame_with_categories_and_gaps(rng):
    pandas = pytest.importorskip("pandas")
    kinds = rng.choice(["pump", "fan"], 300)
    load = np.where(kinds == "pump", 80, 20) + rng.standard_normal(300)
    heat = np.where(rng.random(300) < 0.2, np.nan, load / 2 + rng.standard_normal(300))
    program = nl.fit_detector(pandas.DataFrame({"kind": kinds, "load": load, "heat": heat}))
    new = {"heat": [40, None, 40, 40], "load": [80] * 4, "kind": ["pump", "pump", "fan", "oven"]}
    answers = program.predict(pandas.DataFrame(new))
    assert [each.anomaly for each in answers] == [False, False, True, True]


def test_an_outlier_leaves_no_trace_in_the_file(rng, tmp_path):
    x, files = rows(rng, 200), []
    for salary in (987654, 123456):
        x[7, 2] = salary
        nl.fit_detector(x).save(tmp_path / "model.h5")
        files.append(nl.load(tmp_path / "model.h5"))
    np.testing.assert_array_equal(files[0](x), files[1](x))
    assert files[0].trained_on.range is None and files[0].trained_on.threshold < 10


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((60, 3), {"false_alarms": 0.01}, "60 normal .* too few .* at least 99.* ask for 0.017"),
        ((60, 3), {"false_alarms": 5}, "a fraction above 0"),
        ((5, 3), {}, "too few to learn from"),
        ((60, 3), {"normal": "good"}, "no training sample of the class 'good'"),
        ((60, 3, 8, 8), {}, "for images, train a classifier"),
        ((60, 128, 3), {}, "moveaxis"),
    ],
)
def test_refusals(shape, options, message, rng):
    with pytest.raises(ValueError, match=message):
        nl.fit_detector(rng.standard_normal(shape), **options)


def test_a_gap_in_a_signal_is_refused(detector, rng):
    x = circles(rng, 30)
    x[3, 1, 5] = np.nan
    for call in (nl.fit_detector, detector.predict):
        with pytest.raises(ValueError, match=r"sample 3 .*holds NaN"):
            call(x)


def test_few_samples_raise_the_default_rate(rng, capsys):
    assert nl.fit_detector(rows(rng, 9)).trained_on.false_alarms == 0.1
    assert "set for 10%" in capsys.readouterr().err


def test_quantizing_keeps_the_false_alarms_and_the_anomalies(detector, rng):
    small, new = nl.quantize(detector, circles(rng, 200)), circles(rng, 2000)
    assert small.report["quantization"]["layers"]["int8 weights"] >= 2
    assert small.trained_on.threshold == detector.trained_on.threshold
    assert flagged(small, new) == pytest.approx(flagged(detector, new), abs=0.01)
    assert flagged(small, 5 * new[:20]) == 1


def test_onnx_has_the_score_and_the_threshold(detector, rng, tmp_path):
    runtime, x = pytest.importorskip("onnxruntime"), circles(rng, 8)
    nl.export.to_onnx(detector, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {"input": x})[0], detector(x), 1e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["threshold"]) == detector.trained_on.threshold
    again = nl.fold(nl.from_onnx(tmp_path / "model.onnx"), x.shape[1:])
    assert again.trained_on.summary((1,)) == detector.trained_on.summary((1,))


def test_c_has_the_score_and_the_threshold(detector, rng, tmp_path, compiler):
    x = circles(rng, 8)
    assert_close(detector.compile()(x), detector(x), 1e-4)
    nl.export.to_c(detector, tmp_path / "net.c")
    stated = re.search(r"#define NET_THRESHOLD (\S+)f ", (tmp_path / "net.h").read_text())
    assert float(stated[1]) == detector.trained_on.threshold


def test_a_detector_runs_on_a_gpu(detector, device, rng):
    x = circles(rng, 4)
    assert_close(detector.to(device)(x), detector(x), 1e-4)

"""The encoding of raw rows and the ensemble, in every form that a model takes."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact.inputs import fills_gaps
from nplayers.layers import DenseEnsemble, TableEncoder, training_step
from nplayers.layers.screening import screen
from tests.support import c_programs
from tests.support.onnx_runtime import in_onnx_runtime

NAN = np.nan


def rows(rng, count=400):
    """A category, a large offset, a heavy tail with gaps, a constant, a category, and no values."""
    x = np.full((count, 6), NAN, np.float32)
    x[:, 0], x[:, 4] = rng.integers(3, size=count), rng.integers(40, size=count)
    x[:, 1] = 1e7 + rng.integers(-3, 4, count)
    x[:, 2], x[:, 3] = np.where(rng.random(count) < 0.1, NAN, rng.standard_cauchy(count)), 0.2
    return x


def shaken(x, rng):
    """A model that is set from `x`, and in which every weight counts."""
    encoder = TableEncoder(6, 3, 8, 64)
    encoder.adapt(x, x[:, 0] + (x[:, 2] > 1), categorical=[0, 4])
    model = nl.Sequential(encoder, DenseEnsemble(18, 2, width=8, members=3))
    for each in model.parameters():
        each.data = rng.normal(size=each.shape).astype(np.float32)
    return model.eval()


def odd_rows(x):
    odd = x[:12].copy()
    odd[0], odd[1, 1], odd[2, 3], odd[3, 2], odd[4, 5] = NAN, NAN, NAN, -1e30, 7
    odd[5:10] = x[0]
    odd[5:10, 0] = NAN, 3, -1, 0.5, 1e12
    return odd


def test_every_form_gives_the_same_answer_for_gaps_and_unseen_categories(rng, tmp_path):
    model, odd = shaken(x := rows(rng), rng), odd_rows(x)
    expected = model(odd).numpy()
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(expected[6:10], expected[[5] * 4], rtol=1e-6)
    assert not np.allclose(expected[5], model(x[:1]).numpy())

    nl.save_checkpoint(tmp_path / "checkpoint.h5", model, input_shape=(6,))
    loaded = nl.load_checkpoint(tmp_path / "checkpoint.h5")
    np.testing.assert_array_equal(loaded(odd).numpy(), expected)
    nl.fold(loaded, (6,), check=x[:32]).save(tmp_path / "model.h5")
    program = nl.load(tmp_path / "model.h5")
    assert "fallback" not in program.report
    assert fills_gaps(program.graph, odd)
    c_programs.assert_close(program(odd), expected)
    c_programs.assert_close(in_onnx_runtime(program, odd, tmp_path), expected)
    c_programs.need("gcc")
    c_programs.assert_close(program.compile()(odd), expected)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_match_finite_differences(training, rng):
    model = shaken(x := rows(rng), rng).to(dtype=np.float64).train(training)
    inputs, upstream = nl.Parameter(x[:7].astype(np.float64)), rng.normal(size=(7, 2))

    def loss():
        with training_step(0, 0):
            return (model(inputs) * upstream).sum()

    loss().backward()
    for each in (inputs, *model.parameters()):
        start, direction = each.data, 1e-6 * rng.normal(size=each.shape)
        if each is inputs:
            direction[:, [0, 1, 4]] = 0
        values = []
        for each.data in start + direction, start - direction, start:
            values.append(loss().item())
        assert (each.grad * direction).sum() == pytest.approx((values[0] - values[1]) / 2, rel=1e-4)


def test_a_share_of_a_batch_trains_as_it_does_in_the_whole(rng):
    model = shaken(x := rows(rng), rng).train()
    with training_step(1, 2):
        whole = model(x[:11]).numpy()
    for start, stop in (0, 5), (5, 11), (11, 11):
        with training_step(1, 2, start, 11):
            np.testing.assert_allclose(model(x[start:stop]).numpy(), whole[start:stop], rtol=1e-4)


def test_a_sample_trains_one_member_and_is_scored_by_their_mean(rng):
    ensemble, x = DenseEnsemble(3, 1, width=5, depth=1, members=3), rng.normal(size=(1, 3))
    first, inner, second, outer = (each.numpy() for each in ensemble.parameters())
    each = (np.maximum(x @ first + inner, 0) @ second + outer).ravel()
    dealt = ensemble(x.repeat(3, axis=0)).numpy().ravel()
    np.testing.assert_allclose(np.sort(dealt), np.sort(each), atol=1e-6)
    assert len({ensemble(x).item() for _ in range(30)}) == 3
    assert ensemble.eval()(x).item() == pytest.approx(each.mean(), abs=1e-6)


def test_the_most_frequent_of_thousands_of_categories_are_kept(rng):
    x = np.concatenate([np.arange(5000).repeat(2), np.arange(4990, 5000)])[:, None]
    encoder = TableEncoder(1, categories=10).eval()
    encoder.adapt(x, categorical=[0])
    vectors = encoder(np.arange(5000.0)[:, None]).numpy()
    assert np.flatnonzero(vectors.any(axis=1)).tolist() == list(range(4990, 5000))
    stored = sum(a.size for stage in nl.fold(encoder, (1,)).stages for a in stage.arrays())
    assert stored < 200


@pytest.mark.parametrize("count", [2, 5, 40, 1000])
def test_no_single_value_is_kept(count, rng):
    x, encoder = rng.normal(size=(count, 3)).astype(np.float32), TableEncoder(3)
    encoder.adapt(x)
    centers, slopes = encoder.centers.numpy(), encoder.slopes.numpy()
    ends = centers[slopes > 0] + np.array([[-1], [0], [1]], np.float32) / slopes[slopes > 0]
    assert np.isin(x, [*ends.ravel(), *encoder.fill.numpy()]).sum() == 0


def test_screening_finds_the_columns_the_threshold_and_the_noise(rng):
    codes = rng.integers(20, size=(2000, 12))
    codes[:, 11] = rng.integers(700, size=2000)
    y = 2.0 * (codes[:, 3] > 6) * (codes[:, 5] % 2) + 0.3 * rng.normal(size=2000)
    found = screen(codes, 20, [5, 11], y)
    assert found.columns[[3, 5]].min() > 2 * np.delete(found.columns, [3, 5]).max()
    assert found.cuts[3].argmax() == 6
    assert found.noise == pytest.approx(0.3 / y.std(), rel=0.25)


def test_each_device_gives_the_same_outputs_and_gradients(rng, device):
    model, results = shaken(x := rows(rng), rng).train(), []
    for place in "cpu", device:
        model.to(place).zero_grad()
        with training_step(0, 0):
            (y := model(odd_rows(x))).sum().backward()
        results.append([y.numpy(), *(nl.Tensor(p.grad).numpy() for p in model.parameters())])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)

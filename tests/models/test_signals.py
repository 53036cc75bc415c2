import numpy as np
import pytest

import nplayers as nl
from nplayers.models import build


@pytest.mark.parametrize("name", ["cnn-1d", "mlp"])
@pytest.mark.parametrize("shape", [(3,), (40,), (1, 3), (6, 17), (2, 259), (1, 3000)])
def test_any_length_trains_folds_and_reopens(name, shape, rng, tmp_path):
    inputs, labels = rng.normal(size=(8, *shape)).astype(np.float32), np.arange(8) % 2
    model = build(name, 2, shape)
    nl.fit(model, (inputs, labels), epochs=1, checkpoint=tmp_path / "c.h5", progress=False)
    program = nl.fold(nl.load_checkpoint(tmp_path / "c.h5"), shape)
    np.testing.assert_allclose(program(inputs), model(nl.Tensor(inputs)).numpy(), atol=1e-4)


def test_cnn_1d_starts_from_standardised_differences(rng):
    signals = np.cumsum(rng.normal(size=(16, 1, 30)), axis=2) / 100 + rng.normal(size=(16, 1, 1))
    model = build("cnn-1d", 2, (1, 30))
    nl.fit(model, (signals, np.arange(16) % 2), epochs=3, progress=False)
    parts = [signals[..., 1:-1], np.diff(signals)[..., 1:], np.diff(signals, 2)]
    expected = np.concatenate([(part - part.mean()) / part.std(ddof=1) for part in parts], axis=1)
    found = model[1](model[0](nl.Tensor(signals.astype(np.float32))))
    np.testing.assert_allclose(found.numpy(), expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(2,), (3, 8, 8)])
def test_cnn_1d_says_what_it_takes(shape):
    with pytest.raises(ValueError, match="takes signals"):
        build("cnn-1d", 2, shape)

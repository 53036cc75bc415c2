"""The C kernels for sound against NumPy, on random sizes. `.ci/check_c` runs these sanitized."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.kernels.sound import Changes, augment
from tests.support.checks import assert_close
from tests.support.random_layers import seeded

pytestmark = pytest.mark.usefixtures("each_width")


@pytest.mark.parametrize("seed", range(30))
def test_spectrograms(both, seed):
    rng = seeded(seed)
    n_fft = int(rng.integers(2, 130))
    options = {
        "n_fft": n_fft,
        "win_length": int(rng.integers(2, n_fft + 1)),
        "hop_length": int(rng.integers(1, 2 * n_fft)),
        "power": int(rng.integers(1, 3)),
        "center": bool(rng.integers(2)),
        "pad_mode": str(rng.choice(["reflect", "constant"])),
    }
    layer = nl.LogMel(n_mels=9, eps=0.1, **options) if seed % 2 else nl.Spectrogram(**options)
    least = n_fft // 2 + 1 if layer.center else n_fft
    for steps in (least, least + int(rng.integers(900))):
        x = rng.standard_normal((3, 2, steps), np.float32)
        assert_close(*both(lambda x=x: layer(x).data), 1e-5)


@pytest.mark.parametrize("steps", [1, 2, 15, 16, 333])
def test_the_largest_changes_to_a_sound(both, rng, steps):
    x, limits = rng.standard_normal((40, 2, steps), np.float32), Changes(1, 1, 6, 1, 1)
    x[::2, 0, steps // 2 :] = x[::3, 1, steps // 3 :] = 0
    assert_close(*both(lambda: augment(x, limits, 2**31, np.uint32([1, 2]))), 1e-6)

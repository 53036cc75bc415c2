"""Each random change to a sound is the stated one, on every engine and in every process."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.layers import training_step
from tests.support.checks import assert_close

NONE = dict.fromkeys(["shift", "speed", "volume", "tone", "noise"], 0)


def changed(sound, **limits):
    """400 versions of one sound."""
    batch = np.tile(np.float32(sound), (400, 1, 1))
    with training_step(0, 0):
        return nl.SoundAugmentation(**NONE | limits)(batch).data[:, 0]


def assert_spans(values, low, high, usual):
    """A quarter are the usual value, and the rest reach from `low` to `high`."""
    np.testing.assert_allclose([values.min(), values.max()], [low, high], atol=(high - low) / 30)
    assert np.isclose(values, usual, atol=(high - low) / 500).mean() == pytest.approx(
        0.25, abs=0.07
    )


def test_limits_of_0_and_evaluation_change_nothing(rng, each_engine):
    x = rng.standard_normal((3, 2, 50), np.float32)
    np.testing.assert_array_equal(nl.SoundAugmentation(**NONE)(x).data, x)
    np.testing.assert_array_equal(nl.SoundAugmentation().eval()(x).data, x)
    assert not nl.fold(nl.SoundAugmentation(), (2, 50)).stages


def test_a_sound_moves_anywhere_in_its_padding(each_engine):
    sound = np.r_[1:101, np.zeros(200)]
    moved = changed(sound, shift=0.2)
    delays = (moved == 50).argmax(axis=1) - 49
    assert_spans(delays, -20, 220, 0)
    expected = [np.pad(sound, 300)[300 - delay :][:300] for delay in delays]
    np.testing.assert_array_equal(moved, expected)


def test_speed(each_engine):
    rates = changed(np.arange(300), speed=0.3)[:, 100] / 100
    assert_spans(np.log(rates), -0.3, 0.3, 0)


def test_volume(each_engine):
    assert_spans(20 * np.log10(changed([1, 1, 1], volume=12)[:, 1]), -12, 12, 0)


def test_tone(each_engine):
    echoes = changed([0, 1, 0, 0], tone=0.5)
    assert_spans(echoes[:, 2] / echoes[:, 1], -0.5, 0.5, 0)
    np.testing.assert_allclose((echoes**2).sum(axis=1), 1, 1e-6)


def test_noise_follows_the_level_of_the_sound_and_fills_its_padding(each_engine):
    levels = changed(np.r_[np.full(100, 0.01), np.zeros(2000)], noise=0.1)[:, 100:].std(axis=1)
    assert (levels == 0).mean() == pytest.approx(0.25, abs=0.07)
    decibels = 20 * np.log10(levels[levels > 0] / 0.01)
    np.testing.assert_allclose([decibels.min(), decibels.max()], [-60, -20], atol=1)
    assert not changed(np.zeros(9), noise=1).any()


def test_devices_and_processes_agree(rng, device, each_engine):
    x, layer = rng.standard_normal((40, 2, 99), np.float32), nl.SoundAugmentation()
    x[::2, :, 50:] = 0
    with training_step(1, 2):
        whole = layer(x).data
    with training_step(1, 2, offset=15, total=40):
        share = layer(to_device(x[15:], device))
    assert (share.dtype, share.device) == (np.float32, device)
    assert_close(share.data, whole[15:], 1e-6)


def test_what_is_refused():
    with pytest.raises(ValueError, match="shift must be from 0 to 1, not 800"):
        nl.SoundAugmentation(shift=800)
    with pytest.raises(ValueError, match=r"expects \(N, C, L\)"):
        nl.SoundAugmentation()(np.ones((2, 9)))
    with pytest.raises(ValueError, match="put it before every layer that learns"):
        nl.Sequential(nl.Conv1d(1, 1, 1), nl.SoundAugmentation())(
            np.ones((2, 1, 9))
        ).sum().backward()

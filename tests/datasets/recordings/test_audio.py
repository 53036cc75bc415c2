"""The reader `audio`: from WAV files to samples, in training and for a trained model."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from nplayers.datasets import balanced_split, describe, detect, load
from nplayers.datasets.recordings.audio import Audio, loudest
from tests.support.recordings import as_int16, save_wav, tone
from tests.support.tables import samples, trained_on

PITCHES = {"high": 1500, "low": 300}


def clips(folder, pattern="{label}/{n}.wav", seconds=0.25):
    for label, hertz in PITCHES.items():
        for n in range(5):
            save_wav(folder / pattern.format(label=label, n=n), tone(hertz + 8 * n, seconds))
    return folder


def pitches(data):
    rate = data.preprocessing["audio"]["sample_rate"]
    spectra = np.abs(np.fft.rfft(data.images[:, 0]))
    return spectra.argmax(axis=1) * rate / data.sample_shape[1]


def assert_labelled(data):
    expected = [PITCHES[data.classes[label]] for label in data.labels]
    np.testing.assert_allclose(pitches(data), expected, atol=50)


@pytest.mark.parametrize(
    "pattern", ["{label}/{n}.WAV", "training/{label}.a{n}.wav", "{label}_{n}.wav"]
)
def test_clips_are_padded_with_silence_to_their_usual_length(pattern, tmp_path):
    assert detect(clips(tmp_path, pattern)) == "audio"
    data = load("audio", tmp_path, "all")
    assert (len(data), data.sample_shape, data.dtype) == (10, (1, 2400), np.float32)
    np.testing.assert_array_equal(data.images[0, 0, :2000], as_int16(tone(1500, 0.25)) / 32768)
    assert not data.images[:, :, 2000:].any()
    assert_labelled(data)


def test_mixed_rates_become_the_lowest_or_the_one_asked_for(tmp_path):
    save_wav(clips(tmp_path) / "low/5.wav", np.c_[(tone(300, 0.25, 44100),) * 2], 44100)
    for options, steps in [({}, 2400), ({"sample_rate": 16000, "duration": 0.2}, 3200)]:
        data = load("audio", tmp_path, "all", **options)
        assert data.sample_shape == (1, steps)
        assert_labelled(data)
    assert "11 resampled" in describe({"all": data})
    with pytest.raises(ValueError, match=r"takes 0\.2 s at 16000 Hz"):
        load("audio", tmp_path, like=data, sample_rate=8000)


@pytest.mark.parametrize("option", [{"sample_rate": 16}, {"duration": 0.0}, {"duration": 1000.0}])
def test_a_rate_or_a_duration_in_another_unit_is_refused(option, tmp_path):
    with pytest.raises(ValueError, match=r"is in (Hz|seconds)"):
        load("audio", clips(tmp_path), **option)


def test_the_loudest_stretch_does_not_depend_on_the_blocks(rng):
    sound = (as_int16(rng.normal(0, 0.1, 3000)) / 32768).astype(np.float32)
    start = np.square(sliding_window_view(sound, 200), dtype=float).sum(axis=1).argmax()
    for blocks in (1, 7, 100):
        place, found = loudest(np.array_split(sound, blocks), 200)
        assert (place, found.tolist()) == (start, sound[start : start + 200].tolist())


@pytest.mark.parametrize(
    ("hop", "starts"), [(30, [0, 30, 60, 63]), (21, [0, 21, 42, 63]), (50, [0, 50])]
)
def test_windows_reach_the_end_whatever_the_blocks(hop, starts):
    for blocks in (1, 4, 50):
        found = list(Audio(8000, 40, hop=hop).samples(np.array_split(np.arange(103.0), blocks)))
        assert [(s, w.tolist()) for s, w in found] == [(s, [*range(s, s + 40)]) for s in starts]


def test_a_word_amid_silence_gives_the_sample_that_it_gives_alone(tmp_path):
    data = load("audio", clips(tmp_path / "data"), "all")
    word = tone(300, 0.25)[1:]
    alone, _ = samples(save_wav(tmp_path / "a.wav", word), data)
    amid = np.concatenate([np.zeros(9000), word, np.zeros(5000)])
    np.testing.assert_array_equal(samples(save_wav(tmp_path / "b.wav", amid), data)[0], alone)
    save_wav(tmp_path / "new/low/b.wav", amid)
    found = load("audio", tmp_path / "new", "all", like=trained_on(data))
    np.testing.assert_array_equal(found.images, alone)
    with pytest.raises(ValueError, match=r"c\.wav lasts 0\.1 s, and is too short.*0\.25 s"):
        samples(save_wav(tmp_path / "c.wav", tone(300, 0.1)), data)


def test_one_long_file_per_class_is_tested_on_its_end(tmp_path):
    for label, hertz in PITCHES.items():
        save_wav(tmp_path / f"{label}.wav", tone(hertz, 20) * np.linspace(0.1, 1, 160_000))
    train, test = (load("audio", tmp_path, split) for split in ("train", "test"))
    assert (test.sample_shape, test.preprocessing["audio"]["hop"]) == ((1, 8000), 4000)
    assert set(test.labels) == {0, 1}
    assert train.images.max() < test.images[:, 0, :100].max(axis=1).min() + 0.001
    assert_labelled(train)


def test_a_long_recording_of_noise_beside_clips_is_cut_into_windows(tmp_path, rng):
    save_wav(clips(tmp_path) / "noise/room.wav", rng.normal(0, 0.01, 80_000))
    train, test = (load("audio", tmp_path, split) for split in ("train", "test"))
    assert train.preprocessing["audio"]["hop"] is None
    for part in (test, *balanced_split(train, 0.2)):
        assert set(part.labels) == {0, 1, 2}
    again = load("audio", tmp_path, "test", like=trained_on(train))
    np.testing.assert_array_equal(again.images, test.images)


def test_a_table_gives_the_labels_the_splits_and_the_speakers(tmp_path):
    clips(tmp_path / "recordings", "{label}-{n}.wav")
    for path in list((tmp_path / "recordings").iterdir()):
        save_wav(path.with_stem(path.stem + "b"), tone(PITCHES[path.stem[:-2]], 0.2))
    rows = [
        f"{label}-{n}{take}.wav,{label},p{n},{split}\n"
        for label in PITCHES
        for n in range(5)
        for take, split in (("", "train"), ("b", "test"))
    ]
    (tmp_path / "labels.csv").write_text("file,label,speaker,split\n" + "".join(rows))
    train = load("audio", tmp_path)
    assert (len(train), train.groups) == (10, None)
    assert "--split-by speaker scores new ones" in describe({"train": train})
    train, test = (load("audio", tmp_path, s, split_by="speaker") for s in ("train", "test"))
    assert (len(train), len(test), set(train.groups) & set(test.groups)) == (16, 4, set())
    assert_labelled(train)


@pytest.mark.parametrize("name", ["cut.wav", "phone.m4a"])
def test_a_bad_file_stops_the_reading_unless_it_may_be_skipped(name, tmp_path):
    whole = (clips(tmp_path) / "low/0.wav").read_bytes()
    (tmp_path / "low" / name).write_bytes(whole[:999] if name == "cut.wav" else b"....ftypM4A ")
    with pytest.raises(ValueError, match=f"{name} is .*--skip-unreadable"):
        load("audio", tmp_path)
    with pytest.warns(UserWarning, match=f"skipped 1 of 11 recordings.*{name}"):
        assert_labelled(load("audio", tmp_path, "all", skip_unreadable=True))


def test_a_changed_file_is_decoded_again(tmp_path):
    load("audio", clips(tmp_path))
    save_wav(tmp_path / "high/0.wav", tone(1000, 0.25))
    assert pitches(load("audio", tmp_path, "all"))[0] == pytest.approx(1000, abs=5)

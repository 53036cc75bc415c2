"""WAV files as programs and recorders write them."""

import tracemalloc

import numpy as np
import pytest
from scipy.io import wavfile
from scipy.signal import resample_poly

from nplayers.datasets.recordings import wav
from nplayers.datasets.recordings.audio import loudest
from nplayers.datasets.recordings.wav import Wav
from tests.support.recordings import as_int16, chunk, save_wav, tone, wav_bytes

SOUND = tone(440, 0.1)
SAMPLES = as_int16(SOUND)


def read(path, rate=8000):
    file = Wav.open(str(path))
    sound = np.concatenate(list(file.blocks(rate)))
    assert (sound.dtype, len(sound)) == (np.float32, file.steps(rate))
    return sound


@pytest.mark.parametrize(
    ("samples", "step"),
    [
        (np.rint(SOUND * 128 + 128).astype(np.uint8), 2**-8),
        (SAMPLES, 2**-16),
        (np.rint(SOUND * 2**31).astype(np.int32), 1e-7),
        (SOUND.astype(np.float32), 1e-7),
        (SOUND, 1e-7),
        (np.c_[1.5 * SOUND, 0.5 * SOUND], 1e-7),
    ],
)
def test_every_width_has_one_scale_and_channels_are_averaged(samples, step, tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, samples)
    np.testing.assert_allclose(read(tmp_path / "a.wav"), SOUND, atol=step)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize(
    ("form", "endian"), [("WAV", "FILE"), ("WAV", "BIG"), ("WAVEX", "FILE"), ("RF64", "FILE")]
)
def test_files_read_as_libsndfile_reads_them(form, endian, subtype, tmp_path, rng):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(tmp_path / "a", rng.uniform(-1, 1, (333, 3)), 8000, subtype, endian, form)
    expected = soundfile.read(tmp_path / "a")[0].mean(axis=1)
    np.testing.assert_allclose(read(tmp_path / "a"), expected, atol=2e-7)


@pytest.mark.parametrize(
    "layout",
    [
        {"before": chunk(b"bext", bytes(603)) + chunk(b"JUNK", b"data")},
        {"after": chunk(b"LIST", b"INFOabc") + b"TAG, which no chunk holds"},
        {"riff_size": 0, "data_size": 0},
        {"riff_size": 36, "data_size": 0},
        {"riff_size": 0xFFFFFFFF, "data_size": 0xFFFFFFFF},
        {"riff_size": 0x7FFFF024, "data_size": 0x7FFFF000},
        {"riff_size": 0x80000024, "data_size": 0x80000000},
        {"riff_size": 2 * len(SAMPLES)},
    ],
)
def test_other_chunks_and_the_sizes_of_a_stream(layout, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav_bytes(SAMPLES, **layout))
    np.testing.assert_array_equal(read(tmp_path / "a.wav"), SAMPLES / 32768)


@pytest.mark.parametrize("rates", [(44100, 16000), (48000, 8000), (8000, 16000), (11025, 16000)])
def test_blocks_are_resampled_as_the_whole_is(rates, tmp_path, monkeypatch, rng):
    monkeypatch.setattr(wav, "_BLOCK", 1000)
    sound = as_int16(rng.uniform(-0.3, 0.3, 7001)) / 32768
    found = read(save_wav(tmp_path / "a.wav", sound, rates[0]), rates[1])
    np.testing.assert_allclose(found, resample_poly(sound, rates[1], rates[0]), atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (wav_bytes(SAMPLES[:0]), "is empty"),
        (wav_bytes(SAMPLES[:0], after=chunk(b"LIST", bytes(40))), "is empty"),
        (wav_bytes(SAMPLES)[:-2], "is cut off: it has 1,598 of its 1,600 bytes"),
        (wav_bytes(SAMPLES)[:30], "is cut off"),
        (wav_bytes(SAMPLES)[:6], "is cut off"),
        (b"ID3\3" + bytes(100), "is not a WAV file.*sox"),
        (wav_bytes(SAMPLES).replace(b"\x10\0\0\0\1", b"\x10\0\0\0\x55", 1), "is not read.*sox"),
        (wav_bytes(SAMPLES).replace(b"\x40\x1f", b"\0\0", 1), "is damaged"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.wav {message}"):
        read(tmp_path / "bad.wav")


@pytest.mark.parametrize("peak", [20_000, np.nan])
def test_floats_that_are_no_sound_are_refused(peak, tmp_path):
    wavfile.write(tmp_path / "bad.wav", 8000, np.array([0, peak], np.float32))
    with pytest.raises(ValueError, match=r"bad\.wav.*from -1 to 1"):
        read(tmp_path / "bad.wav")


def test_memory_does_not_grow_with_the_length(tmp_path, monkeypatch):
    monkeypatch.setattr(wav, "_BLOCK", 4000)
    path = save_wav(tmp_path / "a.wav", tone(440, 60, 16000), 16000)
    tracemalloc.start()
    loudest(Wav.open(str(path)).blocks(8000), 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4

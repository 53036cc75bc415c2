"""Small sensor logs and sounds, written as files."""

import struct

import numpy as np
from scipy.io import wavfile

from tests.support.tables import lines


def save_log(path, columns):
    """A CSV file of named columns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(lines([columns, *zip(*columns.values(), strict=True)]), "utf-8")
    return path


def save_numbered(folder, names, rows=20):
    """A log for each name, whose channel `a` is the name's place, and `b` the row."""
    for number, name in enumerate(names.split() if isinstance(names, str) else names):
        count = rows[number] if isinstance(rows, list) else rows
        steps = np.arange(count)
        save_log(folder / name, {"time": 10 * steps, "a": [number + 0.5] * count, "b": steps + 0.5})
    return folder


def origins(data):
    """For each sample of `save_numbered`, the place of its file."""
    return data.images[:, 0, 0].astype(int).tolist()


def tone(hertz, seconds, rate=8000, gain=0.5):
    return gain * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def as_int16(sound):
    return np.rint(np.asarray(sound) * 32768).astype(np.int16)


def save_wav(path, sound, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    wavfile.write(path, rate, as_int16(sound))
    return path


def chunk(name, content, size=None):
    stated = struct.pack("<I", len(content) if size is None else size)
    return name + stated + content + bytes(len(content) % 2)


def wav_bytes(samples, before=b"", after=b"", riff_size=None, data_size=None):
    """A 16-bit file at 8 kHz, with other chunks around its samples, or other sizes stated."""
    form = chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, 8000, 16000, 2, 16))
    data = chunk(b"data", samples.astype("<i2").tobytes(), data_size)
    return chunk(b"RIFF", b"WAVE" + form + before + data + after, riff_size)

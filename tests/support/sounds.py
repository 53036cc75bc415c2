"""Folders of WAV files with tones, for the tests of models of sound."""

import numpy as np
from scipy.io import wavfile


def write_tones(folder, pitches, rate=8000, count=12):
    """`count` noisy beeps of up to 0.2 s for each named pitch, in a folder per class."""
    rng = np.random.default_rng(0)
    for name, pitch in pitches.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            times = np.arange(int(rate * rng.uniform(0.14, 0.2))) / rate
            beep = np.sin(2 * np.pi * pitch * rng.uniform(0.99, 1.01) * times + rng.uniform(0, 6))
            sound = rng.uniform(2000, 20000) * (beep + rng.normal(0, 0.05, len(times)))
            wavfile.write(folder / name / f"{number}.wav", rate, sound.astype(np.int16))
    return folder

"""A WAV file as one channel of floats at a chosen rate, a block at a time."""

import io
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

# Numbers decoded at a time. More only hold more memory.
_BLOCK = 1 << 19
_MAX_RATE, _MAX_CHUNKS = 768_000, 1000
# A program that writes to a pipe cannot know the size, and states one this near to 2 or 4 GiB.
_STREAMED_MARGIN = 1 << 17
# Floats may pass 1 a little. Far beyond that, they are on the scale of integers.
_MAX_FLOAT = 16
# The steps on each side that `resample_poly` reads, at the lower of the two rates.
_FILTER_REACH = 10
_WAY_ON = "convert it to 16-bit WAV, as sox IN -b 16 -e signed OUT.wav does"

Sound = NDArray[np.float32]


class UnreadableSound(ValueError):
    """A file is not a whole WAV file that holds samples."""


@dataclass(frozen=True)
class Wav:
    """Where a file has its samples. SciPy decodes them, but can read only a whole file at once.

    Attributes:
        order: The byte order, as `struct` spells it.
        form: The content of the chunk that says how the samples are stored.
        start, frame_bytes: The place of the first frame, which has a sample of each channel.
    """

    path: str
    order: str
    form: bytes
    rate: int
    start: int
    frame_bytes: int
    frames: int

    @classmethod
    def open(cls, path: str) -> Self:
        """Read the header. A file that is cut off, empty or of another format is refused."""
        with open(path, "rb") as file:  # noqa: PTH123 (a Path would take longer than the reading)
            head, total = file.read(12), os.fstat(file.fileno()).st_size
            if not total:
                raise UnreadableSound(f"{path} is empty")
            if head[:4] not in (b"RIFF", b"RIFX", b"RF64") or head[8:] != b"WAVE"[: len(head[8:])]:
                raise UnreadableSound(f"{path} is not a WAV file, and is not read: {_WAY_ON}")
            order = ">" if head[:4] == b"RIFX" else "<"
            try:
                form, size = _find_data(file, order)
                channels, rate, _, frame_bytes = struct.unpack_from(f"{order}HIIH", form, 2)
            except struct.error:
                raise UnreadableSound(f"{path} is cut off or damaged in its header") from None
            start = file.tell()
        if not (0 < rate <= _MAX_RATE and 0 < channels <= frame_bytes):
            raise UnreadableSound(f"{path} is damaged: it states {channels} channels at {rate} Hz")
        is_closed = struct.unpack(f"{order}I", head[4:8])[0] + 8 == total
        is_unknown = min(abs(size - 2**31), abs(size - 2**32)) <= _STREAMED_MARGIN
        if (is_unknown and start + size > total) or not (size or is_closed):
            size = total - start
        if start + size > total:
            raise UnreadableSound(
                f"{path} is cut off: it has {total - start:,} of its {size:,} bytes of sound. Copy "
                "it again, or keep what is there with sox --ignore-length IN OUT.wav"
            )
        if size < frame_bytes:
            raise UnreadableSound(f"{path} is empty: it holds no sound")
        return cls(path, order, form, rate, start, frame_bytes, size // frame_bytes)

    def steps(self, rate: int) -> int:
        """The length at `rate`."""
        return -(-self.frames * rate // self.rate)

    def blocks(self, rate: int) -> Iterator[Sound]:
        """The mean of the channels, from -1 to 1, as `resample_poly` gives it for the whole."""
        shared = math.gcd(rate, self.rate)
        up, down = rate // shared, self.rate // shared
        size = down * max(1, _BLOCK // max(up, down * self.frame_bytes // 2))
        reach = down * math.ceil(_FILTER_REACH / min(up, down)) * (up != down)
        with open(self.path, "rb") as file:  # noqa: PTH123
            for start in range(0, self.frames, size):
                first = max(0, start - reach)
                sound = self._decoded(file, first, min(start + size + reach, self.frames))
                if up != down:
                    from scipy.signal import resample_poly

                    sound = resample_poly(sound, up, down)[(start - first) * up // down :]
                yield np.clip(sound[: size * up // down], -1, 1)

    def _decoded(self, file: BinaryIO, first: int, end: int) -> Sound:
        from scipy.io import wavfile

        file.seek(self.start + first * self.frame_bytes)
        data = file.read((end - first) * self.frame_bytes)
        body = b"WAVE" + self._chunk(b"fmt ", self.form) + self._chunk(b"data", data)
        try:
            whole = self._chunk(b"RIFX" if self.order == ">" else b"RIFF", body)
            samples = wavfile.read(io.BytesIO(whole))[1]
            return np.asarray(_as_sound(samples.reshape(end - first, -1)).mean(axis=1))
        except (ValueError, TypeError) as error:
            raise UnreadableSound(f"{self.path} is not read ({error}): {_WAY_ON}") from error

    def _chunk(self, name: bytes, content: bytes) -> bytes:
        size = struct.pack(f"{self.order}I", len(content))
        return name + size + content + bytes(len(content) % 2)


def _find_data(file: BinaryIO, order: str) -> tuple[bytes, int]:
    """Go on to the samples. Gives the format's chunk, and the size that is stated for them."""
    chunks: dict[bytes, bytes] = {}
    for _ in range(_MAX_CHUNKS):
        name, size = struct.unpack(f"{order}4sI", file.read(8))
        if name == b"data":
            if b"ds64" in chunks:  # RF64 has sizes of over 32 bits here.
                size = struct.unpack_from("<Q", chunks[b"ds64"], 8)[0]
            return chunks.get(b"fmt ", b""), size
        end = file.tell() + size + size % 2
        chunks[name] = file.read(min(size, 64))
        file.seek(end)
    raise struct.error


def array_blocks(samples: NDArray[np.generic], source: str) -> Iterator[Sound]:
    """`Wav.blocks` for one channel that is already an array."""
    try:
        if samples.dtype == np.int64:
            raise ValueError("int64 has no usual full scale: give int16, or floats from -1 to 1")
        for start in range(0, len(samples), _BLOCK):
            yield np.clip(_as_sound(samples[start : start + _BLOCK]), -1, 1)
    except ValueError as error:
        raise UnreadableSound(f"{source} is not read as sound: {error}") from error


def _as_sound(samples: NDArray[np.generic]) -> Sound:
    """Samples of any width as floats, on which full scale is 1."""
    sound, kind = samples.astype(np.float32), samples.dtype.kind
    if kind != "f":
        return np.asarray(sound / np.float32(2 ** (8 * samples.itemsize - 1)) - (kind == "u"))
    if not (peak := np.abs(sound).max(initial=0)) <= _MAX_FLOAT:
        raise ValueError(f"its floats reach {peak:g}, and those of sound are from -1 to 1")
    return sound

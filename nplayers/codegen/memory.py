"""Places in the workspace. Buffers share one if their lifetimes do not overlap."""

from collections.abc import Iterator, Sequence

import numpy as np

from nplayers.native.geometry import PANEL, round_up

from .schedule import Call
from .values import Buffer, Value


def buffers(call: Call) -> Iterator[Buffer]:
    """Those that a call reads or writes."""
    return (argument.buffer for argument in call.arguments if isinstance(argument, Value))


def place(calls: Sequence[Call]) -> tuple[dict[Buffer, int], int]:
    """Each working buffer's offset, and the size of the whole, in floats.

    The largest goes first, and each into the lowest gap that it fits.
    """
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, call in enumerate(calls):
        for buffer in buffers(call):
            if buffer.name is None and buffer.content is None:
                lives[buffer] = lives.get(buffer, (time,))[0], time
    offsets, placed = {}, np.zeros((len(lives), 4), np.int64)
    for count, buffer in enumerate(sorted(lives, key=lambda each: -each.size)):
        (born, dead), size, offset = lives[buffer], round_up(buffer.size, PANEL), 0
        others = placed[:count]
        for start, end in sorted(
            others[(others[:, 2] <= dead) & (others[:, 3] >= born), :2].tolist()
        ):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[buffer], placed[count] = offset, (offset, offset + size, born, dead)
    return offsets, int(placed[:, 1].max(initial=PANEL))

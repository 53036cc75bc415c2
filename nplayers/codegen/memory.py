"""Where each buffer lies in the workspace. Those that are never live together share memory."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from nplayers.native.geometry import PANEL, round_up

from .schedule import Buffer, Call, View

_ALIGNMENT = 4 * PANEL


def buffers_of(call: Call) -> Iterator[Buffer]:
    """Those that a call reads or writes."""
    return (argument.buffer for argument in call.arguments if isinstance(argument, View))


@dataclasses.dataclass(eq=False)
class _Life:
    """The bytes that a buffer holds, from one call to another."""

    size: int
    born: int
    dead: int


def place_buffers(
    calls: Sequence[Call], given: Buffer | None = None
) -> tuple[dict[Buffer, int], int]:
    """Each working buffer's offset, and the size of the whole, in bytes.

    `given` is one that the caller fills. The largest goes first, and each into the lowest gap that
    it fits. Where results trail their inputs, it may be better to start from the last.
    """
    lives = {given: _Life(given.bytes, -1, -1)} if given else {}
    for time, call in enumerate(calls):
        for buffer in buffers_of(call):
            if buffer.working:
                lives.setdefault(buffer, _Life(buffer.bytes, time, time)).dead = time

    # Buffers that overwrite one another form a chain, which has one offset.
    chains, leads = {life: [life] for life in lives.values()}, dict[tuple[_Life, _Life], int]()
    for time, call in enumerate(calls):
        if not (call.result and (made := lives.get(call.result.buffer))):
            continue
        old = call.overwrites and not call.overwrites.offset and lives.get(call.overwrites.buffer)
        if old and old.dead == time:
            chains[made] = chains[old]
            chains[made].append(made)
        elif call.trails and (read := lives.get(call.trails[0].buffer)) and read.dead == time:
            leads[read, made] = round_up(call.trails[1], _ALIGNMENT)

    distinct = [chain for life, chain in chains.items() if chain[0] is life]
    orders = [sorted(distinct, key=lambda chain: -max(life.size for life in chain))]
    if leads:  # Scratch memory lives for one call, and can fill the gaps.
        orders.append(sorted(distinct, key=lambda c: (c[0].born == c[-1].dead, -c[-1].dead)))
    starts, size = min((_place(order, leads) for order in orders), key=lambda found: found[1])
    return {buffer: starts[life] for buffer, life in lives.items()}, size


def _place(
    chains: Sequence[list[_Life]], leads: dict[tuple[_Life, _Life], int]
) -> tuple[dict[_Life, int], int]:
    """Each in turn at its lowest start. `leads[a, b]` lets a overlap b, from that far into it."""
    lives = [life for chain in chains for life in chain]
    starts, placed = dict[_Life, int](), np.zeros((len(lives), 4), np.int64)
    for chain in chains:
        start, others, barred = 0, placed[: len(starts)], []
        for life in chain:
            size = round_up(life.size, _ALIGNMENT)
            for at in np.flatnonzero((others[:, 2] <= life.dead) & (others[:, 3] >= life.born)):
                other, (first, end) = lives[int(at)], others[at, :2].tolist()
                below = min(leads.get((other, life), size), size)
                barred.append((first - below, min(first + leads.get((life, other), end), end)))
        for low, high in sorted(barred):
            if low >= start:
                break
            start = max(start, high)
        for life in chain:
            end = start + round_up(life.size, _ALIGNMENT)
            placed[len(starts)], starts[life] = (start, end, life.born, life.dead), start
    return starts, int(placed[:, 1].max(initial=_ALIGNMENT))

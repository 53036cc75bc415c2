"""What became of each ReSPro block, as a program's report records it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nplayers.autograd.backend import Shape
from nplayers.runtime import Block, Collapsed, Graph, Primitive, Reshape
from nplayers.runtime.graph import chain
from nplayers.runtime.primitive import Stages

from ..rewriting import map_branches

FORCING = "nplayers fold --strategy collapse"
_PLACES = {"numpy": "in NumPy", "c": "in C", "gpu": "on a GPU", "microcontroller": "in compact C"}


class Verdict(NamedTuple):
    """A block with its head on samples of `shape`, and the stage that replaced them, if any.

    `gain` is the layers' cost over that of M and Q. An `obstacle` is a reason besides their cost.
    """

    block: Block
    head: Stages
    shape: Shape
    collapsed: Primitive | None = None
    gain: float = 0.0
    obstacle: str = ""


def all_kept(graph: Graph, shape: Shape, strategy: str) -> list[Verdict]:
    """The verdicts of a strategy that collapses nothing, in the order that folding leaves them."""
    places = map_branches(graph, shape, lambda stages, _: stages).placed_inner(shape)
    why = f'the strategy is "{strategy}"'
    return [Verdict(each, (), at, obstacle=why) for each, at in places if isinstance(each, Block)]


def records(verdicts: Mapping[str, Sequence[Verdict]], own: str) -> list[dict[str, Any]]:
    """For each block, from each target's verdicts: its α, where it collapsed, and that in words."""
    found = []
    for place, verdict in enumerate(verdicts[own]):
        collapsed = [name for name, each in verdicts.items() if each[place].collapsed]
        note = f"block {place + 1} {_in_words(verdict, _PLACES[own])}"
        if others := [_PLACES[n] for n in verdicts if (n in collapsed) != (own in collapsed)]:
            what = "runs layer by layer" if verdict.collapsed else "collapses"
            note += f"; {' and '.join(others)} it {what}"
        found.append({"alphas": verdict.block.alphas(), "collapsed": collapsed, "note": note})
    return found


def _in_words(verdict: Verdict, place: str) -> str:
    block, head, shape, collapsed, gain, obstacle = verdict
    stages = chain([*block.inner(), *head]).walk(shape)
    linear = sum(not isinstance(stage, Reshape | Graph) for stage, _ in stages)
    layers = f"{_counted(len(block.weights), 'ReSPro')} and {_counted(linear, 'linear layer')}"
    if collapsed is None:
        why = obstacle or f"M and Q would take an estimated {1 / gain:.2g} times as long {place}"
        return f"of {layers} did not collapse, as {why}; {FORCING} forces it"
    before = chain([block, *head]).total_multiply_adds(shape)
    front = "" if isinstance(collapsed, Collapsed) else ", behind what removes an offset"
    return (
        f"collapsed from {layers} into M and Q{front}: {collapsed.total_multiply_adds(shape):,} "
        f"multiply-adds in place of {before:,}, and an estimated {float(f'{gain:.2g}'):g} times "
        f"the speed {place}"
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

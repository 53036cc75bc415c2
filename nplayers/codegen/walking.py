"""A graph's nodes as calls, in order. A padding that only convolutions read is left to them."""

import collections
from collections.abc import Sequence

from nplayers.runtime.convolution import Convolution
from nplayers.runtime.graph import Graph, Node
from nplayers.runtime.primitive import Stages
from nplayers.runtime.shaping import Pad
from nplayers.runtime.shaping_runtime import Transpose

from .primitives import convolution, emit
from .schedule import Schedule
from .values import Value


def emit_chain(stages: Stages, schedule: Schedule, x: Value) -> Value:
    """Add the calls of a chain, with the skips and graphs in it, and give its output."""
    nodes, values = _transposes_before_pads(Graph.of(stages).nodes), [x]
    readers = collections.defaultdict(list)
    for primitive, inputs in nodes:
        for value in inputs:
            readers[value].append(primitive)
    margins: dict[int, Pad] = {}
    for made, (primitive, inputs) in enumerate(nodes, 1):
        values[-1].buffer.shared |= len(readers[made - 1]) > 1
        given = [values[each] for each in inputs]
        if isinstance(primitive, Pad) and _only_pads_windows(primitive, readers[made]):
            margins[made] = primitive
            values.append(given[0])
        elif isinstance(primitive, Convolution) and inputs[0] in margins:
            values.append(convolution(primitive, schedule, given[0], margins[inputs[0]]))
        else:
            values.append(emit(primitive, schedule, *given))
    return values[-1]


def _transposes_before_pads(nodes: Sequence[Node]) -> list[Node]:
    """A transpose that alone reads a padding goes before it, so that a convolution meets that."""
    found, reads = list(nodes), collections.Counter(each for node in nodes for each in node.inputs)
    for place, (stage, inputs) in enumerate(nodes):
        pad, source = found[inputs[0] - 1]
        if (
            isinstance(stage, Transpose)
            and isinstance(pad, Pad)
            and inputs[0]
            and reads[inputs[0]] == 1
        ):
            before, after = (tuple(side[a] for a in stage.axes) for side in (pad.before, pad.after))
            found[inputs[0] - 1] = Node(stage, source)
            found[place] = Node(Pad(before, after, pad.value), inputs)
    return found


def _only_pads_windows(pad: Pad, readers: Stages) -> bool:
    """Whether its readers can pad for themselves: the kernels do so unevenly too."""
    convolved = readers and all(isinstance(each, Convolution) for each in readers)
    return bool(convolved) and not (pad.value or pad.before[0] or pad.after[0])

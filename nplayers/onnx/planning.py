"""Which of a file's nodes an output needs, in what order, and which of them we cannot run."""

import graphlib
from collections.abc import Iterator, Sequence
from typing import Any

from .constants import CONSTANT_ONLY
from .operators.table import OPERATORS
from .reading import OWN_DOMAINS, Source, branches

FIRST_OPSET, LAST_OPSET = 7, 29
"""The versions whose changes to the operators are heeded."""


def needed_nodes(graph: Any, outputs: Sequence[str]) -> list[Any]:
    """The nodes that `outputs` depend on, in the file's order if that can be run."""
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    before: dict[int, set[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (place := pending.pop()) not in before:
            before[place] = {makers[name] for name in reads(nodes[place]) if name in makers}
            pending += before[place]
    if all(max(earlier, default=-1) < place for place, earlier in before.items()):
        return [nodes[place] for place in sorted(before)]
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError:
        raise ValueError("its nodes form a cycle") from None


def reads(node: Any) -> Iterator[str]:
    """The names that a node reads, those in its branches included."""
    yield from filter(None, node.input)
    for branch in branches(node):
        yield from (each.name for each in branch.output)
        yield from (name for inner in branch.node for name in reads(inner))


def unsupported(source: Source, nodes: Sequence[Any], live: set[str]) -> Iterator[str]:
    """The operators that cannot be run. `live` gains the names that depend on the input."""
    for node in nodes:
        name, computed = node.op_type, not live.isdisjoint(node.input)
        if node.domain not in OWN_DOMAINS:
            yield f"{node.domain}.{name}"
        elif name not in OPERATORS and name not in CONSTANT_ONLY:
            yield name
        elif computed and name not in (*OPERATORS, "Shape", "Size"):
            yield f"{name} (but on constants)"
        elif not _version_is_known(source, name):
            yield f"{name} of opset {source.opset} (opsets {FIRST_OPSET} to {LAST_OPSET} are read)"
        for branch in branches(node):
            yield from unsupported(source, branch.node, live)
        shape_only = name in ("Shape", "Size") or (name == "CastLike" and node.input[0] not in live)
        if not shape_only and not live.isdisjoint(reads(node)):
            live.update(filter(None, node.output))


def _version_is_known(source: Source, name: str) -> bool:
    """Whether the operator has a meaning at the file's opset that it also has in our range."""
    defs = source.onnx.defs
    try:
        since = defs.get_schema(name, max(source.opset, FIRST_OPSET)).since_version
    except defs.SchemaError:
        return False
    return bool(since <= min(source.opset, LAST_OPSET))

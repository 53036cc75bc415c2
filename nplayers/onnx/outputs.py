"""Which of a file's values a model computes, and what the file says that they mean.

A classifier from scikit-learn gives a label, and probabilities in a dictionary. A model computes
those probabilities, and keeps the names, from which `predict` gives the label.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .reading import Budget, Source, needed_nodes, reads

_IDLE = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")
_LOOKUPS = ("ArrayFeatureExtractor", "Gather")
_LABEL_TASKS = {"ArgMax": "classification", "Binarizer": "multilabel"}


class Output(NamedTuple):
    """A value's name. `is_whole` says that it is the file's answer, and no part or inner value."""

    name: str
    is_whole: bool = False
    task: str | None = None
    classes: Sequence[str] = ()


def choose_output(source: Source, chosen: str | None, budget: Budget) -> Output:
    """The value named `chosen`, or else the only output that is neither a label nor a constant."""
    graph, names = source.graph, [each.name for each in source.graph.output]
    makers = {name: node for node in graph.node for name in node.output if name}
    if chosen is not None and chosen not in makers:
        raise ValueError(f"it computes no {chosen!r}; its output is {made_by(graph.node, names)}")
    labels = {name: found for name in names if (found := _decision(source, name, budget))}
    decided, entries = list(labels.values()), {each.name for each in source.inputs}
    others = [name for name in names if name not in labels]
    others = [name for name in others if entries & _sources(graph, name)] or others

    if label := _decision(source, chosen or (others or names)[0], budget):
        raise ValueError(
            f"{chosen or names[0]!r} is a label, and a model gives scores, of which predict makes "
            f"the label: choose them with --output {label.name}, or output= in Python"
        )
    whole = None
    if len(decided) == 1 and all(decided[0].name in _sources(graph, name) for name in others):
        # skl2onnx writes one output for each class if asked, and two for each of several labels.
        is_plain = len(others) == 1 and decided[0].task == "classification"
        whole = decided[0]._replace(name=others[0]) if is_plain else decided[0]
    elif len(others) == 1:
        is_regressor = source.producer == "skl2onnx" and len(names) == 1
        whole = Output(others[0], True, "regression" if is_regressor else None)

    if whole is None and chosen is None:
        raise ValueError(
            f"a model has one input and one output, and it has {len(others)} outputs, "
            f"{made_by(graph.node, others)}: choose one with --output, or output= in Python"
        )
    is_map = chosen is not None and makers[chosen].op_type == "ZipMap"
    if whole is None or not (chosen in (None, whole.name) or is_map):
        whole = next((each for each in decided if each.name == chosen), Output(str(chosen)))
    if (node := makers.get(whole.name)) is not None and node.op_type == "ZipMap":
        keys = next(iter(source.attributes(node).values()), ())
        return Output(node.input[0], whole.is_whole, "classification", _as_names(keys))
    return whole


def final_softmax(graph: Any, output: str) -> Any:
    """The softmax that makes `output`, if one does."""
    for node in reversed(needed_nodes(graph, [output])):
        if output in node.output:
            if node.op_type in ("Softmax", "LogSoftmax"):
                return node
            if node.op_type not in (*_IDLE, "QuantizeLinear", "DequantizeLinear"):
                break
            output = node.input[0]
    return None


def made_by(nodes: Sequence[Any], names: Sequence[str]) -> str:
    """Some values, each with the operator that makes it, for a message."""
    operators = {name: node.op_type for node in nodes for name in node.output}
    return ", ".join(f"{name!r} from {operators.get(name, 'no node')}" for name in names)


def _decision(source: Source, name: str, budget: Budget) -> Output | None:
    """If the value `name` is a label: the scores that decide it, and the names that it picks."""
    tables, classes = {each.name: each for each in source.graph.initializer}, list[str]()
    is_cast = False  # Bare, a Binarizer's zeros and ones are numbers like any others.
    for node in reversed(needed_nodes(source.graph, [name])):
        if name not in node.output:
            continue
        if node.op_type == "ArgMax" or (node.op_type == "Binarizer" and is_cast):
            return Output(node.input[0], True, _LABEL_TASKS[node.op_type], classes)
        if node.op_type in _LOOKUPS and node.input[0] in tables:
            if len(tables[node.input[0]].dims) != 1:
                break
            classes, name = _as_names(source.array(tables[node.input[0]], budget)), node.input[1]
        elif node.op_type in _IDLE:
            name, is_cast = node.input[0], is_cast or node.op_type == "Cast"
        else:
            break
    return None


def _sources(graph: Any, name: str) -> set[str]:
    """A value, and all that it is computed from."""
    return {name, *(read for node in needed_nodes(graph, [name]) for read in reads(node))}


def _as_names(labels: Any) -> list[str]:
    return [each.decode() if isinstance(each, bytes) else str(each) for each in labels]

"""From a model to a faster program."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo, kind_of_outputs, signature_of
from nplayers.artifact.precision import float32_agrees
from nplayers.autograd.backend import Shape
from nplayers.kernels import release_buffers
from nplayers.kernels.threads import serial_blas
from nplayers.layers import Module
from nplayers.layers.arguments import count
from nplayers.layers.module import check_one_input, graph_of
from nplayers.runtime import Affine, Block, Constant, Graph, ScaleShift
from nplayers.runtime.primitive import as_shape, host_float64
from nplayers.runtime.quantized import is_quantized

from .checking import FoldError, Reference, checked_lower
from .collapse.block import Collapse
from .collapse.strategy import Choices, collapse, keep_in_range
from .collapse.verdicts import all_kept, records
from .cost import GPU, MACHINES, NUMPY, Target, default_memory
from .rewriting import rewrite
from .rules import INT8_RULES, RULES
from .rules.channels import drop_dead_channels
from .rules.integers import unrounded, with_integers

STRATEGIES = ("auto", "collapse", "layers")


def fold(
    model: Module,
    input_shape: Sequence[int],
    *,
    strategy: str = "auto",
    tolerance: float = 1e-4,
    batch_size: int = 64,
    classes: Sequence[str] | None = None,
    preprocessing: dict[str, Any] | None = None,
    max_memory: int | None = None,
    check: Any = True,
) -> Program:
    """A snapshot of `model` in evaluation mode, as a program for samples of `input_shape`.

    The program has the model's type and device, and the model is left as it was.

    Args:
        strategy: "collapse" turns every ReSPro block into a matrix M and a quadratic form Q.
            "layers" runs blocks layer by layer. "auto" takes for each block whichever it
            estimates to be cheaper, and does so for each target: see `Program.tuned_for`. All
            three merge constants, branches and stacks first.
        tolerance: A bound on what is dropped from Q: its largest absolute row sum, over Q's.
            It also bounds what dead channels may carry. With 0 only exactly dead ones are dropped.
        batch_size: The batch that the program is tuned for. It runs any.
        classes, preprocessing: Stored in the artifact, for `nplayers predict`. By default they
            are those that the model was trained with.
        max_memory: The bytes that one collapse may take; by default half of the machine's.
        check: A batch of real samples, on which the program must give the model's outputs. By
            default they are those that `fit` kept, or else synthetic. A program that differs is
            folded again with "layers", then with nothing merged, and then `FoldError` is raised.
            Each `lower` of your own is also compared with its `forward`, and one that differs
            raises `LoweringError`. False compares nothing.
    """
    if strategy not in STRATEGIES:
        raise ValueError(f"unknown strategy {strategy!r}: choose from {', '.join(STRATEGIES)}")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, not {tolerance}")
    check_one_input(model)
    shape, batch_size = as_shape(input_shape, "input_shape"), count(batch_size, "batch_size")
    memory = default_memory() if max_memory is None else max_memory
    target = Target(model.dtype, model.device, batch_size, float(tolerance), memory)

    lowered = graph_of(model, shape) if check is False else checked_lower(model, shape)
    lowered = lowered.map_arrays(lambda a: host_float64(a) if a.dtype.kind == "f" else a)
    if is_quantized(lowered, shape):
        if target.dtype != np.float32:
            raise ValueError('a quantized program is float32: fold model.to(dtype="float32")')
        target = target._replace(device="cpu")
    report: dict[str, Any] = {
        "strategy": strategy,
        "tolerance": target.tolerance,
        "batch_size": batch_size,
        "multiply_adds": lowered.total_multiply_adds(shape),
    }
    info = _describe(model, lowered, shape, classes, preprocessing)
    try:
        _check_weights(lowered, shape)
        info.check_names(lowered.output_shape(shape))  # Before a collapse, which may take minutes.
        attempts = _attempts(lowered, shape, target, strategy)
        first = next(attempts)  # A collapse that cannot fit is refused before any sample is run.
        reference = None if check is False else Reference.for_fold(model, shape, check, lowered)
        report["checked_on"] = None if reference is None else f"{reference.kind} samples"
        for name, graphs, fired, blocks in itertools.chain([first], attempts):
            report |= {"strategy": name, "rules": dict(fired)}
            report |= {"blocks": blocks} if blocks else {}
            names, recorded = info.classes or None, report | {"trained_on": info.to_json()}
            forms = {key: graph for key, graph in graphs.items() if graph is not graphs["numpy"]}
            program = Program(
                graphs["numpy"], shape, target.dtype, names, None, recorded, target.device, forms
            )
            if reference is None:
                return program
            tuned = {graph: program.tuned_for(key) for key, graph in graphs.items()}
            if fault := next(filter(None, map(reference.fault, tuned.values())), None):
                reason = f"it differed from the model on {report['checked_on']}"
            elif name == "auto" and any(reference.leaves_doubt(p, lowered) for p in tuned.values()):
                reason = "only real samples could vouch for a collapsed block on inputs this large"
            else:
                if reference.kind == "real" and target.dtype == np.float64:
                    agree = (float32_agrees(graph, reference.x) for graph in tuned)
                    program.report["float32_agrees"] = all(agree)
                return program
            report.setdefault("fallback", f'the strategy "{strategy}" was given up, as {reason}')
        raise FoldError(
            f"{fault} on {report['checked_on']}, even with no layer merged. If it computes partly "
            "in float64, fold model.to(dtype='float64'); if these samples do not suit it, pass "
            "others as check=; and if tracing misreads its forward, give that layer a lower()"
        )
    finally:
        release_buffers()


class _Attempt(NamedTuple):
    """A strategy's graph for each target, the rules that fired, and its record of the blocks."""

    strategy: str
    graphs: dict[str, Graph]
    fired: Counter[str]
    blocks: list[dict[str, Any]]


def _attempts(lowered: Graph, shape: Shape, target: Target, strategy: str) -> Iterator[_Attempt]:
    """Each strategy's attempt, from that asked for to the safest."""
    quantized = is_quantized(lowered, shape)
    rules = INT8_RULES if quantized else RULES
    with serial_blas:
        merged = rewrite(lowered, shape, rules, merges := Counter[str]())
        merged = drop_dead_channels(merged, shape, target.tolerance, merges)
    has_blocks = any(isinstance(node.primitive, Block) for node in merged.nodes)

    def finished(graph: Graph, fired: Counter[str]) -> Graph:
        graph = rewrite(keep_in_range(graph, shape), shape, rules, fired)
        return with_integers(graph, shape, fired) if quantized else graph

    def uncollapsed(name: str, given: Graph, graph: Graph, fired: Counter[str]) -> _Attempt:
        verdicts = {"numpy": all_kept(given, shape, name) if has_blocks else []}
        return _Attempt(name, {"numpy": graph}, fired, records(verdicts, "numpy"))

    def collapsed() -> _Attempt:
        # Without a block, one form serves all machines.
        own = GPU if has_blocks and target.device != "cpu" else NUMPY
        graphs, verdicts, counts, options = {}, {}, {}, dict[Hashable, Collapse]()
        distinct: dict[Hashable, Graph] = {}
        for machine in dict.fromkeys([own, *(MACHINES if has_blocks else ())]):
            choices, fired = Choices(machine, options), merges.copy()
            graph = collapse(merged, shape, target, strategy == "collapse", fired, choices)
            if (key := tuple(choices.made)) not in distinct:
                distinct[key] = finished(graph, fired)
            graphs[machine.name], verdicts[machine.name] = distinct[key], choices.verdicts
            counts[machine] = fired
        return _Attempt(strategy, graphs, counts[own], records(verdicts, own.name))

    for name in dict.fromkeys([strategy, "layers"]):
        with serial_blas:
            if name == "layers":
                attempt = uncollapsed(name, merged, finished(merged, merges), merges)
            else:
                attempt = collapsed()
        yield attempt
    yield uncollapsed("unmerged", lowered, keep_in_range(lowered, shape), Counter())


def _describe(
    model: Module,
    lowered: Graph,
    shape: Shape,
    classes: Sequence[str] | None,
    preprocessing: dict[str, Any] | None,
) -> ModelInfo:
    """What `model`, which was lowered to this graph, knows of its inputs and outputs."""
    info, outputs = ModelInfo.of(model), lowered.output_shape(shape)
    if not info.fits(shape, outputs):
        # A new head takes what the old one did, and pixels keep their scale at another size.
        same = info.preprocessing if list(shape) == info.input_shape else None
        info = replace(info, task=None, classes=[], input_shape=[], preprocessing=same)
    if classes is not None:
        info = replace(info, classes=[str(name) for name in classes])
        if len(classes) == 2 and math.prod(outputs) == 1 and info.task == "multilabel":
            info = replace(info, task="classification")
        elif info.task is None and math.prod(outputs[1:]) > 1:
            info = replace(info, task="segmentation")
    else:
        # The digits of a run's data set are names. Other numbers only count the outputs.
        is_binary = len(info.classes) == 2 and math.prod(outputs) == 1
        if not (info.names_fit(outputs) and (info.names or info.dataset or is_binary)):
            info = replace(info, classes=[])
    info = replace(
        info,
        preprocessing=info.preprocessing if preprocessing is None else preprocessing,
        outputs=kind_of_outputs(unrounded(lowered), shape),
    )
    if info.dataset and (parameters := model.parameters()):
        info = replace(info, signature=signature_of(parameters[-1].data))
    return info.shipped()


def _check_weights(graph: Graph, shape: Shape) -> None:
    """Refuse weights that are not finite. A mask may hide an entry behind an infinity."""
    for stage, _ in graph.walk(shape):
        masks = isinstance(stage, Affine | Constant | ScaleShift)
        if any((np.isnan(each) if masks else ~np.isfinite(each)).any() for each in stage.arrays()):
            raise ValueError(f"cannot fold: a {stage.kind} has weights that are NaN or infinite")

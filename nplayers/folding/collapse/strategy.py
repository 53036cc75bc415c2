"""Which stages of a program collapse, and the scales that keep the others within range."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable

import numpy as np

from nplayers.artifact.precision import LARGE_TERM, large_shifts, later_gains
from nplayers.autograd.backend import Shape
from nplayers.layers.respro import RANGE_DEPTH
from nplayers.runtime import (
    Block,
    Convolution,
    Dense,
    Graph,
    Primitive,
    Reshape,
    ScaleShift,
    Skip,
    SplitBlock,
)
from nplayers.runtime.graph import chain, cut
from nplayers.runtime.primitive import Stages
from nplayers.runtime.sharing import has_any, shared_weights

from .. import cost
from ..cost import Machine, Target
from ..rewriting import map_branches
from .block import Collapse
from .form import dense_matrix, offset
from .verdicts import Verdict

# `auto` does not spend longer than this on one block; `collapse` does.
PATIENCE_SECONDS = 600
# Nor longer than this for a machine that the program may never run on.
_PATIENCE_FOR_OTHERS = 60
# A GPU's estimate is rough, so it overrules NumPy's only beyond this factor.
_GPU_DOUBT = 1.15
# A lone layer does not grow into a matrix of more numbers than this: the file would, for little.
_SMALL_MATRIX = 1 << 20
# A response to a level that is this fraction of that to noise is a difference's, and no accident.
_BLIND = 1e-7

# The powers of two by which a numerator may drift. float32 has 127 each way; inputs need the rest.
_MOST_DRIFT = 32


@dataclasses.dataclass
class Choices:
    """What `collapse` chooses for one machine.

    Attributes:
        options: Each block's collapse, which all machines share, so that M and Q are built once.
        verdicts: One for each block.
        made: What replaced each block or linear run. Equal lists mean equal graphs.
    """

    machine: Machine
    options: dict[Hashable, Collapse]
    verdicts: list[Verdict] = dataclasses.field(default_factory=list)
    made: list[Primitive | bool | None] = dataclasses.field(default_factory=list)


def collapse(
    graph: Graph, shape: Shape, target: Target, forced: bool, fired: Counter[str], choices: Choices
) -> Graph:
    """Collapse each block if `forced` or if it pays, and each linear run if it pays.

    One matrix can stand only for what lies between two values that are live alone, so this looks
    at the graph's stages.
    """
    stages, shared = cut(graph, shape), shared_weights(graph)
    return Graph.of(_collapse_stages(stages, shape, target, forced, fired, shared, choices))


def _collapse_stages(
    stages: Stages,
    shape: Shape,
    target: Target,
    forced: bool,
    fired: Counter[str],
    shared: set[int],
    choices: Choices,
) -> list[Primitive]:
    inside = functools.partial(
        _collapse_stages, target=target, forced=forced, fired=fired, shared=shared, choices=choices
    )
    done: list[Primitive] = []
    shapes, place = chain(stages).shapes(shape), 0
    exact = _must_stay(stages, shape)
    # A matrix would hold a shared weight once more for each use.
    alone = [not has_any(stage, shared) for stage in stages]

    def run_from(start: int) -> Stages:
        """The linear stages from there on that one matrix can stand for."""
        stop = start
        while stop < len(stages) and stages[stop].linear and alone[stop] and not exact[stop]:
            stop += 1
        # A layer's large bias is safe as the last step.
        stop += stop < len(stages) and alone[stop] and isinstance(stages[stop], Dense | Convolution)
        return narrowing(stages[start:stop], shapes[start])

    while place < len(stages):
        stage, before = stages[place], shapes[place]
        if stage.linear:
            taken = run_from(place) or [stage]
            may = not exact[place] or isinstance(stage, Dense | Convolution)
            may = may and alone[place] and _multiplies_out(taken, before, target, choices.machine)
            choices.made.append(may)
            if may:
                fired["linear runs into one matrix"] += 1
                done += _as_dense(taken, before, target)
            else:
                done += taken
        elif isinstance(stage, Block):
            head = run_from(place + 1)
            option = choices.options.setdefault(
                (stage, before, len(head)), Collapse(stage, head, before, target)
            )
            verdict = _judge(option, choices.machine, forced, alone[place])
            choices.verdicts.append(verdict)
            choices.made.append(made := verdict.collapsed)
            if made is not None:
                fired[f"blocks {'split and ' * isinstance(made, SplitBlock)}collapsed"] += 1
            taken = [stage] if made is None else [stage, *head]
            done.append(made or stage)
        else:
            taken = [stage]
            if isinstance(stage, Skip):
                stage = Skip(inside(stage.stages, before))
            elif isinstance(stage, Graph):
                stage = map_branches(stage, before, inside)
            done.append(stage)
        place += len(taken)
    return done


def _must_stay(stages: Stages, shape: Shape) -> list[bool]:
    """For each stage, whether something cancels in it that would not in a matrix with others."""
    large = iter(large_shifts(Graph.of(stages)))
    found = []
    for stage, before in chain(stages).placed_inner(shape):
        graph = Graph.of([stage])
        shifts = list(itertools.islice(large, len(graph.nodes)))
        found.append(any(shifts) or (len(shifts) > 1 and _branches_cancel(graph, before)))
    return found


def _branches_cancel(graph: Graph, shape: Shape) -> bool:
    """Whether one linear branch drowns the others, or they remove a level, as x − x.mean() does."""
    if not graph.linear:
        return False
    x = np.stack([np.ones(shape), np.random.default_rng(0).standard_normal(shape)])
    with np.errstate(all="ignore"):
        level, noise = np.abs(graph.unbiased().run(x))
    return max(later_gains(graph)) > LARGE_TERM or bool((level < _BLIND * noise).any())


def narrowing(run: Stages, shape: Shape) -> Stages:
    """A linear run, up to the last point at which a sample is smallest."""
    sizes = [math.prod(each) for each in chain(run).shapes(shape)]
    return run[: len(run) - sizes[::-1].index(min(sizes))]


def _judge(option: Collapse, machine: Machine, forced: bool, is_alone: bool) -> Verdict:
    """Whether a block collapses on a machine; if so, with M and Q built."""
    verdict = Verdict(option.block, option.head, option.shape)
    if not (forced or is_alone):
        return verdict._replace(obstacle="it shares its weights, which M would hold once more")
    for is_last in (False, True):  # The search for an accurate form is spared where none would pay.
        option = option.accurate if is_last else option
        gain, allowed = (1.0 if forced else option.gain(machine)), option.target.max_memory
        if not forced and gain <= _least_gain(option, machine):
            return verdict._replace(gain=gain)
        if (needed := option.memory()) > allowed:
            why = f"would need at least {_size(needed)}, and max_memory is {_size(allowed)}"
            if forced:
                advice = 'raise it, or use strategy "auto"'
                raise ValueError(f"collapsing the block on {option.shape} {why}: {advice}")
            return verdict._replace(obstacle=f"that {why} (--max-memory)")
        is_own = machine is (cost.NUMPY if option.target.device == "cpu" else cost.GPU)
        patience = PATIENCE_SECONDS if is_own else _PATIENCE_FOR_OTHERS
        if not forced and (wait := option.build_seconds()) >= patience:
            return verdict._replace(obstacle=f"building M and Q would take about {wait:,.0f} s")
    return verdict._replace(collapsed=option.build(machine), gain=option.gain(machine))


def _least_gain(option: Collapse, machine: Machine) -> float:
    if machine is not cost.GPU:
        return 1.0
    return 1 / _GPU_DOUBT if option.gain(cost.NUMPY) > 1 else _GPU_DOUBT


def _multiplies_out(run: Stages, shape: Shape, target: Target, machine: Machine) -> bool:
    """Whether a linear run is less arithmetic, and cheaper, as one dense layer."""
    inputs, outputs = math.prod(shape), math.prod(chain(run).output_shape(shape))
    batch, weights = target.batch_size, sum(array.size for array in run[0].arrays())
    if len(run) == 1 and inputs * outputs > max(weights, _SMALL_MATRIX):
        return False
    return (
        inputs * outputs < chain(run).total_multiply_adds(shape)
        and inputs * outputs * (8 + 2 * target.dtype.itemsize) <= target.max_memory
        and machine.matrix(outputs, inputs, batch) < machine.layers(run, shape, batch)
    )


def _as_dense(run: Stages, shape: Shape, target: Target) -> Stages:
    dense = Dense(dense_matrix(run, shape, target.device), offset(run, shape))
    return [Reshape((math.prod(shape),)), dense, Reshape(chain(run).output_shape(shape))]


def _size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} bytes"


def keep_in_range(graph: Graph, shape: Shape) -> Graph:
    """The same function, with factors in each deep block that undo its numerator's drift."""

    def steadied(branch: Stages, start: Shape) -> Stages:
        return [_steadied(*place) for place in chain(branch).placed_inner(start)]

    return map_branches(graph, shape, steadied)


def _steadied(block: Primitive, shape: Shape) -> Primitive:
    # The front of a split block is left alone: its rest expects z as it is.
    if not isinstance(block, Block) or len(block.weights) <= RANGE_DEPTH:
        return block
    placed = enumerate(zip(block.segments, block.boundaries(shape), strict=False))
    # A factor does not pass through a bias, so none goes before the last one.
    first = max((term for term, each in placed if offset(*each) is not None), default=0)
    segments, weights = list(block.segments), list(block.weights)
    z, unit = np.random.default_rng(0).standard_normal((1, *shape)), 1.0
    for term, segment in enumerate(block.segments[:-1]):
        z = block.chains[term].run(z)
        drift = int(np.frexp(np.abs(z).max())[1])
        if term >= first and abs(drift) > _MOST_DRIFT:
            segments[term] = (*segment, ScaleShift(np.array([2.0**-drift])))
            z, unit = z * 2.0**-drift, unit * 2.0**drift
        weights[term] = weights[term] * unit * unit
    return Block(segments, weights, block.scale * unit)

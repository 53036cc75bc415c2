"""Linear layers side by side, or one after another, as a single one where that is cheaper.

So branches and over-wide stacks, which help training, cost nothing at inference. The first is the
re-parameterisation of RepVGG (Ding et al., 2021).
"""

from collections.abc import Iterator, Sequence

from nplayers.artifact.precision import LARGE_TERM, is_large, largest
from nplayers.autograd.backend import Shape
from nplayers.runtime import Add, Convolution, Dense, Primitive, ShapeError, chains
from nplayers.runtime.primitive import Stages

from .. import cost
from ..rewriting import Value, apply
from .convolutions import Taps

# A sum of more terms than this is not searched as a whole, which keeps a long one cheap to fold.
_MOST_TERMS = 32
# Times are compared at one middling batch, so that a model merges alike whatever it is planned for.
_BATCH = 8


def merge_branches(value: Value) -> Value | None:
    """The terms of a sum that are convolutions, means, scales or copies of one value."""
    if not isinstance(value.primitive, Add):
        return None
    terms, opened = _terms(value)
    hosts = [(t, t.absorbable) for t in terms if isinstance(t.absorbable, Convolution | Dense)]
    # The largest kernel is the likeliest to hold the others.
    for host, own in sorted(hosts, key=lambda each: -each[1].weight.size):
        source, rest = host.source, list[Value | None]()
        merged: Primitive = own
        for term in terms:
            fits = term is not host and host.shape == term.shape
            both = _beside(merged, term, source) if fits else None
            rest.append(None if both or term is host else term)
            merged = both or merged
        if merged is not own:
            layer, others = apply(merged, source), _sum_of(value, opened, iter(rest))
            return layer if others is None else apply(Add(), layer, others)
    return None


def merge_stack(value: Value) -> Value | None:
    """A convolution of a convolution, or a dense layer of a dense layer."""
    if not isinstance(last := value.primitive, Convolution | Dense):
        return None
    if not isinstance(first := value.source.absorbable, type(last)):
        return None
    start = value.source.source
    inner, outer = Taps.of(first, start.shape), Taps.of(last, value.source.shape)
    if inner is None or outer is None or not inner.commutes_with_padding_of(outer):
        return None
    if is_large(inner.bias, largest(outer.weight) * value.later_gain):
        return None
    outline = inner.outline_then(outer)
    if not _improves(outline, [[first, last]], start.shape, value.shape):
        return None
    return apply(inner.then(outer).primitive(), start)


def _terms(total: Value) -> tuple[list[Value], set[Value]]:
    """What a sum adds up, from left to right, and the sums in it that were opened."""
    terms, opened, waiting = list[Value](), set[Value](), list(reversed(total.inputs))
    while waiting:
        term = waiting.pop()
        if isinstance(term.absorbable, Add) and len(terms) + len(waiting) < _MOST_TERMS:
            opened.add(term)
            waiting += reversed(term.inputs)
        else:
            terms.append(term)
    return terms, opened


def _sum_of(total: Value, opened: set[Value], terms: Iterator[Value | None]) -> Value | None:
    """The sum of the terms that are left, in its brackets, so that large ones still cancel."""
    parts = (
        _sum_of(each, opened, terms) if each in opened else next(terms) for each in total.inputs
    )
    left = [part for part in parts if part is not None]
    return apply(Add(), *left) if len(left) > 1 else next(iter(left), None)


def _beside(layer: Primitive, term: Value, source: Value) -> Primitive | None:
    """`layer` plus `term`, if that is one cheaper layer over `source`, and neither drowns."""
    shape = source.shape
    taps: Taps | None
    if term is source:
        branch, taps = [], Taps.identity(shape)
    elif (step := term.absorbable) is not None and term.inputs == (source,):
        branch, taps = [step], Taps.of(step, shape)
    else:
        return None
    own = Taps.of(layer, shape)
    if own is None or taps is None or own.stride != taps.stride:
        return None
    if any(is_large(each.bias) or largest(each.weight) > LARGE_TERM for each in (own, taps)):
        return None
    if not _improves(own.outline_beside(taps), [[layer], branch], shape, term.shape):
        return None
    return own.beside(taps).primitive()


def _improves(outline: Taps, parts: Sequence[Stages], shape: Shape, after: Shape) -> bool:
    """Whether one layer of this outline gives the parts' shape, with no more work or time."""
    layer = outline.primitive()
    try:
        if layer.output_shape(shape) != after:
            return False
    except ShapeError:
        return False
    seconds = sum(cost.seconds(part, shape, _BATCH) for part in parts)
    multiply_adds = sum(chains.multiply_adds(part, shape) for part in parts)
    return layer.multiply_adds(shape) <= multiply_adds and (
        cost.seconds([layer], shape, _BATCH) <= seconds
    )

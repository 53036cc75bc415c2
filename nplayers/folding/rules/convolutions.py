"""Linear layers side by side, or one after another, as a single one where that is cheaper.

So branches and over-wide stacks, which help training, cost nothing at inference. The first is the
re-parameterisation of RepVGG (Ding et al., 2021).
"""

from collections.abc import Sequence

from nplayers.autograd.backend import Shape
from nplayers.runtime import Add, Convolution, Dense, Primitive, ShapeError, chains
from nplayers.runtime.primitive import Stages

from .. import cost
from ..rewriting import Value, apply
from ..taps import Taps

# A sum of more terms than this is not searched as a whole, which keeps a long one cheap to fold.
_MOST_TERMS = 32
# Times are compared at one middling batch, so that a model merges alike whatever it is planned for.
_BATCH = 8


def merge_branches(value: Value) -> Value | None:
    """The terms of a sum that are convolutions, means, scales or copies of one value."""
    if not isinstance(value.primitive, Add):
        return None
    terms = _terms(value)
    hosts = [(t, t.absorbable) for t in terms if isinstance(t.absorbable, Convolution | Dense)]
    # The largest kernel is the likeliest to hold the others.
    for host, own in sorted(hosts, key=lambda each: -each[1].weight.size):
        source, rest = host.source, []
        merged: Primitive = own
        for term in terms:
            if term is host:
                continue
            both = _beside(merged, term, source) if host.shape == term.shape else None
            if both is None:
                rest.append(term)
            merged = both or merged
        if merged is not own:
            layer = apply(merged, source)
            return apply(Add(), layer, *rest) if rest else layer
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
    outline = inner.outline_then(outer)
    if not _improves(outline, [[first, last]], start.shape, value.shape):
        return None
    return apply(inner.then(outer).primitive(), start)


def _terms(total: Value) -> list[Value]:
    """What a sum adds up, with the sums in it opened."""
    terms, waiting = list[Value](), list(reversed(total.inputs))
    while waiting:
        term = waiting.pop()
        if isinstance(term.absorbable, Add) and len(terms) + len(waiting) < _MOST_TERMS:
            waiting += reversed(term.inputs)
        else:
            terms.append(term)
    return terms


def _beside(layer: Primitive, term: Value, source: Value) -> Primitive | None:
    """`layer` plus `term`, if that is one cheaper layer over `source`."""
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

"""A differentiable `einsum`, planned by opt-einsum."""

import math
from typing import Any

import numpy as np

from .backend import Array, array_module
from .tensor import Tensor, as_tensor, record, traced_as, unshared


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """NumPy's `einsum` over tensors or arrays, contracted in the cheapest order found."""
    return _contract(subscripts, *map(as_tensor, operands))


def _trace_contraction(subscripts: str, *tensors: Tensor) -> Tensor:
    from opt_einsum.parser import parse_einsum_input

    shaped = [np.broadcast_to(0.0, tensor.shape) for tensor in tensors]
    joined, output, _ = parse_einsum_input([subscripts, *shaped])
    if any(len(set(term)) < len(term) for term in joined.split(",")):
        return _run_contraction(subscripts, *tensors)  # A diagonal needs values, which is refused.
    return unshared(_step_by_step(list(zip(joined.split(","), tensors, strict=True)), output))


def _run_contraction(subscripts: str, *tensors: Tensor) -> Tensor:
    from opt_einsum import contract, get_symbol
    from opt_einsum.parser import parse_einsum_input

    arrays = [tensor.data for tensor in tensors]
    wanted = [tensor.requires_grad for tensor in tensors]
    joined, output, _ = parse_einsum_input([subscripts, *arrays])
    terms = joined.split(",")
    xp = array_module(arrays[0])

    def run(factors: list[tuple[str, Array]], result: str) -> Array:
        equation = ",".join(term for term, _ in factors) + "->" + result
        return contract(equation, *(array for _, array in factors), backend=xp.__name__)

    def gradient(place: int, g: Array) -> Array:
        factors = [(output, g), *zip(terms, arrays, strict=True)]
        del factors[place + 1]
        unused = (s for s in map(get_symbol, range(2 * len(joined))) if s not in joined)
        result = ""
        for symbol, size in zip(terms[place], arrays[place].shape, strict=True):
            if symbol in result:  # A diagonal was read, so only a diagonal has a gradient.
                second = next(unused)
                factors.append((symbol + second, xp.eye(size, dtype=g.dtype)))
                symbol = second
            elif not any(s == symbol and n == size for s, n in _axes(factors)):
                factors.append((symbol, xp.ones(size, g.dtype)))  # It was summed on its own.
            result += symbol
        return run(factors, result)

    return record(
        run(list(zip(terms, arrays, strict=True)), output),
        tensors,
        lambda g: [gradient(place, g) if want else None for place, want in enumerate(wanted)],
    )


_contract = traced_as(_trace_contraction, inputs=None)(_run_contraction)


def _axes(factors: list[tuple[str, Array]]) -> list[tuple[str, int]]:
    return [axis for term, array in factors for axis in zip(term, array.shape, strict=True)]


def _step_by_step(factors: list[tuple[str, Tensor]], output: str) -> Tensor:
    """A contraction as matrix products, products and sums, which can be traced."""
    (term, x), *rest = sorted(factors, key=lambda factor: not factor[1].symbolic)
    while rest:
        (other, y), *rest = rest
        later = output + "".join(each for each, _ in rest)
        stacked = "".join(s for s in other if s in term and s in later)
        summed = "".join(s for s in other if s in term and s not in later)
        own, new = ("".join(s for s in each if s not in stacked + summed) for each in (term, other))
        x, y = (
            _arranged(x, term, stacked + own + summed),
            _arranged(y, other, stacked + summed + new),
        )
        kept, inner = x.shape[: x.ndim - len(summed)], x.shape[x.ndim - len(summed) :]
        stack, ends = y.shape[: len(stacked)], y.shape[len(stacked) :]
        added, depth = ends[len(summed) :], math.prod(inner)
        if not summed or inner != ends[: len(summed)]:
            y = y.reshape((*stack, *[1] * len(own), *ends))
            term, x = stacked + own + summed + new, x.reshape((*x.shape, *[1] * len(new))) * y
        else:
            # x's own axes stay apart, since one may be the batch. The last holds the rows.
            rows, lead = (*kept, depth) if own else (*kept, 1, depth), [1] * (len(own) - 1)
            x = x.reshape(rows) @ y.reshape(
                (*stack, *lead * bool(stacked), depth, math.prod(added))
            )
            term, x = stacked + own + new, x.reshape((*x.shape[: len(kept)], *added))
        term, x = _summed(x, term, later)
    term, x = _summed(x, term, output)
    return _arranged(x, term, output)


def _summed(x: Tensor, term: str, wanted: str) -> tuple[str, Tensor]:
    axes = tuple(place for place, symbol in enumerate(term) if symbol not in wanted)
    return "".join(symbol for symbol in term if symbol in wanted), x.sum(axes) if axes else x


def _arranged(x: Tensor, term: str, order: str) -> Tensor:
    return x if term == order else x.permute([term.index(symbol) for symbol in order])

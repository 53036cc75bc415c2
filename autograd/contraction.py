"""A differentiable `einsum`, planned by opt-einsum."""

from typing import Any

from .backend import Array, array_module
from .tensor import Tensor, as_tensor, record


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """NumPy's `einsum` over tensors or arrays, contracted in the cheapest order found."""
    from opt_einsum import contract, get_symbol
    from opt_einsum.parser import parse_einsum_input

    tensors = [as_tensor(each) for each in operands]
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
                twin = next(unused)
                factors.append((symbol + twin, xp.eye(size, dtype=g.dtype)))
                symbol = twin
            elif not any(s == symbol and n == size for s, n in _axes(factors)):
                factors.append((symbol, xp.ones(size, g.dtype)))  # It was summed on its own.
            result += symbol
        return run(factors, result)

    return record(
        run(list(zip(terms, arrays, strict=True)), output),
        tensors,
        lambda g: [gradient(place, g) if want else None for place, want in enumerate(wanted)],
    )


def _axes(factors: list[tuple[str, Array]]) -> list[tuple[str, int]]:
    return [axis for term, array in factors for axis in zip(term, array.shape, strict=True)]

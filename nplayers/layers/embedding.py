"""A learned vector for each token or category."""

import operator
from typing import Any, Self

import numpy as np

from nplayers import runtime
from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import Array, reshaped, write
from nplayers.autograd.parameter import generator
from nplayers.autograd.tensor import as_tensor
from nplayers.kernels import layout
from nplayers.kernels.embedding import MOST_ROWS, checked_indices
from nplayers.tracing import traced_as

from .arguments import count
from .config import reserve
from .module import Module
from .state import snapshot


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at the indices `input`, which are integers or whole floats.

    The row `padding_idx` gets no gradient. An index out of range raises IndexError.
    """
    indices, weight = as_tensor(input), as_tensor(weight)
    if weight.ndim != 2 or weight.dtype.kind != "f":
        raise ValueError(f"embedding needs a weight of floats, (rows, width), not {weight.shape}")
    if indices.dtype.kind not in "iuf":
        raise TypeError(f"embedding takes whole numbers as indices, not {indices.dtype}")
    return _embedding(indices.to(weight.device), weight, _row(padding_idx, len(weight)))


@traced_as(lambda x, weight, _: x.map(runtime.Embedding(snapshot(weight))).to(dtype=weight.dtype))
def _embedding(x: Tensor, weight: Tensor, frozen: int | None) -> Tensor:
    (rows, width), indices = weight.shape, checked_indices(x.data, len(weight))

    def backward(g: Array) -> list[Array]:
        gradient = layout.take_transpose(reshaped(g, (len(indices), width)), indices, 0, rows)
        if frozen is not None:
            write(gradient[frozen], 0.0)
        return [gradient]

    y = layout.take(weight.data, indices, 0)
    return record(reshaped(y, (*x.shape, width)), [weight], backward)


class Embedding(Module):
    """From indices of any shape to their vectors, along a new last axis of `embedding_dim`.

    The weight is (num_embeddings, embedding_dim), and starts from a standard normal distribution.
    The row `padding_idx` starts as zeros, and gets no gradient. A model that has this layer takes
    integers, or floats that are whole.
    """

    _takes_integers = True

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings = count(num_embeddings, "num_embeddings")
        self.embedding_dim = count(embedding_dim, "embedding_dim")
        if self.num_embeddings > MOST_ROWS:
            raise ValueError(f"num_embeddings must be at most {MOST_ROWS:,}, not {num_embeddings}")
        self.padding_idx = _row(padding_idx, self.num_embeddings)
        shape = reserve((self.num_embeddings, self.embedding_dim))
        values = generator().standard_normal(shape, np.float32)
        if self.padding_idx is not None:
            values[self.padding_idx] = 0
        self.weight = Parameter(values)

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """A layer with a copy of these vectors, which train only without `freeze`."""
        values = as_tensor(embeddings).numpy()
        if values.ndim != 2:
            raise ValueError(f"embeddings must have shape (rows, width), not {values.shape}")
        layer = cls(len(values), values.shape[1], padding_idx)
        layer.load_state_dict({"weight": values})
        return layer.requires_grad_(not freeze)

    def forward(self, x: Tensor) -> Tensor:
        return embedding(x, self.weight, self.padding_idx)


def _row(index: int | None, rows: int) -> int | None:
    """`padding_idx`, counted from the front."""
    if index is not None and not -rows <= operator.index(index) < rows:
        raise ValueError(f"padding_idx must be one of the {rows} rows, not {index}")
    return None if index is None else int(index) % rows

"""A GRU or an LSTM: one layer of it, in one direction."""

import dataclasses
import math

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.recurrent import ACTIVATIONS, GATES, Cell, Weights, recur

from .primitive import Primitive, ShapeError, check_array


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrent(Primitive):
    """A `cell` along samples of (steps, features), with PyTorch's weights and formulas.

    The output's rows are h at each step, or without `sequence` only the final h. An LSTM's final c
    is one more row. The first state is zero, unless this `reads_state`: then a sample is one
    vector, of the steps' features, the first h, and an LSTM's first c.

    Attributes:
        cell: "gru", "lstm", or "gru_reset_first", which resets the state before its product.
        peephole: By how much an LSTM's gates i, f and o see c, as (3, hidden).
        reverse: Whether it starts at the last step. The rows keep the input's order.
        activation: "tanh" or "relu". The gates are always sigmoids.
    """

    kind, version = "recurrent", 3
    cell: str
    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None = None
    bias_hh: Array | None = None
    peephole: Array | None = None
    reverse: bool = False
    activation: str = "tanh"
    sequence: bool = True
    reads_state: bool = False

    def __post_init__(self) -> None:
        for name, choices in ("cell", tuple(GATES)), ("activation", ACTIVATIONS):
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name in "reverse", "sequence", "reads_state":
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, not {value!r}")
        check_array(self.weight_hh, "weight_hh", (None, None))
        rows = GATES[self.cell] * self.hidden
        check_array(self.weight_hh, "weight_hh", (rows, self.hidden))
        check_array(self.weight_ih, "weight_ih", (rows, None))
        if self.bias_ih is not None or self.bias_hh is not None:
            check_array(self.bias_ih, "bias_ih", (rows,))
            check_array(self.bias_hh, "bias_hh", (rows,))
        check_array(self.peephole, "peephole", (3, self.hidden), optional=True)
        if self.peephole is not None and self.cell != "lstm":
            raise ValueError("only an LSTM has peepholes")

    @property
    def hidden(self) -> int:
        """The size of the state."""
        return int(self.weight_hh.shape[1])

    @property
    def features(self) -> int:
        """The size of one step's input."""
        return int(self.weight_ih.shape[1])

    @property
    def states(self) -> int:
        """How many vectors the state has: 2 for an LSTM, and else 1."""
        return Cell(self.cell).states

    def steps(self, shape: Shape) -> int:
        """The length of the sequence in a sample."""
        if not self.reads_state:
            if len(shape) != 2 or shape[1] != self.features:
                raise ShapeError(self.kind, shape, f"(N, steps, {self.features})")
            return shape[0]
        state = self.states * self.hidden
        steps, rest = divmod(math.prod(shape) - state, self.features)
        if len(shape) != 1 or steps < 1 or rest:
            raise ShapeError(self.kind, shape, f"(N, steps · {self.features} + {state})")
        return steps

    def output_shape(self, shape: Shape) -> Shape:
        steps = self.steps(shape)
        return (steps if self.sequence else 1) + self.states - 1, self.hidden

    def run(self, x: Array) -> Array:
        h = c = None
        if self.reads_state:
            steps = self.steps(x.shape[1:])
            x, state = x[:, : steps * self.features], x[:, steps * self.features :]
            x, h = x.reshape(len(x), steps, self.features), state[:, : self.hidden]
            c = state[:, self.hidden :] if self.states == 2 else None
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, self.peephole)
        cell = Cell(self.cell, self.reverse, self.activation)
        return recur(x, h, c, weights, cell, self.sequence)[0]

    def multiply_adds(self, shape: Shape) -> int:
        return self.steps(shape) * int(self.weight_ih.size + self.weight_hh.size)

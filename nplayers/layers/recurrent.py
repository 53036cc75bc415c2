"""The GRU and the LSTM."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.tape import recording
from nplayers.autograd.tensor import unshared
from nplayers.kernels import recurrent
from nplayers.kernels.recurrent import Cell, Forward, Weights
from nplayers.runtime import Recurrent
from nplayers.runtime.primitive import Stages
from nplayers.tracing import Symbol, traced_as
from nplayers.tracing.recording import mixing

from .arguments import count, weight_for
from .dropout import dropout
from .linear import uniform
from .module import Module
from .shaping import cat, stack
from .state import snapshot

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _trace_recur(
    x: Tensor, h: Tensor | None, c: Tensor | None, weights: Weights, cell: Cell
) -> Tensor:
    states = [each for each in (h, c) if each is not None]
    if any(isinstance(each, Symbol) and each.batch_axis for each in (x, *states)):
        raise mixing("runs a recurrent layer along the batch: check batch_first, and the axes")
    reads_state = not x.symbolic or any(each.symbolic or each.numpy().any() for each in states)
    if reads_state:
        x = cat([x.flatten(1), *states], 1)
    assert isinstance(x, Symbol)
    arrays = {name: snapshot(each) for name, each in weights._asdict().items()}
    options: dict[str, Any] = {"reverse": cell.reverse, "activation": cell.activation}
    return x.map(Recurrent(cell.kind, **arrays, **options, reads_state=reads_state))


@traced_as(_trace_recur, inputs=3)
def recur(x: Tensor, h: Tensor | None, c: Tensor | None, weights: Weights, cell: Cell) -> Tensor:
    """One layer in one direction, with the arguments and the `y` of the kernel of this name."""
    inputs = [x, h, c, *weights]
    data = [None if each is None else each.data for each in inputs]
    arrays, to_x = Weights(*data[3:]), x.requires_grad
    saves = recording.get() and any(each is not None and each.requires_grad for each in inputs)
    y, saved = recurrent.recur(data[0], data[1], data[2], arrays, cell, True, saves)
    done = Forward(data[0], data[1], data[2], y, saved)

    def backward(g: Array) -> list[Array | None]:
        return recurrent.gradients(g, done, arrays, cell, to_x)

    return record(y, inputs, backward)


@traced_as(lambda x, layer: x.recording.calls.append((layer, x.sample_shape)))
def _note_call(x: Tensor, layer: Module) -> None:
    """For a summary. By itself, a trace notes only the layers that give one tensor."""


class _Recurrent(Module):
    """What the two layers share: all but their cell."""

    _cell: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        name = type(self).__name__
        if proj_size:
            raise ValueError(f"{name}'s proj_size is not supported: put a Linear after the layer")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{name}'s dropout must be from 0 to 1, not {dropout}")
        self.input_size = count(input_size, "input_size")
        self.hidden_size = hidden = count(hidden_size, "hidden_size")
        self.num_layers = count(num_layers, "num_layers")
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        self.dropout, self.proj_size = float(dropout), 0
        rows, directions = Cell(self._cell).gates * hidden, self._directions()
        for layer in range(self.num_layers):
            features = hidden * len(directions) if layer else self.input_size
            shapes = [(rows, features), (rows, hidden), *[(rows,)] * (2 if bias else 0)]
            for reverse in directions:
                for key, shape in zip(_keys(layer, reverse), shapes, strict=False):
                    setattr(self, key, uniform(1 / math.sqrt(hidden), shape))

    if TYPE_CHECKING:

        def __call__(self, x: Any, *others: Any, **options: Any) -> Any: ...

    @property
    def bias(self) -> bool:
        """Whether the layer has biases."""
        return "bias_ih_l0" in vars(self)

    def flatten_parameters(self) -> None:
        """Do nothing. PyTorch's models call this for the sake of cuDNN."""

    def _run(self, x: Tensor, states: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
        """The last layer's outputs, and each final state. `states` may be empty for zeros."""
        first = self._checked_states(x, states)
        is_batched, directions = x.ndim == 3, self._directions()
        if not is_batched:
            x, first = x.unsqueeze(0), [each.unsqueeze(1) for each in first]
        elif not self.batch_first:
            x = x.swapaxes(0, 1)
        _note_call(x, self)
        steps, final = x.shape[1], list[list[Tensor]]()
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training and layer > 0), []
            for reverse in directions:
                h, c = [*(each[len(final)] for each in first), None, None][:2]
                keys, cell = _keys(layer, reverse), Cell(self._cell, reverse)
                y = recur(x, h, c, Weights(*(getattr(self, key, None) for key in keys)), cell)
                outputs.append(y if cell.states == 1 else y[:, :steps])
                final.append(
                    [y[:, row] for row in (0 if reverse else steps - 1, -1)[: cell.states]]
                )
            x = cat(outputs, 2) if self.bidirectional else unshared(outputs[0])
        last = [_stacked(each) for each in zip(*final, strict=True)]
        if not is_batched:
            return x[0], [each[:, 0] for each in last]
        return x if self.batch_first else x.swapaxes(0, 1), last

    def _checked_states(self, x: Tensor, states: Sequence[Any]) -> list[Tensor]:
        """The first states as tensors like `x`, if they and `x` have the right shapes."""
        name, time = type(self).__name__, int(self.batch_first and x.ndim == 3)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or not x.shape[time]:
            axes = "N, steps" if self.batch_first else "steps, N"
            hint = (
                ": swap the last two axes" if x.ndim == 3 and x.shape[1] == self.input_size else ""
            )
            raise ValueError(
                f"{name} got shape {x.shape}, but expects ({axes}, {self.input_size}) with at "
                f"least one step{hint}"
            )
        batch = (x.shape[1 - time],) if x.ndim == 3 else ()
        wanted = (self.num_layers * len(self._directions()), *batch, self.hidden_size)
        first = [weight_for(x, each) for each in states]
        for each in first:
            if each.shape != wanted:
                raise ValueError(
                    f"{name} got a first state of shape {each.shape}, but expects {wanted}: its "
                    "first axis counts the layers and directions, also with batch_first"
                )
        return first

    def _summarized(self, shape: Shape) -> Stages:
        def outputs(x: Tensor) -> Tensor:
            order = (0, 1, 2) if self.batch_first else (1, 0, 2)
            return self._run(x.permute(order), [])[0].permute(order)

        return [self._trace(outputs, shape).graph]

    def _directions(self) -> tuple[bool, ...]:
        """For each direction, whether it is the reverse one."""
        return (False, True) if self.bidirectional else (False,)


class GRU(_Recurrent):
    """Gated recurrent units, with the arguments, results and `state_dict` keys of PyTorch's.

    `gru(x, hx=None)` gives `(output, h_n)`. x is (steps, N, input_size), or with `batch_first`
    (N, steps, input_size), or one sequence with no N. `output` has the last layer's state at each
    step. `hx` and `h_n` are the first and the final states, (layers · directions, N, hidden_size).
    """

    _cell = "gru"

    def forward(self, x: Tensor, hx: Any = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if isinstance(hx, tuple):
            raise TypeError("a GRU's first state is one tensor, not a tuple as an LSTM's is")
        output, (h,) = self._run(x, [] if hx is None else [hx])
        return output, h


class LSTM(_Recurrent):
    """Long short-term memory, with the arguments, results and `state_dict` keys of PyTorch's.

    `lstm(x, hx=None)` gives `(output, (h_n, c_n))`, and `hx` is `(h_0, c_0)`. The shapes are those
    of `GRU`.
    """

    _cell = "lstm"

    def forward(self, x: Tensor, hx: Any = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:  # type: ignore[override]
        is_pair = isinstance(hx, tuple | list) and len(hx) == 2
        if hx is not None and not (is_pair and all(each is not None for each in hx)):
            raise TypeError("an LSTM's first state is a pair of tensors, (h_0, c_0)")
        output, (h, c) = self._run(x, hx or [])
        return output, (h, c)


def _stacked(states: Sequence[Tensor]) -> Tensor:
    """As `stack`. One state needs no copy, and most models never read it."""
    return stack(states) if len(states) > 1 else unshared(states[0]).unsqueeze(0)


def _keys(layer: int, reverse: bool) -> list[str]:
    return [f"{name}_l{layer}{'_reverse' * reverse}" for name in _NAMES]

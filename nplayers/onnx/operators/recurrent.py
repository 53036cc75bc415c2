"""GRU and LSTM, and the reversal that Keras puts around a layer that goes backwards."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Array
from nplayers.kernels.recurrent import Cell, Weights
from nplayers.layers import Module
from nplayers.layers.recurrent import recur

from ..builder import Builder, Computed, Operand
from ..sequences import ONNX_GATES, reordered
from .shaping import concat, take, transpose

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Where one sample holds several sequences, each becomes operations of its own.
_MOST_SEQUENCES = 256


class Recurrence(Module, buildable=False):
    """One direction of a file's GRU or LSTM, with its gates in PyTorch's order.

    It takes (N, steps, features), and gives h at each step; an LSTM then gives its final c too.
    """

    def __init__(self, cell: Cell, weights: Sequence[Any]) -> None:
        self.cell = cell
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, self.peephole = weights

    def forward(self, x: Tensor, h: Tensor | None = None, c: Tensor | None = None) -> Tensor:
        """A first state is (N, hidden), or one vector for all samples."""
        h, c = (
            each if each is None or each.ndim > 1 else each.expand(len(x), -1) for each in (h, c)
        )
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, self.peephole)
        return recur(x, h, c, weights, self.cell)


def gru(
    b: Builder,
    x: Computed,
    weight: Array,
    recurrence: Array,
    bias: Array = None,
    sequence_lens: Array = None,
    initial_h: Operand = None,
    /,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: Sequence[bytes] = (),
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Computed]:
    """The state at each step, and the final one."""
    cells = _cells("gru" if linear_before_reset else "gru_reset_first", direction, activations)
    layers = _layers(b, cells, "GRU", hidden_size, weight, recurrence, bias, None)
    return _apply(b, layers, x, sequence_lens, [initial_h], layout)


def lstm(
    b: Builder,
    x: Computed,
    weight: Array,
    recurrence: Array,
    bias: Array = None,
    sequence_lens: Array = None,
    initial_h: Operand = None,
    initial_c: Operand = None,
    peephole: Array = None,
    /,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: Sequence[bytes] = (),
    layout: int = 0,
    input_forget: int = 0,
) -> list[Computed]:
    """h at each step, the final h and the final c."""
    if input_forget:
        raise ValueError("its input_forget is not supported")
    cells = _cells("lstm", direction, activations)
    layers = _layers(b, cells, "LSTM", hidden_size, weight, recurrence, bias, peephole)
    return _apply(b, layers, x, sequence_lens, [initial_h, initial_c], layout)


def reverse_sequence(
    b: Builder, x: Computed, sequence_lens: Array, /, *, batch_axis: int = 1, time_axis: int = 0
) -> Computed:
    """Each sequence with so many of its first steps in the opposite order."""
    whole, lengths = b.file_shape(x), sequence_lens.tolist()
    if (
        len(lengths) != whole[batch_axis]
        or not 0 <= min(lengths) <= max(lengths) <= whole[time_axis]
    ):
        raise ValueError(f"its sequence_lens do not fit the shape {whole}")

    def reverse(part: Computed, length: int) -> Computed:
        return take(b, part, time_axis, [*range(length)[::-1], *range(length, whole[time_axis])])

    if len(set(lengths)) == 1:
        return reverse(x, lengths[0])
    parts = (reverse(take(b, x, batch_axis, [n]), length) for n, length in enumerate(lengths))
    return concat(b, *parts, axis=batch_axis)


def _cells(kind: str, direction: str, activations: Sequence[bytes]) -> list[Cell]:
    """One for each direction."""
    if direction not in _DIRECTIONS:
        raise ValueError(f"its direction {direction!r} is not supported")
    names, reverses = [name.decode().lower() for name in activations], _DIRECTIONS[direction]
    activation = "relu" if "relu" in names else "tanh"
    if names and names != ["sigmoid", *[activation] * Cell(kind).states] * len(reverses):
        raise ValueError(
            f"its activations {', '.join(name.decode() for name in activations)} are not "
            "supported: the gates must be Sigmoid, and the others all Tanh or all Relu"
        )
    return [Cell(kind, reverse, activation) for reverse in reverses]


def _layers(
    b: Builder,
    cells: Sequence[Cell],
    operator: str,
    hidden_size: int | None,
    weight: Array,
    recurrence: Array,
    bias: Array | None,
    peephole: Array | None,
) -> list[Recurrence]:
    """One for each direction."""
    hidden = hidden_size or recurrence.shape[-1]
    rows, order = cells[0].gates * hidden, np.argsort(ONNX_GATES[operator])
    wanted = (rows, weight.shape[-1]), (rows, hidden), (2 * rows,), (3 * hidden,)
    for name, array, shape in zip(
        "WRBP", (weight, recurrence, bias, peephole), wanted, strict=True
    ):
        if array is not None and array.shape != (len(cells), *shape):
            raise ValueError(f"its {name} has the shape {array.shape}, not {(len(cells), *shape)}")

    def layer(place: int) -> Recurrence:
        biases = [None, None] if bias is None else np.split(bias[place], 2)
        arrays = [weight[place], recurrence[place], *biases]
        arrays = [None if each is None else reordered(each, order) for each in arrays]
        seen = np.argsort(ONNX_GATES["peephole"])
        arrays.append(None if peephole is None else peephole[place].reshape(3, -1)[seen])
        parameters = [None if each is None else b.parameter(each) for each in arrays]
        return b.layer(Recurrence(cells[place], parameters))

    return [layer(place) for place in range(len(cells))]


def _apply(
    b: Builder,
    layers: Sequence[Recurrence],
    x: Computed,
    lengths: Array | None,
    first: Sequence[Operand | None],
    layout: int,
) -> list[Computed]:
    """A node's outputs. A `layout` of 1 has the batch as the first axis of every value."""
    if x.ndim != 3:
        raise ValueError(f"its input has the shape {b.file_shape(x)}, and not 3 axes")
    if b.batch > 1 and x.batch_axis != (0 if layout else 1):
        raise ValueError(
            "it runs along the first axis of the file's input, which is taken for the batch: if "
            "that is time, give all the input's sizes, with a batch of 1, as --input-shape or "
            "input_shape=, or export a model that takes the batch first"
        )
    # From here on the file's batch is one sample, so nothing can mix samples.
    alone = copy.copy(b)
    alone.batch = 1
    x, *states = (_of_one_sample(b, alone, each, layout) for each in (x, *first))
    (steps, count, features), (rows, hidden) = x.shape, layers[0].weight_hh.shape
    if lengths is not None and (lengths != steps).any():
        raise ValueError(f"its sequence_lens must all be {steps}, the length of its input")
    if count > _MOST_SEQUENCES:
        raise ValueError(
            f"it takes {count} sequences per sample, over the limit of {_MOST_SEQUENCES}"
        )
    if layers[0].weight_ih.shape != (rows, features):
        raise ValueError(f"its W does not fit an input of {features} features")
    if any(each is not None and each.shape != (len(layers), count, hidden) for each in states):
        raise ValueError(f"its first state does not fit {len(layers)} direction(s) of {hidden}")
    is_zero = all(
        each is None or (not isinstance(each, Computed) and not each.any()) for each in states
    )

    def state(each: Operand | None, place: int, n: int) -> Computed | Parameter:
        if isinstance(each, Computed):
            return alone.hold(take(alone, take(alone, each, 0, [place]), 1, [n]), (hidden,))
        return b.parameter(np.zeros(hidden) if each is None else each[place, n])

    def run(place: int, n: int) -> list[Computed]:
        sequence = alone.hold(x if count == 1 else take(alone, x, 1, [n]), (steps, features))
        given = [] if is_zero else [state(each, place, n) for each in states]
        y = alone.apply(layers[place], sequence, *given)
        y = y.reshape(y.held)
        ends = [0 if layers[place].cell.reverse else steps - 1, steps][: len(states)]
        final = [take(alone, y, 0, [row]).reshape((1, 1, hidden)) for row in ends]
        return [take(alone, y, 0, range(steps)).reshape((steps, 1, 1, hidden)), *final]

    parts = [[run(place, n) for n in range(count)] for place in range(len(layers))]
    outputs = []
    for output, batch_axis in enumerate([2, 1, 1][: 1 + len(states)]):
        ways = [concat(alone, *(each[output] for each in way), axis=batch_axis) for way in parts]
        y = concat(alone, *ways, axis=batch_axis - 1)
        if layout:
            y = transpose(alone, y, perm=[batch_axis, *range(batch_axis), batch_axis + 1])
        outputs.append(
            y if layout or b.batch == 1 else dataclasses.replace(y, batch_axis=batch_axis)
        )
    return outputs


def _of_one_sample(b: Builder, alone: Builder, x: Operand | None, layout: int) -> Any:
    """An input or a first state, as one sample has it, with the file's batch as the second axis."""
    batch_axis = 0 if layout else 1
    if x is None:
        return None
    if not isinstance(x, Computed):
        constant: Array = b.of_one_sample(x, 3, batch_axis)
        return constant.swapaxes(0, 1) if layout else constant
    if b.batch > 1 and x.batch_axis != batch_axis:
        raise ValueError("its first state has the batch as another axis than its input has")
    x = dataclasses.replace(x, batch_axis=0)
    return transpose(alone, x, perm=(1, 0, 2)) if layout else x

"""Operations, recorded as a file's nodes are converted, and the bookkeeping of the batch axis.

A file is read as a function of one sample: a `Computed` has the shape that the file would give it
at a batch of 1, and our own batch axis stands before that. So a file that fixes its batch at 1 may
do anything to its first axis. In any other, that axis holds several samples, which must stay apart.
The file may move it, as it does around a recurrent layer: each value knows where it is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nplayers.autograd import Parameter, Tensor, no_grad
from nplayers.autograd.backend import Array, Shape
from nplayers.layers import Buffer, Module
from nplayers.runtime.sharing import Pool, is_weight

from .network import Operation, Slot
from .reading import Budget, Entry

_Layer = TypeVar("_Layer", bound=Module)
PER_SAMPLE = (
    "where the batch size is free, --per-sample or per_sample=True takes it to be 1; for a file "
    "with no batch axis, give all its sizes as --input-shape"
)
MIXES_SAMPLES = f"it works across the first axis, the batch, and so mixes samples ({PER_SAMPLE})"
_MOVED = (
    f"it needs the batch axis first, and a Transpose or a reshape has moved that ({PER_SAMPLE})"
)


@dataclass(frozen=True)
class Computed:
    """Something computed from the input: its shape in the file, and its tensor's after the batch.

    The two may differ in any way, so a reshape costs no operation until an operator needs one.
    `batch_axis` is the file's axis that holds several samples. If it is not 0, its size here is 1.
    """

    slot: int
    shape: Shape
    held: Shape
    batch_axis: int = 0

    @property
    def ndim(self) -> int:
        """The rank in the file."""
        return len(self.shape)

    def reshape(self, shape: Sequence[int]) -> "Computed":
        """The same numbers in another shape, with the batch on the same axis."""
        if (
            self.batch_axis
            and tuple(shape[: self.batch_axis + 1]) != self.shape[: self.batch_axis + 1]
        ):
            raise ValueError(_MOVED)
        if min(shape, default=1) < 1 or math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"a sample of shape {self.shape} cannot take the shape {tuple(shape)}")
        return replace(self, shape=tuple(map(int, shape)))


Operand: TypeAlias = Computed | Array


class Builder:
    """What an operator's converter adds its operations to.

    Attributes:
        batch: The file's batch size, or a placeholder if that is free.
        opset: The file's version of ONNX's operators.
        outputs: How many outputs the current node has.
    """

    def __init__(self, entry: Entry, batch: int, opset: int, dtype: Any, budget: Budget) -> None:
        self.batch, self.opset, self.dtype, self.budget = batch, opset, dtype, budget
        self.outputs = 1
        self.input = Computed(0, entry.shape, entry.sample)
        self._pool, self._tied = Pool(), dict[int, Parameter]()
        self.operations: list[Operation] = []

    def apply(self, function: Callable[..., Tensor], *arguments: Any) -> Computed:
        """Add an operation. Its result has the rank of its first value, as `along` arranged it."""
        first = next(each for each in arguments if isinstance(each, Computed))
        # An empty batch gives the shape, and shows any fault, at no cost.
        empty = [
            Tensor(np.empty((0, *each.held), self.dtype)) if isinstance(each, Computed) else each
            for each in arguments
        ]
        with no_grad():
            held = function(*empty).shape[1:]
        if 0 in held:
            raise ValueError("its result is empty")
        self.budget.check_sample(held)
        slots = (Slot(each.slot) if isinstance(each, Computed) else each for each in arguments)
        self.operations.append(Operation(function, tuple(slots)))
        shape = (1,) * (first.ndim - len(first.held)) + held
        return Computed(len(self.operations), shape, held, first.batch_axis)

    def layer(self, layer: _Layer, **weights: Array | None) -> _Layer:
        """`layer` in evaluation mode, with the file's weights."""
        layer.to(dtype=self.dtype).eval()
        given = {name: each for name, each in weights.items() if each is not None}
        layer.load_state_dict(given, strict=False)
        for name, array in given.items():
            if isinstance(getattr(layer, name), Parameter):
                setattr(layer, name, self.parameter(array))
            else:
                self.budget.spend(array.shape)
        return layer

    def parameter(self, array: Array) -> Parameter:
        """A constant as a parameter, which is the same one for each use of a weight."""
        self.budget.check_sample(array.shape)
        values = self._pool.array(np.array(array, self.dtype, order="C"))
        if id(values) not in self._tied:
            self.budget.spend(array.shape)
            if not is_weight(values):
                return Parameter(values.copy())
            self._tied[id(values)] = Parameter(values)
        return self._tied[id(values)]

    def floats(self, array: Array) -> Array:
        """A copy of a constant, in the type that the model computes in."""
        self.budget.spend(array.shape)
        return np.array(array, self.dtype)

    def hold(self, x: Computed, held: Shape) -> Computed:
        """`x`, with a tensor whose samples have the shape `held`. Its batch must be first."""
        if x.batch_axis:
            raise ValueError(_MOVED)
        return self._hold(x, held)

    def along(self, x: Computed, axes: Sequence[int] = ()) -> tuple[Computed, list[int]]:
        """`x`, arranged for work along some of the file's axes, and those axes of its tensor."""
        axes = self.axes(axes, x.ndim)
        if x.batch_axis in axes and self.batch > 1:
            raise ValueError(MIXES_SAMPLES)
        if 0 not in axes and x.ndim > 1 and x.shape[0] == 1:
            return self._hold(x, x.shape[1:]), axes
        return self._hold(x, x.shape or (1,)), [axis + 1 for axis in axes]

    def samples(self, x: Computed) -> Computed:
        """`x`, arranged for a layer that takes (N, C, ...)."""
        if x.ndim < 2 or x.shape[x.batch_axis] != 1:
            raise ValueError(f"its input's first axis is not the batch: one sample is {x.shape}")
        return self.hold(x, x.shape[1:])

    def broadcast(self, function: Callable[..., Tensor], *operands: Operand) -> Computed:
        """Apply an element-wise function to values and constants whose shapes broadcast."""
        rank = max(each.ndim for each in operands)
        places = {rank - x.ndim + x.batch_axis for x in operands if isinstance(x, Computed)}
        batch_axis = max(places) if self.batch > 1 else 0
        operands = tuple(self.of_one_sample(each, rank, batch_axis) for each in operands)
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        if batch_axis and (len(places) > 1 or shape[batch_axis] > 1):
            raise ValueError(MIXES_SAMPLES)
        skipped = int(rank > 1 and shape[0] == 1)

        def argument(x: Operand) -> Any:
            held = ((1,) * (rank - x.ndim) + x.shape)[skipped:] or (1,)
            if isinstance(x, Computed):
                return self._hold(x, held)
            if x.size == 1:
                return float(x.item())
            if x.dtype.kind in "biu":
                return Buffer(self.floats(x).reshape(held))
            return self.parameter(x.reshape(held))

        y = self.apply(function, *map(argument, operands))
        return Computed(y.slot, shape, y.held, batch_axis)

    def of_one_sample(self, x: Operand, rank: int, batch_axis: int = 0) -> Operand:
        """A constant that spans the batch of a value of `rank` axes, as each sample gets it."""
        axis = batch_axis - (rank - x.ndim)
        if isinstance(x, Computed) or self.batch == 1 or axis < 0 or x.shape[axis] == 1:
            return x
        parts = np.array_split(x, self.batch, axis)
        if not all(np.array_equal(part, parts[0]) for part in parts):
            raise ValueError("it has a constant that differs along the first axis, the batch")
        return parts[0]

    def file_shape(self, x: Computed) -> Shape:
        """The shape that the file's own operators see."""
        return tuple(
            n * self.batch if axis == x.batch_axis else n for axis, n in enumerate(x.shape)
        )

    def reshaped(self, x: Computed, shape: Sequence[int]) -> Computed:
        """`x` with another `file_shape`, in which one axis must still tell the samples apart."""
        if self.batch == 1:
            return x.reshape(shape)
        before = math.prod(x.shape[: x.batch_axis])
        for axis, size in enumerate(shape):
            fits = size == self.batch if axis else size % self.batch == 0
            if fits and math.prod(shape[:axis]) == before:
                sizes = (*shape[:axis], size // self.batch, *shape[axis + 1 :])
                return replace(replace(x, batch_axis=0).reshape(sizes), batch_axis=axis)
        raise ValueError(MIXES_SAMPLES)

    def finish(self, y: Computed) -> list[Operation]:
        """All up to `y`, which becomes (N, ...) even if the file drops its batch axis."""
        if math.prod(y.shape[: y.batch_axis]) > 1:
            raise ValueError(f"as the output, it must have the batch axis first ({PER_SAMPLE})")
        y = replace(y, batch_axis=0)
        if y.shape[1:] == (1,):  # skl2onnx gives several targets as a column.
            y = y.reshape(y.shape[::-1])
        y, _ = self.along(y)
        return self.operations[: y.slot]

    @staticmethod
    def axes(axes: Sequence[int], rank: int) -> list[int]:
        """`axes`, counted from the front."""
        if not all(-rank <= axis < rank for axis in axes):
            raise ValueError(f"the axes {list(map(int, axes))} do not fit a rank of {rank}")
        places = [int(axis) % rank for axis in axes]
        if len(set(places)) < len(places):
            raise ValueError(f"the axes {places} name one twice")
        return places

    def _hold(self, x: Computed, held: Shape) -> Computed:
        return x if x.held == held else replace(self.apply(_reshape, x, held), shape=x.shape)


def _reshape(x: Tensor, shape: Shape) -> Tensor:
    return x.reshape(x.shape[0], *shape)

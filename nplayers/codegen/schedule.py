"""The calls that run one sample, as they are collected, and the moves that any primitive needs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.native import copying

from .values import Buffer, Value


class Word(str):
    """C that stands as it is: a kernel's name, a constant of an enum, a variable."""


class Double(float):
    """A number that C must not round to float."""


@dataclasses.dataclass(eq=False)
class Struct:
    """A constant of a C type, which a call takes by address. Its fields may nest."""

    type: str
    fields: list[Any]


@dataclasses.dataclass
class Call:
    """A statement, with a `{}` for each argument. A kernel's own `Struct` comes first.

    Attributes:
        kernel: The function that it calls, if that is all that it does.
        result: What it makes, if a later step may be fused into it.
        activation: Its activation's fields, for as long as they can still be filled in.
        grouped: Whether it serves several samples at once, where there are several.
    """

    template: str
    arguments: list[Any]
    kernel: str | None = None
    result: Value | None = None
    activation: list[Any] | None = None
    grouped: bool = False


def no_activation() -> list[Any]:
    """The fields of an `activation` that changes nothing."""
    return [Word("KEEP"), 0.0, 0.0]


class Schedule:
    """Calls in order, with the headers and the helper functions that they need.

    A `compact` one keeps the weights as small as they are, where larger ones would be quicker.
    """

    def __init__(self, compact: bool) -> None:
        self.compact = compact
        self.calls: list[Call] = []
        self.headers: dict[str, None] = {"vector.h": None}
        self.functions: dict[str, str] = {}

    def call(self, header: str, kernel: str, *arguments: Any, **facts: Any) -> Call:
        """Add a call of a kernel."""
        template = f"{kernel}({', '.join(['{}'] * len(arguments))});"
        return self.statement(header, template, *arguments, kernel=kernel, **facts)

    def statement(self, header: str, template: str, *arguments: Any, **facts: Any) -> Call:
        """Add any statement."""
        self.headers[header] = None
        self.calls.append(Call(template, list(arguments), **facts))
        return self.calls[-1]

    def open_call(self, x: Value) -> Call | None:
        """The call that made `x`, if it is the last so far and nothing else reads its result."""
        last = self.calls[-1] if self.calls else None
        if last and last.result and last.result.buffer is x.buffer and not x.buffer.shared:
            return last
        return None

    def new(self, shape: Shape, order: Sequence[int] | None = None) -> Value:
        """Room in the workspace."""
        return Value.of(Buffer(math.prod(shape)), shape, order)

    def weights(self, array: Array | None, dtype: Any = np.float32) -> Value | None:
        """A constant array; None for None."""
        if array is None:
            return None
        with np.errstate(over="raise"):
            content = np.array(to_host(array), dtype, order="C")
        return Value.of(Buffer(content.size, content=content), content.shape)

    def copy(self, source: Value, target: Value) -> None:
        """Copy between two views of the same sizes."""
        axes = copying.copy_axes(source.sizes, source.steps, target.steps)
        if len(axes) > copying.MOST_AXES:
            raise ValueError(f"C cannot move a value of shape {source.sizes}: it has too many axes")
        plan, sheets = Struct("copy_plan", [len(axes), axes]), math.prod(a[0] for a in axes[2:])
        self.call("copying.h", "copy_sheets", plan, 0, sheets, source, target)

    def viewed(self, x: Value) -> Value:
        """`x` with one step for each axis of its shape."""
        if x.reshaped_to is None:
            return x
        target = self.new(x.sizes)
        self.copy(x, target)
        return target.reshaped(x.shape)

    def arranged(self, x: Value, order: Sequence[int] | None = None) -> Value:
        """`x` contiguous, with its axes in memory in `order`, or else in the order they have."""
        x = self.viewed(x)
        order = x.order if order is None else order
        if x.lies_in(order):
            return dataclasses.replace(Value.of(x.buffer, x.sizes, order), offset=x.offset)
        target = self.new(x.sizes, order)
        self.copy(x, target)
        return target

    def embedded(
        self, x: Value, shape: Shape, region: Sequence[slice], value: float = 0.0
    ) -> Value:
        """`x` in a region of a larger array, which holds `value` elsewhere."""
        x = self.viewed(x)
        whole = self.new(shape, x.order)
        self.call("inference/combining.h", "fill", whole, whole.size, float(value))
        self.copy(x, whole.sliced(region))
        return whole

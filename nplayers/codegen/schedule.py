"""The calls that run one sample, and the buffers and views that they pass."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.native import geometry
from nplayers.native.geometry import PANEL
from nplayers.runtime import Graph, Primitive
from nplayers.runtime.sharing import Pool, sharers

from . import expanding

BYTES = "inference/bytes.h"
# The kernels of that header that have a vectorized version in simd_bytes.h.
_ON_VECTORS = {"quantize", "dequantize", "look_up", "add_bytes", "multiply_bytes", "copy_bytes"}
# Those that return whether they met a NaN.
_QUANTIZING = {"quantize", "normalize_and_quantize"}
LOST = "{lost}"
"""How a statement names the sample's flag for a NaN that became a byte, or a wrong index."""
# Starting a row costs more than a shorter one gains by being contiguous.
_SHORTEST_ROW = 8


@dataclasses.dataclass(eq=False)
class Buffer:
    """`size` numbers: of the workspace, or else `name`d, as the input and the weights are.

    A `shared` buffer has several readers, so none may have its writer do more to it. Weights with
    an `expansion` are computed from their `content` once, as the program loads.
    """

    size: int
    name: str | None = None
    content: Array | None = None
    shared: bool = False
    dtype: Any = np.float32
    expansion: expanding.Expansion | None = None

    @property
    def bytes(self) -> int:
        """The memory that it takes."""
        return self.size * int(np.dtype(self.dtype).itemsize)

    @property
    def working(self) -> bool:
        """Whether it lies in the workspace."""
        return self.name is None and self.content is None


@dataclasses.dataclass(frozen=True)
class View:
    """The numbers at `offset` + Σ index·step of a buffer, for each index in `sizes`.

    Read in C order, they form `shape`. That differs from `sizes` only after a reshape that no
    steps can express, which the next kernel may yet take as it is.
    """

    buffer: Buffer
    sizes: Shape
    steps: Shape
    offset: int = 0
    reshaped_to: Shape | None = None

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
        """A whole buffer, with its axes in memory in `order`, outermost first."""
        order = range(len(shape)) if order is None else order
        steps, step = [0] * len(shape), 1
        for axis in reversed(order):
            steps[axis], step = step, step * shape[axis]
        return cls(buffer, shape, tuple(steps))

    @property
    def shape(self) -> Shape:
        """The shape that primitives see."""
        return self.sizes if self.reshaped_to is None else self.reshaped_to

    @property
    def size(self) -> int:
        """How many numbers it has."""
        return math.prod(self.sizes)

    @property
    def dtype(self) -> Any:
        """Their type."""
        return self.buffer.dtype

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.sizes)), key=lambda axis: -self.steps[axis]))

    def lies_in(self, order: Sequence[int]) -> bool:
        """Whether the numbers are contiguous, with the axes of `sizes` in this order."""
        wanted = View.of(self.buffer, self.sizes, order).steps
        return all(n == 1 or a == b for n, a, b in zip(self.sizes, self.steps, wanted, strict=True))

    def transposed(self, axes: Sequence[int]) -> View:
        """As NumPy's `transpose`."""
        sizes, steps = (tuple(each[axis] for axis in axes) for each in (self.sizes, self.steps))
        return View(self.buffer, sizes, steps, self.offset)

    def sliced(self, region: Sequence[slice]) -> View:
        """The view with one slice of each axis."""
        kept = [range(size)[part] for size, part in zip(self.sizes, region, strict=True)]
        offset = sum(each.start * step for each, step in zip(kept, self.steps, strict=True))
        steps = tuple(each.step * step for each, step in zip(kept, self.steps, strict=True))
        return View(self.buffer, tuple(map(len, kept)), steps, self.offset + offset)

    def reshaped(self, shape: Shape) -> View:
        """The same numbers in C order in another shape."""
        runs: list[tuple[int, int]] = []
        for size, step in zip(self.sizes, self.steps, strict=True):
            if runs and runs[-1][1] == size * step:
                runs[-1] = (runs[-1][0] * size, step)
            elif size > 1:
                runs.append((size, step))
        steps, (left, step) = [], (1, 1)
        for size in reversed(shape):
            if left == 1 and runs:
                left, step = runs.pop()
            if left % size:
                return dataclasses.replace(self, reshaped_to=shape)
            steps.append(step)
            left, step = left // size, step * size
        return View(self.buffer, shape, tuple(reversed(steps)), self.offset)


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
        result: What it makes, if a later step may be fused into it.
        activation: Its activation's fields, for as long as they can still be filled in.
        grouped: Whether it serves several samples at once, where there are several.
        for_group: The header and the template of a statement that could serve several instead.
        overwrites: An input at whose very place the result may lie, if nothing reads it later.
        trails: Such an input that the result may overlap, if it starts this many bytes before it.
    """

    template: str
    arguments: Sequence[Any]
    result: View | None = None
    activation: list[Any] | None = None
    grouped: bool = False
    for_group: tuple[str, str] | None = None
    overwrites: View | None = None
    trails: tuple[View, int] | None = None


def no_activation() -> list[Any]:
    """The fields of an `activation` that changes nothing."""
    return [Word("KEEP"), 0.0, 0.0]


class Sharing(NamedTuple):
    """Whether a layer's weight `repeats` in the network, and `varies` in the samples that it gets.

    It is stored once, so its layout may then depend on no use's order in memory, or on its size.
    """

    repeats: bool = False
    varies: bool = False


class Schedule:
    """Calls in order, with the headers and the helper functions that they need.

    A `compact` one keeps the weights as small as they are, where larger ones would be quicker. One
    that is `downloaded` stores the small ones, and makes the larger ones as it loads. `sharing`
    is that of the layer whose calls are being added. One that `takes_pixels` looks for no NaN.
    """

    def __init__(self, compact: bool, downloaded: bool = False, takes_pixels: bool = False) -> None:
        self.compact, self.downloaded, self.int8_weights = compact, downloaded, False
        self.takes_pixels = takes_pixels
        self.calls: list[Call] = []
        self.headers: dict[str, None] = {"vector.h": None}
        self.functions: dict[str, str] = {}
        self.specialized: dict[tuple[str, str], tuple[Word, Struct]] = {}
        self.sharing, self._sharings, self._pool = Sharing(), dict[int, Sharing](), Pool()

    def note_sharing(self, graph: Graph, shape: Shape) -> None:
        """Find the layers of a network that share their weights, at any depth."""
        shapes = collections.defaultdict[int, set[Shape]](set)
        for step, before in graph.walk(shape):
            shapes[id(step)].add(before)
        for parts in sharers(graph):
            uses = {(type(part), before) for part in parts for before in shapes[id(part)]}
            self._sharings |= {id(part): Sharing(True, len(uses) > 1) for part in parts}

    def shares(self, step: Primitive) -> Sharing:
        """The sharing of a layer, or of the one that it wraps."""
        return self._sharings.get(id(getattr(step, "layer", step)), Sharing())

    def call(self, header: str, kernel: str, *arguments: Any, **facts: Any) -> Call:
        """Add a call of a kernel."""
        template = f"{kernel}({', '.join(['{}'] * len(arguments))});"
        return self.statement(header, template, *arguments, **facts)

    def statement(self, header: str, template: str, *arguments: Any, **facts: Any) -> Call:
        """Add any statement."""
        self.headers[header] = None
        self.calls.append(Call(template, arguments, **facts))
        return self.calls[-1]

    def specialize(self, macro: str, constants: Struct) -> Word:
        """The function that a header's macro makes for these constants. Equal layers share one."""
        name = Word(f"{macro.lower()}_{len(self.specialized)}")
        return self.specialized.setdefault((macro, repr(constants.fields)), (name, constants))[0]

    @contextlib.contextmanager
    def storing_int8(self) -> Iterator[None]:
        """Meanwhile a float layer has no bias, and whole numbers for weights, to keep as bytes."""
        self.int8_weights = True
        yield
        self.int8_weights = False

    def open_call(self, x: View) -> Call | None:
        """The call that made `x`, if it is the last so far and nothing else reads its result."""
        last = self.calls[-1] if self.calls else None
        if last and last.result and last.result.buffer is x.buffer and not x.buffer.shared:
            return last
        return None

    def new(
        self, shape: Shape, order: Sequence[int] | None = None, dtype: Any = np.float32
    ) -> View:
        """Room in the workspace."""
        return View.of(Buffer(math.prod(shape), dtype=dtype), shape, order)

    def weights(self, array: Array | None, dtype: Any = np.float32) -> View | None:
        """A constant array, whose `content` is one for all equal ones; None for None."""
        if array is None:
            return None
        with np.errstate(over="raise"):
            content = np.array(to_host(array), dtype, order="C")
        if self.downloaded and dtype == np.float32 and expanding.as_int8(content):
            whole = self.expanded(content, np.ones((1, 1)), content.size)
            return whole.reshaped(content.shape)
        flat = self._pool.array(content.reshape(-1))
        return View.of(Buffer(flat.size, content=flat, dtype=dtype), content.shape)

    def expanded(
        self, stored: Array, transform: Array, size: int, plane_step: int | None = None
    ) -> View:
        """`size` weights that a `downloaded` program makes of `stored` ones, by an `Expansion`.

        Those of int8 become int16. With no `plane_step`, the planes of each block lie together.
        """
        dtype: Any = np.int16
        scales = np.ones((len(stored), PANEL), np.float32)
        if stored.dtype != np.int8:
            with np.errstate(over="raise"):
                dtype, stored = np.float32, stored.astype(np.float32)
            stored, scales = expanding.as_int8(stored) or (stored, scales)
        plane = stored[0].size // transform.shape[1]
        steps = (plane_step, plane) if plane_step else (plane, plane * len(transform))
        arrays = stored, scales, transform.astype(np.float32)
        stored, scales, transform = (self._pool.array(np.ascontiguousarray(a)) for a in arrays)
        how = expanding.Expansion(scales, transform, steps)
        return View.of(Buffer(size, content=stored, dtype=dtype, expansion=how), (size,))

    def copy(self, source: View, target: View) -> None:
        """Copy between two views of the same sizes."""
        if source.dtype == np.uint8:
            self.each("copy_bytes", [source], target)
            return
        axes = geometry.copy_axes(source.sizes, source.steps, target.steps)
        if len(axes) > geometry.MOST_AXES:
            raise ValueError(f"C cannot move a value of shape {source.sizes}: it has too many axes")
        how, matrices = Struct("copy_plan", [len(axes), axes]), math.prod(a[0] for a in axes[2:])
        self.call("copying.h", "copy_matrices", how, 0, matrices, source, target)

    def each(self, kernel: str, inputs: Sequence[View], out: View, *constants: Any) -> Call:
        """Add one of bytes.h's element-wise kernels, on one or two inputs that broadcast."""
        axes = loop_axes([inputs[0], inputs[-1], out], out.sizes, out.order)
        if len(axes) > geometry.MOST_AXES:
            raise ValueError(f"C cannot move a value of shape {out.sizes}: it has too many axes")
        if axes[0][0] < _SHORTEST_ROW:
            axes.sort(key=lambda axis: -axis[0])
        how = Struct("walk", [len(axes), axes])
        header, name = BYTES, kernel
        if not self.compact and kernel in _ON_VECTORS:
            header, name = "inference/simd_bytes.h", f"simd_{kernel}"
        if kernel in _QUANTIZING and not self.takes_pixels:  # Compilers drop an unread check.
            name = f"{LOST} |= {name}"
        return self.call(header, name, how, *inputs, out, *constants)

    def viewed(self, x: View) -> View:
        """`x` with one step for each axis of its shape."""
        if x.reshaped_to is None:
            return x
        target = self.new(x.sizes, dtype=x.dtype)
        self.copy(x, target)
        return target.reshaped(x.shape)

    def arranged(self, x: View, order: Sequence[int] | None = None) -> View:
        """`x` contiguous, with its axes in memory in `order`, or else in the order they have."""
        x = self.viewed(x)
        order = x.order if order is None else order
        if x.lies_in(order):
            return dataclasses.replace(View.of(x.buffer, x.sizes, order), offset=x.offset)
        target = self.new(x.sizes, order, x.dtype)
        self.copy(x, target)
        return target

    def embedded(self, x: View, shape: Shape, region: Sequence[slice], value: float = 0.0) -> View:
        """`x` in a region of a larger array, which holds `value` elsewhere."""
        x = self.viewed(x)
        whole = self.new(shape, x.order, x.dtype)
        if x.dtype == np.uint8:
            self.call(BYTES, "memset", whole, int(value), whole.size)
        else:
            self.call("inference/combining.h", "fill", whole, whole.size, float(value))
        self.copy(x, whole.sliced(region))
        return whole


def loop_axes(views: Sequence[View], shape: Shape, order: Shape) -> list[Any]:
    """The nested loops over views that broadcast to `shape`, innermost first and at least one.

    Each is a size and every view's step. Axes that are contiguous in all the views are joined.
    """
    axes: list[Any] = []
    for axis in reversed(order):
        steps = [each.steps[axis] * (each.sizes[axis] > 1) for each in views]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1][0] *= shape[axis]
        elif shape[axis] > 1:
            axes.append([shape[axis], steps])
    return axes or [[1, [0] * len(views)]]


def padded(array: Array, axis: int, multiple: int) -> Array:
    """With zeros after the end of an axis, up to a multiple."""
    spare = -array.shape[axis] % multiple
    return np.pad(array, [(0, spare * (each == axis)) for each in range(array.ndim)])

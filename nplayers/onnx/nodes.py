"""An ONNX graph under construction, and formulas as its nodes."""

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.extras import require
from nplayers.folding.rules.integers import int8_rows
from nplayers.runtime.sharing import Pool


class OnnxGraph:
    """Nodes and constants, in order. A value in the graph is known by its name."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._in_int8, self._pool = False, Pool()
        self._names: dict[int, str] = {}  # Of the constants, by the `id` of their pooled arrays.
        self._fixed: set[str] = set()  # The constants, and the values that read nothing else.
        self._derived: dict[str, str] = {}

    def add(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        """Add a node, and return its output. An input is a value's name or a constant array."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"{operator}_{len(self.nodes)}"
        if self._fixed.issuperset(names):  # What is made of weights is made once too.
            key = repr((operator, names, attributes))
            if (first := self._derived.setdefault(key, output)) != output:
                return first
            self._fixed.add(output)
        self.nodes.append(
            self.onnx.helper.make_node(operator, names, [output], name=output, **attributes)
        )
        return output

    def cast(self, x: str | Array, dtype: Any) -> str:
        """`x` as a NumPy `dtype`."""
        return self.add("Cast", x, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        """`x` with samples of `shape`, and as many of them as that takes."""
        return self.add("Reshape", x, integers([-1, *shape]))

    def transpose(self, x: str, axes: Sequence[int]) -> str:
        """`x` with its axes, the batch's among them, in this order."""
        return self.add("Transpose", x, perm=list(axes))

    def total(self, values: Sequence[str]) -> str:
        """The sum of one or more values."""
        return functools.reduce(functools.partial(self.add, "Add"), values)

    def shift(self, x: str, bias: Array | None) -> str:
        """`x + bias`, if there is a bias."""
        return x if bias is None else self.add("Add", x, bias)

    @contextlib.contextmanager
    def int8_weights(self) -> Iterator[None]:
        """Meanwhile, store as int8 each matrix that is that times a scale along an outer axis."""
        self._in_int8 = True
        try:
            yield
        finally:
            self._in_int8 = False

    def _constant(self, array: Array) -> str:
        if self._in_int8 and array.dtype == np.float32 and array.ndim > 1:
            for turned in np.asarray, np.transpose:
                if found := int8_rows(turned(array)):
                    whole = found[0]
                    scales = np.float32(found[1]).reshape(-1, *[1] * (array.ndim - 1))
                    # After a DequantizeLinear, ONNX Runtime would quantize the layer's input too.
                    floats = self.cast(self._stored(turned(whole)), np.float32)
                    return self.add("Mul", floats, self._stored(turned(scales)))
        return self._stored(array)

    def _stored(self, array: Array) -> str:
        """Each distinct array is stored once. So is a matrix of weights and its transpose."""
        array = self._pool.array(np.asarray(array))
        if id(array) not in self._names:
            if array.ndim == 2 and (name := self._names.get(id(self._pool.array(array.T)))):
                return self.add("Transpose", name, perm=[1, 0])
            self._names[id(array)] = name = f"constant_{len(self.constants)}"
            self.constants.append(self.onnx.numpy_helper.from_array(array, name))
            self._fixed.add(name)
        return self._names[id(array)]


def integers(values: Sequence[int]) -> Array:
    """Sizes or axes, in the type in which ONNX takes them."""
    return np.array(values, np.int64)


def evaluate(graph: OnnxGraph, formula: str, x: str, a: float) -> str:
    """Add the nodes of `formula`, for the value `x` and the number `a`, and return their output."""
    names = {"x": x, "a": np.float32(a)}

    def visit(node: ast.expr) -> str | Array:
        match node:
            case ast.Name(id=name):
                return names[name]
            case ast.Call(func=ast.Name(id=operator), args=operands, keywords=keywords):
                attributes = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                return graph.add(operator, *map(visit, operands), **attributes)
        return np.float32(ast.literal_eval(node))

    return str(visit(ast.parse(formula, mode="eval").body))

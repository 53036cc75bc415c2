"""A network's ReSPro blocks as the matrices of the ConformalLayers paper, to look at."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nplayers.artifact import Program
from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.kernels import banded
from nplayers.layers import Module
from nplayers.layers.module import graph_of
from nplayers.layers.respro import RANGE_DEPTH
from nplayers.runtime import Block, Collapsed, Graph, Int8Weights, Join, Primitive, SplitBlock
from nplayers.runtime.graph import chain
from nplayers.runtime.primitive import Stages, as_floats, as_shape, host_float64

from .collapse.block import Collapse
from .collapse.form import bias_terms, offset
from .collapse.strategy import narrowing
from .cost import NUMPY, Target, default_memory

# What a Q that is built here may lack, as `fold`'s tolerance. It spares a deep block's last terms.
_NEGLIGIBLE = 1e-9


class _Matrices(NamedTuple):
    M: Array
    m: Array
    Q: Any
    q: Array
    k: float
    b: Array


class BlockMatrices:
    """One block, with the linear layers after it, as y = (M x + m) / (‖x‖ + xᵀQx + q·x + k) + b.

    x and y are flattened samples. All arrays are float64, and are built when first asked for. The
    paper's 1 / c, or a `Rescale`, is part of M and m. Without biases, m, q, k and b are 0.

    Attributes:
        alphas: Each ReSPro's α; None for an artifact of a release that did not record them.
        input_shape, output_shape: The shapes of x and y.
    """

    def __init__(
        self, before: Graph, stages: Stages, shape: Shape, dtype: Any, alphas: list[float] | None
    ) -> None:
        self._before, self._stages, self.alphas = before, stages, alphas
        self._shape, self._dtype = shape, dtype
        self.input_shape = before.output_shape(shape)
        self.output_shape = chain(stages).output_shape(self.input_shape)

    def inputs(self, batch: Any) -> Array:
        """x for each sample of a batch of the network's own inputs, as rows."""
        if (samples := np.asarray(to_host(batch))).shape[1:] != self._shape:
            raise ValueError(f"expected samples of {self._shape}, not a batch of {samples.shape}")
        x = self._before.run(as_floats(samples, self._dtype))
        return x.reshape(len(x), math.prod(self.input_shape)).astype(np.float64)

    @property
    def M(self) -> Array:
        """A NumPy matrix of (outputs, inputs)."""
        return self._matrices.M

    @property
    def m(self) -> Array:
        """The biases within the block, as they reach the outputs."""
        return self._matrices.m

    @property
    def Q(self) -> Any:
        """A symmetric SciPy CSR array of (inputs, inputs)."""
        return self._matrices.Q

    @property
    def q(self) -> Array:
        """The denominator's linear term."""
        return self._matrices.q

    @property
    def k(self) -> float:
        """The denominator's constant."""
        return self._matrices.k

    @property
    def b(self) -> Array:
        """The biases of the layers after the block."""
        return self._matrices.b

    def __repr__(self) -> str:
        return f"BlockMatrices({self.input_shape} -> {self.output_shape}, alphas={self.alphas})"

    @cached_property
    def _matrices(self) -> _Matrices:
        stage, *head = (_in_float64(each) for each in self._stages)
        if isinstance(stage, Block):
            exact = Target(np.dtype(np.float64), "cpu", 1, _NEGLIGIBLE, default_memory())
            option = Collapse(stage, head, self.input_shape, exact)
            if (needed := option.memory()) > exact.max_memory:
                raise ValueError(
                    f"M and Q of the block on {self.input_shape} would need at least {needed:,} "
                    "bytes, which is over half of this machine's memory"
                )
            stage = option.build(NUMPY)
        if isinstance(stage, SplitBlock):
            return _of_split(stage, self.input_shape)
        assert isinstance(stage, Collapsed)
        return _of_collapsed(stage, self.input_shape)


def respro_blocks(
    model: Module | Program, input_shape: Sequence[int] | None = None
) -> list[BlockMatrices]:
    """The ReSPro blocks of a model or a program, in order, each with its α, M and Q.

    A model needs the `input_shape` of a sample, and is taken in evaluation mode. A block that a
    program holds collapsed gives the very M and Q that it runs; any other's are built, with Q to a
    tolerance of 1e-9.
    """
    recorded: list[Any] = []
    if isinstance(model, Program):
        graph, shape = model.graph.map_arrays(to_host), model.input_shape
        if input_shape is not None and tuple(input_shape) != shape:
            raise ValueError(f"the program takes samples of {shape}, not {tuple(input_shape)}")
        recorded = [each["alphas"] for each in model.report.get("blocks", ())]
    elif not isinstance(model, Module):
        raise TypeError(f"expected a model or a program, not {type(model).__name__}")
    elif input_shape is None:
        raise ValueError("give the input_shape of one sample, such as (3, 32, 32)")
    else:
        shape = as_shape(input_shape, "input_shape")
        graph = graph_of(model, shape).map_arrays(
            lambda a: to_host(a).astype(model.dtype if a.dtype.kind == "f" else a.dtype)
        )
    found: list[BlockMatrices] = []
    for made, (primitive, inputs) in enumerate(graph.nodes, 1):
        stage = primitive.layer if isinstance(primitive, Int8Weights) else primitive
        if not isinstance(stage, Block | Collapsed | SplitBlock):
            continue
        alphas, head = recorded[len(found)] if recorded else None, list[Primitive]()
        if isinstance(stage, Block):
            head = list(narrowing(_linear_after(graph, made), graph.shapes(shape)[made]))
            if isinstance(model, Module) or len(stage.weights) <= RANGE_DEPTH:
                alphas = stage.alphas()
        before = Graph.pruned(graph.nodes, inputs[0])
        found.append(BlockMatrices(before, [stage, *head], shape, model.dtype, alphas))
    return found


def _linear_after(graph: Graph, value: int) -> Stages:
    """The chain of linear steps that alone read `value`."""
    stages = []
    while len(readers := [n for n, node in enumerate(graph.nodes, 1) if value in node.inputs]) == 1:
        stage = graph.nodes[(value := readers[0]) - 1].primitive
        if isinstance(stage, Join) or not stage.linear:
            break
        stages.append(stage)
    return stages


def _in_float64(stage: Primitive) -> Primitive:
    def plain(each: Primitive) -> Primitive:
        if isinstance(each, Int8Weights):
            return each.layer
        return each.map_inner(lambda stages: list(map(plain, stages)))

    return plain(stage).map_arrays(host_float64)


def _of_collapsed(stage: Collapsed, shape: Shape) -> _Matrices:
    from scipy import sparse

    (outputs, size), layout = stage.numerator.shape, stage.layout(shape)
    blocks = stage.form
    for axis, (tiles, middle) in enumerate(zip(layout.blocks[:2], stage.middle, strict=True)):
        uses = np.ones(blocks.shape[axis], int)
        uses[middle] += tiles - len(uses)
        blocks = blocks.repeat(uses, axis)
    own, window = banded.places(layout, shape)
    across, down, row, column = np.nonzero(blocks)
    places = own[across, down, row], window[across, down, column]
    # The last row and column are those of the zeros around the image.
    half = sparse.csr_array((blocks[across, down, row, column], places), (size + 1, size + 1))
    half = half[:size, :size] * (stage.form_scale / 2)

    def vector(array: Array | None, length: int, factor: float = 1.0) -> Array:
        return np.zeros(length) if array is None else array * factor

    return _Matrices(
        M=stage.numerator * stage.scale,
        m=vector(stage.numerator_bias, outputs, stage.scale),
        Q=(half + half.T).tocsr(),
        q=vector(stage.form_bias, size, stage.form_scale),
        k=stage.constant,
        b=vector(stage.bias, outputs),
    )


def _of_split(stage: SplitBlock, shape: Shape) -> _Matrices:
    """The rest's, for z = P x + p, with the front's own terms added."""
    from scipy import sparse

    front, size = stage.front, math.prod(shape)
    M, m, Q, q, k, b = _of_collapsed(stage.rest, front.output_shape(shape))
    P, own = sparse.identity(size, np.float64, "csr"), sparse.csr_array((size, size))
    segments = zip(front.chains, (*front.weights, 0), front.boundaries(shape), strict=False)
    for segment, weight, before in segments:
        P = segment.matrix(before) @ P
        own = own + weight * (P.T @ P)
    p, (linear, constant) = offset(front.inner(), shape), bias_terms(front, shape)
    p = np.zeros(P.shape[0]) if p is None else p
    return _Matrices(
        M=M @ P,
        m=M @ p + m,
        Q=sparse.csr_array(own + P.T @ Q @ P),
        q=P.T @ (2 * (Q @ p) + q) + (0 if linear is None else linear),
        k=float(p @ (Q @ p) + q @ p + k + constant),
        b=b,
    )

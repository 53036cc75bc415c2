"""The ONNX nodes for each kind of primitive.

As in the runtime, the numbers of which a sample has one are float64, in columns of shape (N, 1):
the squares of a deep block are out of float32's range.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from nplayers import runtime
from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.kernels import banded, pooling
from nplayers.kernels.window import Axes, Window
from nplayers.runtime import Collapsed

from . import nodes
from .nodes import OnnxGraph, integers


@functools.singledispatch
def convert(stage: runtime.Primitive, graph: OnnxGraph, x: str, shape: Shape) -> str:
    """Add a float32 primitive for a batch `x` with samples of `shape`, and give its output."""
    raise _unknown(stage)


@convert.register
def _convolution(stage: runtime.Convolution, graph: OnnxGraph, x: str, shape: Shape) -> str:
    steps, pads = _steps(stage.window), stage.padding * 2
    return graph.add("Conv", x, *stage.arrays(), group=stage.groups, pads=pads, **steps)


@convert.register
def _transposed(
    stage: runtime.TransposedConvolution, graph: OnnxGraph, x: str, shape: Shape
) -> str:
    # ONNX Runtime refuses an output_padding that reaches the stride, as PyTorch's may. So cut that
    # much less from the end, and where that is not enough, lengthen the kernel with zeros.
    ends = np.subtract(stage.padding, stage.output_padding)
    taps = np.maximum(0, -(ends // stage.dilation))
    weight = np.pad(stage.weight, [(0, 0), (0, 0), *((0, count) for count in taps)])
    pads = [*stage.padding, *(ends + taps * stage.dilation).tolist()]
    y = graph.add("ConvTranspose", x, weight, group=stage.groups, pads=pads, **_steps(stage.window))
    return graph.shift(y, _by_channel(stage.bias, shape))


@convert.register
def _tensor(stage: runtime.TensorConvolution, graph: OnnxGraph, x: str, shape: Shape) -> str:
    channels, height, width = shape[:3]
    kept, image = math.prod(stage.kept(shape)), stage.image_shape(shape)
    result = stage.output_shape(shape)
    x = graph.reshape(x, (channels, height * width, kept, math.prod(stage.contract)))
    images = graph.reshape(graph.transpose(x, (0, 3, 1, 4, 2)), image)
    y = convert(stage.plain, graph, images, image)
    y = graph.reshape(y, (kept, result[0], math.prod(stage.produce), result[1] * result[2]))
    return graph.reshape(graph.transpose(y, (0, 2, 4, 1, 3)), result)


@convert.register
def _average_pool(stage: runtime.AveragePool, graph: OnnxGraph, x: str, shape: Shape) -> str:
    axes, with_padding = stage.axes(shape), bool(stage.count_include_pad)
    y = graph.add(
        "AveragePool",
        x,
        kernel_shape=stage.kernel_size,
        strides=stage.stride,
        pads=[*stage.padding, *end_padding(axes)],
        count_include_pad=int(with_padding),
    )
    if with_padding and stage.ceil_mode:  # What a window overhangs does not count as padding.
        divisors = pooling.divisors(axes, True, np, np.float32)
        y = graph.add("Mul", y, math.prod(stage.kernel_size) / divisors)
    return y


@convert.register
def _max_pool(stage: runtime.MaxPool, graph: OnnxGraph, x: str, shape: Shape) -> str:
    # A dilated window may need more padding than ONNX Runtime's MaxPool accepts.
    pads = [0, 0, *stage.padding, 0, 0, *end_padding(stage.axes(shape))]
    if any(pads):
        x = graph.add("Pad", x, integers(pads), np.float32(-np.inf))
    return graph.add("MaxPool", x, kernel_shape=stage.kernel_size, **_steps(stage.window))


@convert.register
def _dense(stage: runtime.Dense, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.shift(graph.add("MatMul", x, stage.weight.T), stage.bias)


@convert.register
def _scale_shift(stage: runtime.ScaleShift, graph: OnnxGraph, x: str, shape: Shape) -> str:
    scaled = graph.add("Mul", x, _by_channel(stage.scale, shape))
    return graph.shift(scaled, _by_channel(stage.bias, shape))


@convert.register
def _rectifier(stage: runtime.Rectifier, graph: OnnxGraph, x: str, shape: Shape) -> str:
    if stage.slope is None:
        return graph.add("Relu", x)
    return graph.add("PRelu", x, _by_channel(stage.slope, shape))


@convert.register
def _clip(stage: runtime.Clip, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.add("Clip", x, np.float32(stage.low), np.float32(stage.high))


@convert.register
def _binarize(stage: runtime.Binarize, graph: OnnxGraph, x: str, shape: Shape) -> str:
    not_negative = graph.add("GreaterOrEqual", x, np.float32(0))
    return graph.add("Where", not_negative, np.float32(1), np.float32(-1))


@convert.register
def _reshape(stage: runtime.Reshape, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.reshape(x, stage.shape)


@convert.register
def _transpose(stage: runtime.Transpose, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.transpose(x, [0, *(axis + 1 for axis in stage.axes)])


@convert.register
def _elementwise(stage: runtime.Elementwise, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return nodes.evaluate(graph, FUNCTIONS[stage.function].onnx, x, stage.parameter)


@convert.register
def _affine(stage: runtime.Affine, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.shift(graph.add("Mul", x, stage.scale), stage.bias)


@convert.register
def _constant(stage: runtime.Constant, graph: OnnxGraph, x: str, shape: Shape) -> str:
    sizes = graph.add("Concat", graph.add("Shape", x, end=1), integers(stage.shape), axis=0)
    values = np.float32(0) if stage.bias is None else stage.bias.reshape(stage.shape)
    return graph.add("Expand", values, sizes)


@convert.register
def _reduce(stage: runtime.Reduce, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.add(f"Reduce{stage.operation.title()}", x, integers(stage.axes) + 1)


@convert.register
def _softmax(stage: runtime.Softmax, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.add("LogSoftmax" if stage.log else "Softmax", x, axis=stage.axis + 1)


@convert.register
def _slice(stage: runtime.Slice, graph: OnnxGraph, x: str, shape: Shape) -> str:
    axes = range(1, len(shape) + 1)
    return graph.add("Slice", x, *map(integers, (stage.start, stage.stop, axes, stage.step)))


@convert.register
def _pad(stage: runtime.Pad, graph: OnnxGraph, x: str, shape: Shape) -> str:
    pads = integers([0, *stage.before, 0, *stage.after])
    # ONNX Runtime 1.20 merges a Pad of +0 into the next pool's own, which has another meaning.
    return graph.add("Pad", x, pads, np.float32(stage.value or -0.0))


@convert.register
def _take(stage: runtime.Take, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return graph.add("Gather", x, integers(stage.indices), axis=stage.axis + 1)


@convert.register
def _embedding(stage: runtime.Embedding, graph: OnnxGraph, x: str, shape: Shape) -> str:
    # Gather refuses an index past the end, but would count a negative one from there.
    x = graph.add("Where", graph.add("Less", x, np.float32(0)), np.float32(len(stage.weight)), x)
    return graph.add("Gather", stage.weight, graph.cast(x, np.int64))


@convert.register
def _graph(stage: runtime.Graph, graph: OnnxGraph, x: str, shape: Shape) -> str:
    values, shapes = [x], stage.shapes(shape)
    for primitive, inputs in stage.nodes:
        read = [values[each] for each in inputs]
        values.append(convert_node(primitive, graph, read, shapes[inputs[0]]))
    return values[-1]


@convert.register
def _int8_weights(stage: runtime.Int8Weights, graph: OnnxGraph, x: str, shape: Shape) -> str:
    with graph.int8_weights():
        return convert(stage.layer, graph, x, shape)


def convert_node(
    stage: runtime.Primitive, graph: OnnxGraph, inputs: list[str], shape: Shape
) -> str:
    """As `convert`, for a primitive that may be a join. `shape` is that of the first input."""
    if isinstance(stage, runtime.Join):
        return _join(stage, graph, inputs)
    return convert(stage, graph, inputs[0], shape)


def _join(join: runtime.Join, graph: OnnxGraph, inputs: list[str]) -> str:
    match join:
        case runtime.Add():
            return graph.total(inputs)
        case runtime.Multiply():
            return functools.reduce(functools.partial(graph.add, "Mul"), inputs)
        case runtime.MatMul():
            return graph.add("MatMul", *inputs)
        case runtime.Concat(axis=axis):
            return graph.add("Concat", *inputs, axis=axis + 1)
        case runtime.Where():
            condition, chosen, other = inputs
            return graph.add("Where", graph.add("Equal", condition, np.float32(0)), other, chosen)
    raise _unknown(join)


@convert.register
def _block(stage: runtime.Block, graph: OnnxGraph, x: str, shape: Shape) -> str:
    z, o = _fraction(stage, graph, x, shape)
    return graph.reshape(_divide(graph, z, stage.scale, o), stage.output_shape(shape))


@convert.register
def _collapsed(stage: runtime.Collapsed, graph: OnnxGraph, x: str, shape: Shape) -> str:
    return _collapse(graph, stage, x, shape, _norms(graph, x))


@convert.register
def _split_block(stage: runtime.SplitBlock, graph: OnnxGraph, x: str, shape: Shape) -> str:
    z, o = _fraction(stage.front, graph, x, shape)
    return _collapse(graph, stage.rest, z, stage.front.output_shape(shape), o)


def _fraction(block: runtime.Block, graph: OnnxGraph, x: str, shape: Shape) -> tuple[str, str]:
    """A block's numerator and denominator."""
    boundaries = block.boundaries(shape)
    o = _norms(graph, x)
    for segment, before, weight in zip(block.chains, boundaries, block.weights, strict=False):
        x = convert(segment, graph, x, before)
        o = _add_term(graph, o, weight, _squared_norms(graph, x))
    return convert(block.chains[-1], graph, x, boundaries[-2]), o


def _squared_norms(graph: OnnxGraph, x: str) -> str:
    """‖x‖² for each sample."""
    return graph.add("ReduceSumSquare", _double_rows(graph, x), integers([1]))


def _norms(graph: OnnxGraph, x: str) -> str:
    """‖x‖ for each sample."""
    return graph.add("Sqrt", _squared_norms(graph, x))


def _add_term(graph: OnnxGraph, o: str, weight: float, term: str) -> str:
    """o + weight · term."""
    return graph.add("Add", o, graph.add("Mul", term, np.float64(weight)))


def _divide(graph: OnnxGraph, z: str, scale: float, o: str) -> str:
    """scale · z / o, and 0 where o is 0, with each sample flattened."""
    zero = np.float64(0)
    factors = graph.add("Div", np.float64(scale), o)
    factors = graph.add("Where", graph.add("Equal", o, zero), zero, factors)
    return graph.cast(graph.add("Mul", _double_rows(graph, z), factors), np.float32)


def _collapse(graph: OnnxGraph, stage: Collapsed, x: str, shape: Shape, start: str) -> str:
    """A collapsed block's output, where `start` is the first term of its denominator."""
    flat = graph.add("Flatten", x)
    o = graph.add("Add", start, np.float64(stage.constant))
    o = _add_term(graph, o, stage.form_scale, _quadratic(graph, flat, stage, shape))
    if stage.form_bias is not None:
        linear = graph.cast(graph.add("MatMul", flat, stage.form_bias[:, None]), np.float64)
        o = _add_term(graph, o, stage.form_scale, linear)
    z = graph.shift(graph.add("MatMul", flat, stage.numerator.T), stage.numerator_bias)
    return graph.reshape(graph.shift(_divide(graph, z, stage.scale, o), stage.bias), stage.shape)


def _quadratic(graph: OnnxGraph, flat: str, stage: Collapsed, shape: Shape) -> str:
    """xᵀQx for each flattened sample of `shape`: Σ tileᵀ · block · window, as in `banded`."""
    tiles, windows = banded.places(stage.layout(shape), shape)
    # With the batch last, gathering copies runs of numbers, and a block multiplies all samples.
    columns = graph.transpose(graph.add("Pad", flat, integers([0, 0, 0, 1])), (1, 0))
    (across, down), (first, second) = tiles.shape[:2], stage.middle
    sums = []
    for (a, stored_a), (d, stored_d) in itertools.product(
        banded.runs(range(across), across, stage.form.shape[0], first),
        banded.runs(range(down), down, stage.form.shape[1], second),
    ):
        blocks = stage.form[stored_a, stored_d]
        products = graph.add("MatMul", blocks, graph.add("Gather", columns, windows[a, d]))
        terms = graph.add("Mul", products, graph.add("Gather", columns, tiles[a, d]))
        terms = graph.cast(terms, np.float64)
        sums.append(graph.add("ReduceSum", terms, integers([0, 1, 2]), keepdims=0))
    return graph.reshape(graph.total(sums), [1])


def _double_rows(graph: OnnxGraph, x: str) -> str:
    return graph.cast(graph.add("Flatten", x), np.float64)


def _unknown(stage: runtime.Primitive) -> TypeError:
    return TypeError(
        f"{type(stage).__name__} has no ONNX form: lower to the primitives of nplayers.runtime"
    )


def _steps(window: Window) -> dict[str, Any]:
    return {"strides": window.stride, "dilations": window.dilation}


def end_padding(axes: Axes) -> list[int]:
    """What the last window needs. It replaces `ceil_mode`, on which ONNX's runtimes disagree."""
    return [max(0, axis.start + axis.extent - axis.size) for axis in axes]


def _by_channel(values: Array | None, shape: Shape) -> Array | None:
    """`values`, shaped to broadcast along the first axis of samples of `shape`."""
    return None if values is None else values.reshape(-1, *(1,) * (len(shape) - 1))

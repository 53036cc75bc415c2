"""The primitives that layers lower to, and the graph that joins them."""

from .activations import Binarize, Clip, Elementwise, Rectifier, Reduce, Softmax
from .affine import Affine, Constant, Dense, ScaleShift
from .convolution import AveragePool, Convolution, MaxPool, TensorConvolution, TransposedConvolution
from .embedding import Embedding
from .graph import Graph, Node, Skip
from .joins import Add, Concat, MatMul, Multiply, Where
from .primitive import Join, Primitive, ShapeError
from .quantized import (
    Dequantize,
    Int8Weights,
    IntegerAdd,
    IntegerAveragePool,
    IntegerConvolution,
    IntegerDense,
    IntegerMultiply,
    Lookup,
    Quantize,
    ResidualConvolution,
)
from .recurrent import Recurrent
from .respro import Block, Collapsed, SplitBlock, Stencil
from .shaping import Pad, Reshape, Slice, Take, Transpose
from .spectra import LogMel, Spectrogram

__all__ = [
    "Add",
    "Affine",
    "AveragePool",
    "Binarize",
    "Block",
    "Clip",
    "Collapsed",
    "Concat",
    "Constant",
    "Convolution",
    "Dense",
    "Dequantize",
    "Elementwise",
    "Embedding",
    "Graph",
    "Int8Weights",
    "IntegerAdd",
    "IntegerAveragePool",
    "IntegerConvolution",
    "IntegerDense",
    "IntegerMultiply",
    "Join",
    "LogMel",
    "Lookup",
    "MatMul",
    "MaxPool",
    "Multiply",
    "Node",
    "Pad",
    "Primitive",
    "Quantize",
    "Rectifier",
    "Recurrent",
    "Reduce",
    "Reshape",
    "ResidualConvolution",
    "ScaleShift",
    "ShapeError",
    "Skip",
    "Slice",
    "Softmax",
    "Spectrogram",
    "SplitBlock",
    "Stencil",
    "Take",
    "TensorConvolution",
    "Transpose",
    "TransposedConvolution",
    "Where",
]

KINDS: dict[str, type[Primitive]] = {
    each.kind: each for each in map(globals().__getitem__, __all__) if hasattr(each, "kind")
}
"""The primitives above by their names in a file, which can hold no others."""

"""The primitives that layers lower to, and the graph that joins them."""

from .activations import Binarize, Clip, Elementwise, Rectifier, Reduce, Softmax
from .affine import Affine, Constant, Dense, ScaleShift
from .convolution import AveragePool, Convolution, MaxPool, TensorConvolution, TransposedConvolution
from .graph import Graph, Node
from .joins import Add, Concat, Multiply, Where
from .primitive import Join, Primitive, ShapeError
from .respro import Block, Collapsed, SplitBlock, Stencil
from .shaping import Pad, Reshape, Slice, Take, Transpose
from .skip import Skip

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
    "Elementwise",
    "Graph",
    "Join",
    "MaxPool",
    "Multiply",
    "Node",
    "Pad",
    "Primitive",
    "Rectifier",
    "Reduce",
    "Reshape",
    "ScaleShift",
    "ShapeError",
    "Skip",
    "Slice",
    "Softmax",
    "SplitBlock",
    "Stencil",
    "Take",
    "TensorConvolution",
    "Transpose",
    "TransposedConvolution",
    "Where",
]

"""The primitives that layers lower to, and the graph that joins them."""

from .activations import Reduce, Softmax
from .affine import Affine, Constant, Dense, ScaleShift
from .block import Block
from .checks import ShapeError
from .convolution import Convolution, TensorConvolution, TransposedConvolution
from .graph import Graph, Node
from .joins import Add, Concat, Multiply, Where
from .pointwise import Binarize, Clip, Elementwise, Rectifier
from .pooling import AveragePool, MaxPool
from .primitive import Join, Primitive
from .respro import Collapsed, SplitBlock, Stencil
from .shaping import Pad, Slice, Take
from .shaping_runtime import Reshape, Transpose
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

"""The primitives that layers lower to, and a program of them: run, save, load."""

from .affine import Affine, Constant, Dense, ScaleShift
from .block import Block
from .checks import ShapeError
from .collapsed import Collapsed, SplitBlock, Stencil
from .convolution import Convolution, TensorConvolution, TransposedConvolution
from .graph import Graph, Node
from .indexing import Pad, Slice, Take
from .inputs import as_floats
from .joins import Add, Concat, Multiply, Where
from .pointwise import Binarize, Clip, Elementwise, Rectifier
from .pooling import AveragePool, MaxPool
from .predicting import Prediction
from .primitive import Join, Primitive
from .program import Program, load
from .reduction import Reduce, Softmax
from .shaping import Reshape, Transpose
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
    "Prediction",
    "Primitive",
    "Program",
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
    "as_floats",
    "load",
]

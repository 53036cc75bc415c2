"""The primitives that layers lower to, and a program of them: run, save, load."""

from .affine import Dense, ScaleShift
from .block import Block, Collapsed
from .checks import ShapeError
from .convolution import Convolution, TensorConvolution, TransposedConvolution
from .pointwise import Binarize, Clip, Rectifier
from .pooling import AveragePool, MaxPool
from .primitive import Primitive
from .program import Program, as_floats, load
from .shaping import Reshape, Transpose
from .skip import Skip

__all__ = [
    "AveragePool",
    "Binarize",
    "Block",
    "Clip",
    "Collapsed",
    "Convolution",
    "Dense",
    "MaxPool",
    "Primitive",
    "Program",
    "Rectifier",
    "Reshape",
    "ScaleShift",
    "ShapeError",
    "Skip",
    "TensorConvolution",
    "Transpose",
    "TransposedConvolution",
    "as_floats",
    "load",
]

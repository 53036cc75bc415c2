"""Products of matrices with a short side in C."""

from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size

from .. import dense
from ..buffers import empty
from .calling import pointer, replaces, require, run, steps, strided_pointer

# Matrices whose sides are all longer than this are left to BLAS, which blocks for every cache.
_SHORT_SIDE = 256


@replaces(dense.matmul)
def _matmul(a: Array, b: Array) -> Array:
    (height, depth), width = a.shape, b.shape[-1]
    require(height > 1 and min(height, depth, width) <= _SHORT_SIDE)
    arrays = strided_pointer(a, a.shape), strided_pointer(b, (depth, width))
    sizes, out = (Size * 7)(height, depth, width, *steps(a), *steps(b)), empty((height, width), a)
    run("matmul", sizes, *arrays, pointer(out, out.shape))
    return out

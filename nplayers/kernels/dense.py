"""Matrix products on the kernels' own threads."""

from nplayers.autograd.backend import Array, array_module, replaceable, reshaped

from .buffers import empty
from .threads import map_tiles, tiles

# Multiply-adds in a tile. Less work than this is done before another thread has woken.
_TILE_WORK = 1 << 23


def linear(x: Array, matrix: Array, bias: Array | None = None) -> Array:
    """x @ matrix + bias over the last axis of x."""
    y = matmul(reshaped(x, (-1, x.shape[-1])), matrix, bias)
    return y.reshape(*x.shape[:-1], matrix.shape[1])


@replaceable
def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """a @ b + bias for two matrices. Plain `@` would wake BLAS's threads, which then spin."""
    xp, (height, depth), width = array_module(a), a.shape, b.shape[1]
    out = empty((height, width), a)
    if not out.size:
        return out
    # Each tile packs the whole of the other operand again, so there are few of them.
    work = max(_TILE_WORK, height * depth * width // 8)
    if height >= width:
        parts = tiles(height, depth * width, a, work)
        map_tiles(lambda rows: xp.matmul(a[rows], b, out=out[rows]), parts, a)
    else:
        parts = tiles(width, depth * height, a, work)
        map_tiles(lambda columns: xp.matmul(a, b[:, columns], out=out[:, columns]), parts, a)
    if bias is not None:
        out += bias
    return out

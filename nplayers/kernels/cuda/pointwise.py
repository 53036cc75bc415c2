"""GELU, in one launch for each pass. Its plain form is a long polynomial, as NumPy has no erfc."""

from nplayers.autograd.backend import Array
from nplayers.autograd.elementwise import FUNCTIONS, Function

from .. import pointwise
from ..buffers import empty
from ..layout import Rows
from .checking import replaces
from .launching import launch


@replaces(pointwise.evaluate)
def _evaluate(x: Array, function: Function, parameter: float) -> Array:
    return _map("gelu", function, x)


@replaces(pointwise.gradient)
def _gradient(x: Array, y: Array, g: Array, function: Function, parameter: float) -> Array:
    return _map("gelu_gradient", function, x, g) if g.dtype == x.dtype else NotImplemented


def _map(kernel: str, function: Function, x: Array, *others: Array) -> Array:
    if function != FUNCTIONS["gelu"] or not x.ndim:
        return NotImplemented
    rows, out = Rows(x), empty((x.size,), x)
    launch(kernel, x.size, x, x.size, *map(rows.flat, (x, *others)), out)
    return rows.restore(out)

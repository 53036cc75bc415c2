"""A BatchNorm's output, left pending so that a sum and a clip after it can share its one pass."""

from typing import Any

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, Shape, device_of
from nplayers.kernels import channels
from nplayers.kernels.channels import Limits


class Pending(Tensor):
    """scale·x + shift, and perhaps an addend, which is computed when `data` is first read.

    Its place on the tape is an ordinary tensor's, so its gradient can be asked for as usual.
    """

    __slots__ = ("_terms",)

    def __init__(self, recorded: Tensor, *terms: Array) -> None:
        """`recorded` is the op's result, with x standing in for its data."""
        super().__init__(recorded.data, recorded.requires_grad)
        self._node, self._terms = recorded._node, terms
        del self.data

    def __getattr__(self, name: str) -> Array:
        if name != "data":
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self.data = self._computed(None)
        return self.data

    @property
    def shape(self) -> Shape:
        return tuple(self._like.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self._like.dtype

    @property
    def device(self) -> str:
        return device_of(self._like)

    def __add__(self, other: Any) -> Tensor:
        if len(self._terms) == 3 and isinstance(other, Tensor) and not other.symbolic:
            addend = other.data
            fits = (other.shape, other.dtype, other.device) == (self.shape, self.dtype, self.device)
            # A leaf's array is the user's, who might change it before this is computed.
            if fits and self._terms and not other.is_leaf:
                recorded = record(addend, [self, other], lambda g: [g, g])
                return Pending(recorded, *self._terms, addend)
        return super().__add__(other)

    __radd__ = __add__

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            super().__setattr__("_terms", ())
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return repr(self._unshared())

    @property
    def _like(self) -> Array:
        return self._terms[0] if self._terms else self.data

    def _computed(self, limits: Limits | None) -> Array:
        x, scale, shift, *addend = self._terms
        if addend:
            return channels.scale_shift_add(x, scale, shift, addend[0], limits)
        return channels.scale_shift(x, scale, shift, limits)


def clipped_at_once(x: Tensor, limits: Limits) -> Array | None:
    """x between the limits, if x is still pending."""
    return x._computed(limits) if isinstance(x, Pending) and x._terms else None

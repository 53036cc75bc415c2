"""What the layers share that `fit` sets from data: catching their input, and setting buffers."""

from collections.abc import Callable

import numpy as np

from nplayers.autograd.backend import Array, to_device

from .module import Module


class Reached(Exception):
    """Ends a forward pass at a layer, with its input."""


class Intercepting:
    """For a layer whose `forward` raises `Reached` while `_intercepting` is set."""

    _intercepting = False

    def input_within(self, forward: Callable[[], object]) -> Array | None:
        """What reaches this layer during `forward`, which is cut short there."""
        self._intercepting = True
        try:
            forward()
        except Reached as reached:
            return reached.args[0]
        finally:
            self._intercepting = False
        return None


def assign(layer: Module, **values: object) -> None:
    """Set buffers, which keep their shape, type and device."""
    for name, value in values.items():
        buffer = getattr(layer, name)
        array = np.asarray(value, buffer.dtype).reshape(buffer.shape)
        buffer.data = to_device(array, buffer.device)

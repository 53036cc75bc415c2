"""The module that an ONNX file becomes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Shape
from nplayers.layers import Buffer, Module


@dataclass(frozen=True)
class Slot:
    """An argument that is computed: 0 is the input, and i + 1 the result of step i."""

    index: int


@dataclass(frozen=True)
class Step:
    """A call of a layer or a function. Arguments that are no `Slot` are passed as they are."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]


class Imported(Module):
    """A network from `from_onnx`: `forward` applies the file's operators in order.

    Attributes:
        input_shape: The shape of one sample, in the file's own axis order.
        layers: The convolutions, normalisations and so on, in order. The last is usually the head.
        constants: The arrays in its arithmetic, such as a bias that is added by itself.
        probabilities: Whether it ends in a softmax.
        metadata: The file's own table of text.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        input_shape: Shape,
        probabilities: bool,
        metadata: Mapping[str, str],
    ) -> None:
        self.input_shape, self.probabilities = input_shape, probabilities
        self.metadata = dict(metadata)
        self.layers = [step.function for step in steps if isinstance(step.function, Module)]
        arguments = (each for step in steps for each in step.arguments)
        self.constants = [each for each in arguments if isinstance(each, Parameter | Buffer)]
        self._steps = list(steps)
        self._last_use = {
            each.index: place
            for place, step in enumerate(steps)
            for each in step.arguments
            if isinstance(each, Slot)
        }

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.input_shape:
            wanted = ", ".join(map(str, ("N", *self.input_shape)))
            raise ValueError(f"the model got shape {x.shape}, but expects ({wanted})")
        live = {0: x}
        for place, step in enumerate(self._steps):
            x = step.function(*(live[a.index] if type(a) is Slot else a for a in step.arguments))
            live = {index: y for index, y in live.items() if self._last_use.get(index, 0) > place}
            live[place + 1] = x
        return x

    def config(self) -> dict[str, Any]:
        return {"type": "from_onnx"}

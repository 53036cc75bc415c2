"""The module that an ONNX file becomes, and the layer that prepares images for it."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Shape
from nplayers.autograd.tensor import unshared
from nplayers.datasets.images.preprocessing import is_image_shape
from nplayers.layers import Buffer, Linear, Module
from nplayers.runtime.primitive import check_batch

from .reading import Entry


@dataclass(frozen=True)
class Slot:
    """An argument that is computed: 0 is the input, and i + 1 the result of operation i."""

    index: int


@dataclass(frozen=True)
class Operation:
    """A call of a layer or a function. Arguments that are no `Slot` are passed as they are."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class _Held:
    """A place in a model's `layers` or `constants`, so that what is put there is used."""

    among: str
    index: int


class Imported(Module, buildable=False):
    """A network from `from_onnx`: `forward` applies the file's operators in order.

    Attributes:
        input_shape: The shape of one sample, in the file's own axis order.
        layers: The convolutions, normalizations and so on, in order. The last is usually the head.
            Each may be replaced.
        constants: The arrays in its arithmetic, such as a bias that is added by itself.
        probabilities: Whether it ends in a softmax.
        metadata: The file's own table of text.
        entry, output: The file's input, and the name of the value that this computes.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        entry: Entry,
        output: str,
        probabilities: bool,
        metadata: Mapping[str, str],
    ) -> None:
        self.entry, self.output = entry, output
        self.input_shape, self.probabilities = entry.sample, probabilities
        self.metadata = dict(metadata)
        self.layers: list[Module] = []
        self.constants: list[Tensor] = []
        self._calls = [
            tuple(map(self._hold, (operation.function, *operation.arguments)))
            for operation in operations
        ]
        for place, (before, operation) in enumerate(itertools.pairwise(operations), 1):
            if _adds_bias(operation, before, place):
                self._calls[place] = (_add_bias, self._calls[place - 1][0], *self._calls[place][1:])
        self._counts = len(self.layers), len(self.constants)
        self._last_use = {
            each.index: place
            for place, operation in enumerate(operations)
            for each in operation.arguments
            if isinstance(each, Slot)
        }

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > 2 and (math.prod(x.shape[1:]),) == self.input_shape:
            x = x.flatten(1)  # A file that takes rows takes images too.
        check_batch(x, self.input_shape)
        if (len(self.layers), len(self.constants)) != self._counts:
            raise ValueError(
                "an imported model's layers and constants can be replaced, but not added or "
                "removed: put Identity() in a layer's place, or wrap the model in a Sequential"
            )
        live = {0: x}

        def fetch(part: Any) -> Any:
            if type(part) is _Held:
                return getattr(self, part.among)[part.index]
            # A layer that was put in may work in place, and other operations may need its input.
            return unshared(live[part.index]) if type(part) is Slot else part

        for place, (function, *arguments) in enumerate(self._calls):
            x = fetch(function)(*map(fetch, arguments))
            live = {index: y for index, y in live.items() if self._last_use.get(index, 0) > place}
            live[place + 1] = x
        return x

    def config(self) -> dict[str, Any]:
        return {"type": "from_onnx"}

    def _hold(self, part: Any) -> Any:
        if not isinstance(part, Module | Parameter | Buffer):
            return part
        among = "layers" if isinstance(part, Module) else "constants"
        getattr(self, among).append(part)
        return _Held(among, len(getattr(self, among)) - 1)


def _adds_bias(add: Operation, before: Operation, place: int) -> bool:
    """Whether `add`, at `place`, is the bias of a dense layer that the file wrote without one."""
    layer = before.function
    if add.function is not operator.add or not isinstance(layer, Linear) or layer.bias is not None:
        return False
    slots = [each for each in add.arguments if type(each) is Slot]
    sizes = [(each.size, each.shape[-1]) for each in add.arguments if isinstance(each, Parameter)]
    return slots == [Slot(place)] and sizes == [(layer.out_features,) * 2]


def _add_bias(layer: Module, *operands: Tensor) -> Tensor:
    """Add the file's bias, unless the layer is now one with its own, or of another width."""
    y, bias = sorted(operands, key=lambda each: isinstance(each, Parameter | Buffer))
    is_own = getattr(layer, "bias", None) is None and y.shape[-1] == bias.size
    return y + bias if is_own else y


class ImageInput(Module, buildable=False):
    """From pixels of 0 to 1, channels first, to what a file with samples of `file_shape` takes.

    Black and white become `pixels`. From that `mean` is taken, and the rest is divided by `std`:
    each has one number, or one for each channel in the file's order, which `bgr` makes blue first.
    """

    def __init__(
        self,
        file_shape: Shape,
        pixels: Sequence[float] = (0, 1),
        mean: Sequence[float] = (0,),
        std: Sequence[float] = (1,),
        channels_last: bool = False,
        bgr: bool = False,
    ) -> None:
        if channels_last and (len(file_shape) != 3 or file_shape[2] > 4):
            raise ValueError(f"--channels-last needs samples (H, W, C), and these are {file_shape}")
        self.channels_last, self.bgr = channels_last, bgr
        self.input_shape = (file_shape[2], *file_shape[:2]) if channels_last else file_shape
        for flag, numbers in ("--mean", mean), ("--std", std):
            if len(numbers) not in (1, self.input_shape[0]):
                raise ValueError(
                    f"{flag} has {len(numbers)} numbers, and samples of shape {self.input_shape} "
                    f"have {self.input_shape[0]} channels{self.hint}"
                )
        black, white = pixels
        if not np.isfinite([*pixels, *mean, *std]).all() or black == white or min(std) <= 0:
            raise ValueError(
                "--pixels needs two numbers that differ, --std positive ones, all finite"
            )
        by_channel = (-1, *(1,) * (len(file_shape) - 1))
        means, stds = (np.reshape(each, by_channel) for each in (mean, std))
        self.scale = Buffer(((white - black) / stds).astype(np.float32))
        self.shift = Buffer(((black - means) / stds).astype(np.float32))
        self._rescales = bool((self.scale.data != 1).any() or self.shift.data.any())

    @property
    def hint(self) -> str:
        """What to add to a message, if the channels seem to be last and nobody has said so."""
        shape = self.input_shape
        seems_last = is_image_shape(shape[::-1]) and not is_image_shape(shape)
        return ": add --channels-last" if seems_last else ""

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, [2, 1, 0]] if self.bgr else x
        x = x * self.scale + self.shift if self._rescales else x
        return x.transpose(0, 2, 3, 1) if self.channels_last else x

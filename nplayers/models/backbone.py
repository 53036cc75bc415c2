"""What the networks with pretrained weights share: a body that gives features, and a head."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from nplayers.autograd import Tensor
from nplayers.layers import Identity, Module, Normalize


class Backbone(Module):
    """An image classifier, whose `head` is its only layer after `features`."""

    head_name: ClassVar[str]
    """The head's attribute, and so the start of its keys in a file of weights."""

    in_channels: int
    num_classes: int

    def features(self, x: Tensor) -> Tensor:
        """One vector for each image: what the head takes."""
        raise NotImplementedError

    @property
    def head(self) -> Any:
        """The last layer."""
        return getattr(self, self.head_name)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.features(x))
        return outputs

    def normalizing(self, normalize: Sequence[Any] | None) -> Self:
        """Start by standardizing each channel with `(mean, std)`, or not at all."""
        self.prepare = Identity() if normalize is None else Normalize(*normalize)
        self.normalize = normalize
        return self

    def config(self) -> dict[str, Any]:
        # The head may have been replaced by one for other classes, as is usual in PyTorch.
        classes = getattr(self.head, "out_features", self.num_classes)
        return super().config() | {"num_classes": classes}

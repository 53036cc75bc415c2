"""A trained model, as the readers see it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class Trained(Protocol):
    """What an artifact or a checkpoint remembers of its training data."""

    @property
    def input_shape(self) -> Sequence[int]: ...
    @property
    def classes(self) -> Sequence[str] | None: ...
    @property
    def preprocessing(self) -> Mapping[str, Any] | None: ...

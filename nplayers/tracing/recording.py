"""What one run of a `forward` on a symbol leaves behind."""

import dataclasses
from collections.abc import Callable
from typing import Any

from nplayers.autograd.backend import Shape
from nplayers.runtime import Node, Primitive
from nplayers.runtime.graph import splice
from nplayers.runtime.primitive import Stages

from .errors import Origin


@dataclasses.dataclass(eq=False)
class Recording:
    """The nodes so far, numbered as in a `Graph`. Some may turn out not to be needed.

    Attributes:
        batch: The size that the batch axis pretends to have.
        device: Where the model is.
        lowered: What modules' own `lower` gave, which the runs of one trace share.
        origins: The line that made each node.
        calls: The outermost modules that were called, each with the shape of its input.
    """

    batch: int
    device: str
    lowered: dict[tuple[int, Shape], tuple[Any, Stages]]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    origins: list[Origin] = dataclasses.field(default_factory=list)
    calls: list[tuple[Any, Shape]] = dataclasses.field(default_factory=list)

    def chain(self, stages: Stages, value: int) -> int:
        """Apply `stages` to a value, and give the number of the result."""
        value = splice(self.nodes, stages, value)
        self._note_origin()
        return value

    def join(self, primitive: Primitive, values: tuple[int, ...]) -> int:
        """Apply a join to several values, and give the number of the result."""
        self.nodes.append(Node(primitive, values))
        self._note_origin()
        return len(self.nodes)

    def leaf(self, module: Any, shape: Shape, lower: Callable[[Any, Shape], Stages]) -> Stages:
        """`lower(module, shape)`, once: it may trace too, and each level would double the runs."""
        key = id(module), shape
        if key not in self.lowered:
            self.lowered[key] = module, lower(module, shape)  # Holding it keeps its id its own.
        return self.lowered[key][1]

    def _note_origin(self) -> None:
        self.origins += [Origin.here()] * (len(self.nodes) - len(self.origins))

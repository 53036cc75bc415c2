"""From a `forward` to primitives, by running it on a symbol that has a shape and no data."""

from nplayers.autograd.tensor import traced_as

from .recording import TraceError, is_library
from .symbol import Symbol
from .tracer import Trace, trace

__all__ = ["Symbol", "Trace", "TraceError", "is_library", "trace", "traced_as"]

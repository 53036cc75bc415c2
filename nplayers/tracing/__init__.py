"""From a `forward` to primitives, by running it on a symbol that has a shape and no data."""

from .recording import TraceError
from .symbol import Symbol
from .tracer import Trace, trace

__all__ = ["Symbol", "Trace", "TraceError", "trace"]

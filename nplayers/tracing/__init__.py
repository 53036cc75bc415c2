"""From a `forward` to primitives, by running it on a symbol that has a shape and no data."""

from .errors import TraceError
from .symbol import Symbol
from .tracer import Trace, is_tracing, trace

__all__ = ["Symbol", "Trace", "TraceError", "is_tracing", "trace"]

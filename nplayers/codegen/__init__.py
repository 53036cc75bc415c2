"""From primitives to C: calls of the kernels in `nplayers.native`, their constants and weights."""

from .source import CSource, fingerprint, generate

__all__ = ["CSource", "fingerprint", "generate"]

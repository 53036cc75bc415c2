"""From primitives to C: calls of the kernels in `nplayers.native`, their constants and weights."""

from .source import CSource, Raw, fingerprint, generate

__all__ = ["CSource", "Raw", "fingerprint", "generate"]

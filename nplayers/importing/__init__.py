"""From an ONNX file to a module."""

from .conversion import from_onnx
from .network import Imported

__all__ = ["Imported", "from_onnx"]

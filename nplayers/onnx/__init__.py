"""From an ONNX file to a module."""

from .importing import from_onnx
from .network import Imported

__all__ = ["Imported", "from_onnx"]

"""Programs as ONNX models, and as C."""

from .c import to_c
from .model import to_onnx

__all__ = ["to_c", "to_onnx"]

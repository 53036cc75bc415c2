"""Programs as ONNX models."""

from nplayers.export.model import to_onnx

__all__ = ["to_onnx"]

"""ONNX's operators, as layers and functions."""

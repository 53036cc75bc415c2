"""Turning a folded program into one that computes in int8."""

from .pipeline import quantize

__all__ = ["quantize"]

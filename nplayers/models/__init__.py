"""The papers' networks, by name."""

from .presets import PRESETS, Preset, build
from .recipe import Recipe
from .tensor import quadruple_skip_block, triple_skip_block

__all__ = ["PRESETS", "Preset", "Recipe", "build", "quadruple_skip_block", "triple_skip_block"]

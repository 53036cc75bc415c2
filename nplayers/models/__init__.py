"""Ready-made networks, by name."""

from .presets import PRESETS, Preset, build, for_fine_tuning, pretrained_weights
from .pretrained import Backbone, Weights
from .recipe import Recipe
from .tensor import quadruple_skip_block, triple_skip_block

__all__ = [
    "PRESETS",
    "Backbone",
    "Preset",
    "Recipe",
    "Weights",
    "build",
    "for_fine_tuning",
    "pretrained_weights",
    "quadruple_skip_block",
    "triple_skip_block",
]

"""Ready-made networks, by name."""

from .backbone import Backbone
from .presets import PRESETS, Preset, build, for_fine_tuning, pretrained_weights
from .recipe import Recipe
from .tensor import quadruple_skip_block, triple_skip_block
from .weights import Weights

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

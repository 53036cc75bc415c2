"""The models and inputs of the benchmarks."""

import numpy as np

from nplayers import models
from nplayers.autograd import manual_seed, no_grad
from nplayers.autograd.backend import Array, Shape
from nplayers.cli.arguments import key_value
from nplayers.layers import Module

SPEC_HELP = "presets, each as NAME or NAME:KEY=VALUE:KEY=VALUE"


def random_images(count: int, shape: Shape) -> Array:
    """A seeded float32 batch, uniform in 0 to 1 as in the first paper's timings."""
    return np.random.default_rng(0).random((count, *shape), dtype=np.float32)


def build_preset(spec: str) -> tuple[Module, Shape]:
    """The untrained model and the input shape for a spec such as "dk-cl:depth=8:alpha=1.0"."""
    name, *settings = spec.split(":")
    options = dict(map(key_value, settings))
    manual_seed(0)
    model = models.build(name, **options)
    shape = options.get("input_shape", models.PRESETS[name].input_shape)
    # Until Rescale has seen a batch, a deep block's output is lost beside the last layer's bias.
    with no_grad():
        model.train()(random_images(2, shape))
    return model.eval(), shape


def relative_error(found: Array, expected: Array) -> float:
    """The largest difference, over the largest expected value."""
    return float(np.abs(found - expected).max() / np.abs(expected).max())

"""The models and inputs of the benchmarks."""

import argparse
from typing import Any

import numpy as np

from nplayers import models
from nplayers.autograd import manual_seed, no_grad
from nplayers.autograd.backend import Array, Shape
from nplayers.cli.arguments import key_value
from nplayers.layers import Module, Sequential

from .networks import NETWORKS

SPEC_HELP = "presets, each as NAME or NAME:KEY=VALUE:KEY=VALUE"


def random_images(count: int, shape: Shape) -> Array:
    """A seeded float32 batch, uniform in 0 to 1 as in the ConformalLayers paper's timings."""
    return np.random.default_rng(0).random((count, *shape), dtype=np.float32)


def build_preset(spec: str) -> tuple[Module, Shape]:
    """The untrained model and the input shape for a spec such as "dk-cl:depth=8:alpha=1.0"."""
    name, preset, options = _parse(spec)
    shape = options.pop("input_shape", preset.input_shape)
    manual_seed(0)
    if name in NETWORKS:
        if unknown := options.keys() - preset.options.keys():
            known = ", ".join(preset.options)
            raise ValueError(f"{name} has no option {min(unknown)!r}; its options: {known}")
        model = Sequential(*preset.layers(shape, preset.num_classes, **options))
    else:
        model = models.build(name, input_shape=shape, **options)
    # Until Rescale has seen a batch, a deep block's output is lost beside the last layer's bias.
    with no_grad():
        model.train()(random_images(2, shape))
    return model.eval(), shape


def resized(spec: str, width: float | None, side: int | None) -> str:
    """`spec` with another width and image size, where it takes them and has none of its own."""
    _, preset, options = _parse(spec)
    if width is not None and "width" in preset.options and "width" not in options:
        spec += f":width={width:g}"
    if side is not None and len(preset.input_shape) == 3 and "input_shape" not in options:
        spec += f":input_shape={preset.input_shape[0]},{side},{side}"
    return spec


def relative_error(found: Array, expected: Array) -> float:
    """The largest difference, over the largest expected value."""
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def _parse(spec: str) -> tuple[str, models.Preset, dict[str, Any]]:
    name, *settings = spec.split(":")
    known = models.PRESETS | NETWORKS
    if name not in known:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(known)}")
    try:
        return name, known[name], dict(map(key_value, settings))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"in {spec}: {error}") from None

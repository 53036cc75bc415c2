"""A short run of the fast recipe, which ranks import too."""

import numpy as np

import nplayers as nl
from nplayers.models import build
from nplayers.training import Settings


def tinted():
    """Classes that differ in colour: a global pool cannot tell where a pattern is."""
    labels = np.arange(60) % 3
    pixels = np.random.default_rng(0).integers(0, 128, (60, 2, 8, 8), dtype=np.uint8)
    return pixels + np.uint8([[0, 0], [100, 0], [0, 100]])[labels, :, None, None], labels


def trained(name, device="cpu", dtype="float32", **changes):
    nl.manual_seed(0)
    model = build(name, 3, (2, 8, 8), (0.3, 0.2), widths=(8, 8), depth=(2, 3)).to(device, dtype)
    changes = {"epochs": 4, "batch_size": 16, "crop": 0, "scales": [0.75, 1]} | changes
    settings = Settings.from_recipe(name, epochs=changes["epochs"]).fit_arguments()
    return model, nl.fit(model, tinted(), **settings | changes, progress=False)

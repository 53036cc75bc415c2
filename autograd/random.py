"""The generator behind initial weights and dropout."""

import numpy as np

_generator = np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Seed the library's generator, so that weights and dropout repeat on every device."""
    global _generator
    _generator = np.random.default_rng(seed)


def generator() -> np.random.Generator:
    """The library's generator. It lives on the host."""
    return _generator

"""How a classifier fares on corrupted and on adversarial images."""

from nplayers.robustness.significance import welch

__all__ = ["welch"]

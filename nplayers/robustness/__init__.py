"""How a classifier fares on corrupted and on adversarial images."""

from nplayers.robustness.attacks import fgsm, pgd
from nplayers.robustness.corruption import corruption_errors
from nplayers.robustness.curves import AttackCurve, attack_curves
from nplayers.robustness.scores import CorruptionErrors
from nplayers.robustness.significance import welch

__all__ = [
    "AttackCurve",
    "CorruptionErrors",
    "attack_curves",
    "corruption_errors",
    "fgsm",
    "pgd",
    "welch",
]

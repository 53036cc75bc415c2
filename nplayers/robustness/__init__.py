"""How a classifier fares on corrupted and on adversarial images."""

from .attack_report import AttackCurve, attack_curves
from .attacks import fgsm, pgd
from .corruption import CorruptionErrors, corruption_errors
from .corruption_report import welch

__all__ = [
    "AttackCurve",
    "CorruptionErrors",
    "attack_curves",
    "corruption_errors",
    "fgsm",
    "pgd",
    "welch",
]

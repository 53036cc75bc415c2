"""How a classifier fares on corrupted and on adversarial images."""

from .attack_report import AttackCurve, attack_curves
from .attacks import fgsm, pgd
from .corruption import corruption_errors
from .scores import CorruptionErrors
from .significance import welch

__all__ = [
    "AttackCurve",
    "CorruptionErrors",
    "attack_curves",
    "corruption_errors",
    "fgsm",
    "pgd",
    "welch",
]

"""Corruption errors and their means: equations 13 to 16 of the ConformalLayers paper."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

# Far below one image in any data set, and far above the rounding of a mean.
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class CorruptionErrors:
    """One model's top-1 errors, as fractions.

    Attributes:
        clean: The error on the images as they are.
        corrupted: For each corruption, the errors at severities 1 to 5.
        official: Whether the images were CIFAR-10-C's own, and not generated ones.
        images: The number of images behind each error.
    """

    clean: float
    corrupted: dict[str, list[float]]
    official: bool = False
    images: int | None = None

    @property
    def mean(self) -> float:
        """The plain mean of the errors over corruptions and severities."""
        return fmean(map(fmean, self.corrupted.values()))

    def select(self, corruptions: Iterable[str]) -> Self:
        """The errors under just these corruptions, such as the benchmark's `CORRUPTIONS[:15]`."""
        return replace(self, corrupted={name: self.corrupted[name] for name in corruptions})

    def harmless(self) -> list[str]:
        """The corruptions under which the mean error is no higher than the clean error."""
        return [name for name, rise in self._excess(self.clean).items() if rise < _NEGLIGIBLE]

    def mce(self, baseline: Self) -> float | None:
        """The mean over corruptions of `mean error / the baseline's`, so the baseline scores 1.

        It is undefined, None, if the baseline makes no error under some corruption.
        """
        return _mean_ratio(self._excess(0), baseline._excess(0))

    def relative_mce(self, baseline: Self) -> float | None:
        """Like `mce`, after each model's clean error is subtracted from its errors.

        It is undefined, None, if some corruption is `harmless` to the baseline. It flatters a weak
        model, which has little accuracy to lose: guessing scores 0.
        """
        return _mean_ratio(self._excess(self.clean), baseline._excess(baseline.clean))

    def _excess(self, floor: float) -> dict[str, float]:
        return {name: fmean(errors) - floor for name, errors in self.corrupted.items()}


def _mean_ratio(errors: dict[str, float], baseline: dict[str, float]) -> float | None:
    if unshared := errors.keys() ^ baseline.keys():
        raise ValueError(
            f"only one of the model and its baseline was scored on {', '.join(sorted(unshared))}"
        )
    if min(baseline.values()) < _NEGLIGIBLE:
        return None
    return fmean(errors[name] / baseline[name] for name in errors)

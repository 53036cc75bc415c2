"""Whether two sets of measurements differ by more than chance."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class WelchTest(NamedTuple):
    """The t statistic, positive where the first mean is the larger, and its two-sided p-value."""

    statistic: float
    pvalue: float


def welch(a: ArrayLike, b: ArrayLike) -> WelchTest:
    """Welch's t-test of whether two samples, whose variances may differ, have the same mean.

    Each sample is a sequence of two or more numbers. Where neither varies, equal means give
    t = 0 and p = 1, and different means an infinite t and p = 0.
    """
    from scipy.stats import ttest_ind_from_stats

    first, second = _sample(a), _sample(b)
    if np.ptp(first) == np.ptp(second) == 0:
        gap = first[0] - second[0]
        return WelchTest(math.copysign(math.inf, gap), 0.0) if gap else WelchTest(0.0, 1.0)
    moments = [value for x in (first, second) for value in (x.mean(), x.std(ddof=1), len(x))]
    statistic, pvalue = ttest_ind_from_stats(*moments, equal_var=False)
    return WelchTest(float(statistic), float(pvalue))


def _sample(values: ArrayLike) -> np.ndarray:
    sample = np.asarray(values, dtype=np.float64)
    if sample.ndim != 1 or len(sample) < 2:
        raise ValueError(f"a sample is a sequence of two or more numbers, not shape {sample.shape}")
    if not np.isfinite(sample).all():
        raise ValueError("a sample holds an infinity or a NaN")
    return sample

import math

import pytest

from nplayers.robustness import welch


def test_matches_a_case_worked_out_on_paper():
    # Both variances are 2, so t = -4 / sqrt(2) on 2 degrees of freedom, in closed form.
    result = welch([0, 2], [4, 6])
    assert result.statistic == pytest.approx(-math.sqrt(8))
    assert result.pvalue == pytest.approx(1 - math.sqrt(8 / 10))


def test_does_not_pool_the_variances():
    # Only the first sample varies: t = 1 on 1 degree of freedom, Cauchy's quartile.
    assert welch([0, 2], [0, 0, 0, 0, 0]) == pytest.approx((1, 0.5))


def test_samples_that_do_not_vary():
    assert welch([0.1] * 3, [0.1] * 5) == (0, 1)
    assert welch([0.1] * 3, [0.2] * 5) == (-math.inf, 0)


@pytest.mark.parametrize("sample", [[], [1], [[1, 2], [3, 4]], [1, math.nan]])
def test_refuses_what_is_no_sample(sample):
    with pytest.raises(ValueError, match="a sample"):
        welch(sample, [1, 2])

import pytest

from nplayers.robustness import CorruptionErrors

MODEL = CorruptionErrors(0.2, {"fog": [0.2, 0.25, 0.3, 0.35, 0.4], "snow": [0.6] * 5})
BASELINE = CorruptionErrors(0.1, {"snow": [0.1, 0.2, 0.3, 0.4, 0.5], "fog": [0.6] * 5})


def test_a_case_worked_out_on_paper():
    assert MODEL.mean == pytest.approx(0.45)
    # The mean of 0.3 / 0.6 and 0.6 / 0.3; the ratio of the means would be 1.
    assert MODEL.mce(BASELINE) == pytest.approx(1.25)
    # The mean of 0.1 / 0.5 and 0.4 / 0.2: the clean error comes off every severity.
    assert MODEL.relative_mce(BASELINE) == pytest.approx(1.1)
    assert MODEL.select(["fog"]).mce(BASELINE.select(["fog"])) == pytest.approx(0.5)
    assert BASELINE.mce(BASELINE) == BASELINE.relative_mce(BASELINE) == 1


@pytest.mark.parametrize("fog", [[0.3] * 5, [0.2] * 5, [0.1 + 0.2] * 5])
def test_relative_mce_is_undefined_where_the_baseline_does_not_degrade(fog):
    baseline = CorruptionErrors(0.3, {"fog": fog, "snow": [0.5] * 5})
    assert baseline.harmless() == ["fog"]
    assert MODEL.relative_mce(baseline) is None
    assert MODEL.mce(baseline) > 1


def test_mce_is_undefined_against_a_faultless_baseline():
    assert MODEL.mce(CorruptionErrors(0, {"fog": [0] * 5, "snow": [0.5] * 5})) is None


def test_both_must_have_the_same_corruptions():
    with pytest.raises(ValueError, match="snow"):
        MODEL.select(["fog"]).mce(BASELINE)

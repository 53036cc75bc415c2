"""A preset's recipe, and changes to it."""

import pytest

from nplayers.training import Settings


@pytest.mark.parametrize(
    ("model", "changes", "decay"),
    [
        ("tcnn-mini", {}, 0.1),
        ("tcnn-mini", {"optimizer": "adamw"}, 0.1),
        ("tcnn-mini", {"optimizer": "adam"}, 0),
        ("tcnn-mini", {"optimizer": "sgd", "weight_decay": 5e-4}, 5e-4),
        ("lenet-cl", {"optimizer": "adamw", "weight_decay": 0.2}, 0.2),
    ],
)
def test_adamws_weight_decay_reaches_no_other_optimiser(model, changes, decay):
    assert Settings.from_recipe(model, **changes).weight_decay == decay


def test_a_chosen_decay_survives_a_change_of_optimiser():
    settings = Settings.from_recipe("lenet-cl", weight_decay=1e-4)
    assert settings.changed(optimizer="sgd").weight_decay == 1e-4

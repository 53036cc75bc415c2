"""A preset's recipe, and changes to it."""

import argparse
import inspect

import pytest

from nplayers.cli.arguments import add_run_arguments, given_settings
from nplayers.training import Settings, fit
from nplayers.training.settings import FIT_OPTIONS, OPTIONS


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


def test_fit_takes_each_option_that_is_declared_for_it():
    assert set(FIT_OPTIONS) <= inspect.signature(fit).parameters.keys()


def test_settings_come_back_from_their_flags():
    settings = Settings.from_recipe(
        "cnn-fast",
        dataset="folder",
        data="my images",
        options={"widths": [4, 4]},
        optimizer_options={"ns_steps": 5},
        scales=[0.5, 1.0],
        validation=0.1,
        data_options={"image_size": [8, 12], "target": ["-a", "b"], "skip_unreadable": True},
    )
    parser = argparse.ArgumentParser()
    add_run_arguments(parser, OPTIONS)
    given = given_settings(parser.parse_args(settings.flags()))
    assert Settings(**given).to_json() == settings.to_json()

"""Schedules, losses and models of the user's own, through resuming, scoring and attacks."""

import warnings
from functools import partial

import numpy as np
import pytest

import nplayers as nl
from nplayers import robustness
from nplayers.autograd.schedules import LRScheduler
from nplayers.datasets import Dataset
from nplayers.training import Search, Settings, run_sweep
from tests.support.tiny import assert_same_state, images

DATA = images(12, (1, 8, 8))


class Power:
    def __init__(self, exponent):
        self.exponent = exponent

    def __call__(self, outputs, labels):
        return nl.cross_entropy(outputs, labels) ** self.exponent


class ByFunction(LRScheduler):
    def __init__(self, optimizer, function):
        self._function = function
        super().__init__(optimizer)

    def options(self, index):
        return {"lr": self._function(self.last_epoch)}


def darker(inputs, random, by):
    return inputs // by


def classifier(*last):
    nl.manual_seed(0)
    layers = nl.Conv2d(1, 4, 3), nl.AdaptiveMaxPool2d(1), nl.Flatten(), nl.Linear(4, 3)
    return nl.Sequential(*layers, *last)


@pytest.fixture
def train(tmp_path):
    """Trains a new model, or resumes. `optimizer` and `schedule` make those objects."""

    def run(optimizer=nl.Adam, schedule=None, epochs=2, file="run.h5", **options):
        model = classifier()
        made = optimizer(model.parameters())
        options |= {"optimizer": made, "schedule": schedule(made) if schedule else "constant"}
        saving = {"checkpoint": tmp_path / file, "resume": True, "progress": False}
        nl.fit(model, DATA, epochs=epochs, batch_size=4, **saving, **options)
        return model

    return run


@pytest.mark.parametrize(
    ("role", "make", "key", "old", "new"),
    [
        ("schedule", nl.CosineAnnealingLR, "T_max", 6, 9),
        ("schedule", partial(nl.CosineAnnealingLR, T_max=6), "eta_min", 0, 1e-4),
        ("schedule", nl.LinearLR, "start_factor", 0.5, 0.25),
        ("schedule", partial(nl.OneCycleLR, total_steps=6), "max_lr", 0.01, 0.1),
        ("schedule", partial(nl.OneCycleLR, max_lr=0.1, total_steps=6), "pct_start", 0.3, 0.5),
        ("schedule", nl.ReduceLROnPlateau, "patience", 1, 2),
        ("optimizer", nl.Muon, "ns_steps", 3, 5),
        ("loss", Power, "exponent", 2, 3),
        ("augment", darker, "by", 2, 3),
    ],
)
def test_a_part_with_other_arguments_does_not_resume(role, make, key, old, new, train):
    def part(value):
        return {role: make(value) if role == "loss" else partial(make, **{key: value})}

    train(**part(old), max_steps=2)
    with pytest.raises(ValueError, match=f"'s {key} was"):
        train(**part(new))
    with warnings.catch_warnings(action="error"):
        assert_same_state(train(**part(old)), train(**part(old), file="unbroken.h5"))


def test_more_epochs_are_announced_only_where_they_change_the_course(train):
    cosine = partial(nl.CosineAnnealingLR, T_max=9)
    train(schedule=cosine, epochs=1)
    with warnings.catch_warnings(action="error"):
        train(schedule=cosine, epochs=2)
    with pytest.raises(ValueError, match="eta_min"):
        train(schedule=partial(cosine, T_max=12, eta_min=1e-4), epochs=4)
    with pytest.warns(UserWarning, match="laid out for 2 epochs"):
        train(schedule=partial(cosine, T_max=12), epochs=4)
    train(scales=(0.5, 1), file="scaled.h5")
    with pytest.warns(UserWarning, match="scales was laid out"):
        train(scales=(0.5, 1), file="scaled.h5", epochs=3)


def test_a_schedule_whose_function_changed_is_refused(train):
    train(schedule=partial(ByFunction, function=lambda step: 0.01), max_steps=2)
    with pytest.raises(ValueError, match=r"learning rate is 0\.02, not 0\.01"):
        train(schedule=partial(ByFunction, function=lambda step: 0.02))


def squares(outputs, targets):
    return ((outputs - targets) ** 2).mean()


def gaussian(outputs, targets):
    mean, log_variance = outputs[:, :1], outputs[:, 1:]
    return (log_variance + (mean - targets) ** 2 / log_variance.exp()).mean()


def weighted(outputs, targets):
    return ((outputs - targets[:, :1]) ** 2 * targets[:, 1:]).mean()


@pytest.mark.parametrize(("outputs", "shape"), [(3, (1,)), (1, (2,)), (1, (3,)), (1, (1, 1))])
def test_a_loss_of_ones_own_that_broadcasts_is_refused(outputs, shape, rng, device):
    data = rng.random((8, 2)), rng.random((8, *shape))
    with pytest.raises(ValueError, match="broadcasts outputs"):
        nl.fit(nl.Linear(2, outputs).to(device), data, loss=squares)


@pytest.mark.parametrize(
    ("loss", "outputs", "columns"),
    [(gaussian, 2, 1), (weighted, 1, 2), (lambda outputs, _: (outputs**2).mean(), 3, 1)],
)
def test_a_loss_that_gives_each_column_a_meaning_trains(loss, outputs, columns, rng):
    data = rng.random((8, 2)), rng.random((8, columns))
    losses = nl.fit(nl.Linear(2, outputs), data, loss=loss, epochs=3, progress=False).step_losses
    assert losses[-1] < losses[0]


def test_a_sweep_does_not_score_a_trial_that_ends_within_an_epoch(tmp_path):
    pytest.importorskip("optuna")
    data = {"dataset": "shapes", "data_options": {"size": 50}}
    settings = Settings.from_recipe("mlp", **data, epochs=1, max_steps=1)
    with pytest.raises(ValueError, match="max_steps"):
        run_sweep(settings, tmp_path, Search(batch_sizes=[8], min_epochs=1), trials=1)


def test_an_attack_and_the_loss_see_through_a_softmax(device):
    plain, soft = classifier().to(device), classifier(nl.Softmax(1)).to(device)
    for attack in robustness.fgsm, partial(robustness.pgd, steps=2):
        np.testing.assert_array_equal(attack(soft, *DATA, 0.1), attack(plain, *DATA, 0.1))
    losses = [nl.fit(model, DATA, epochs=2, seed=0).step_losses for model in (soft, plain)]
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_a_final_sigmoid_is_undone_in_an_artifact():
    data, squashed = (DATA[0], np.eye(3)[DATA[1]]), classifier(nl.Sigmoid())
    plain = nl.evaluate(classifier(), data, task="multilabel")
    folded = nl.evaluate(nl.fold(squashed, (1, 8, 8)), data, task="multilabel")
    assert (folded.loss, folded.metrics) == (pytest.approx(plain.loss, 1e-5), plain.metrics)
    assert plain.given.sum() < data[1].size


def test_a_loss_of_ones_own_gets_the_same_outputs_from_a_model_and_its_artifact():
    def surprise(probabilities, labels):
        return -probabilities[np.arange(len(labels)), labels].log().mean()

    soft = classifier(nl.Softmax(1))
    losses = [nl.evaluate(m, DATA, loss=surprise).loss for m in (soft, nl.fold(soft, (1, 8, 8)))]
    assert losses == pytest.approx([nl.evaluate(classifier(), DATA).loss] * 2, 1e-5)


def test_attacks_number_the_classes_as_each_model_does():
    pixels, labels = DATA
    models = {"".join(order): classifier() for order in (["c", "a", "b"], ["a", "b", "c"])}
    for order, model in models.items():
        nl.fit(model, Dataset(pixels, labels, list(order)), epochs=1, progress=False)
    names = np.array(list("cab"))[labels]
    by_name, by_number = (robustness.fgsm(models["cab"], pixels, y, 0.1) for y in (names, labels))
    np.testing.assert_array_equal(by_name, by_number)
    with pytest.raises(ValueError, match="different orders"):
        robustness.attack_curves(models, Dataset(pixels, labels, list("cab")), [0])


def test_an_attack_refuses_a_model_that_was_trained_on_another_scale():
    model = classifier()
    nl.fit(model, (DATA[0].astype(np.float32), DATA[1]), epochs=1, progress=False)
    with pytest.raises(ValueError, match="uint8 become 0 to 1"):
        robustness.fgsm(model, *DATA, 0.1)


def test_official_corruptions_are_not_compared_with_clean_images_of_another_size(tmp_path):
    np.save(tmp_path / "labels.npy", np.tile(DATA[1], 5))
    np.save(tmp_path / "fog.npy", np.zeros((60, 32, 32, 3), np.uint8))
    official = nl.datasets.CIFAR10C(tmp_path)
    with pytest.raises(ValueError, match="official images have shape"):
        robustness.corruption_errors({"any size": classifier()}, DATA, official=official)

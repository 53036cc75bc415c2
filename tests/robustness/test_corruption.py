import weakref

import numpy as np
import pytest

import nplayers as nl
from nplayers.datasets import CIFAR10C, CORRUPTIONS, corrupt
from nplayers.datasets.corruptions import SEVERITIES
from nplayers.robustness import corruption, corruption_errors


def linear(seed):
    nl.manual_seed(seed)
    return nl.Sequential(nl.Normalize([0.4] * 3, [0.1] * 3), nl.Flatten(), nl.Linear(3072, 10))


def guesses(model, images):
    return model(np.float32(images / 255)).numpy().argmax(axis=1)


@pytest.fixture
def images(rng):
    return rng.integers(256, size=(20, 3, 32, 32), dtype=np.uint8)


def test_counts_the_errors_of_models_and_artifacts(images, device):
    model = linear(0)
    labels = guesses(model, images)
    expected = [np.mean(guesses(model, corrupt(images, "fog", s, 7)) != labels) for s in SEVERITIES]
    models = {"artifact": nl.fold(model, (3, 32, 32)).to(device), "model": model.to(device)}
    for errors in corruption_errors(models, (images, labels), ["fog"], seed=7).values():
        assert (errors.clean, errors.official, errors.images) == (0, False, 20)
        assert errors.corrupted == {"fog": expected}
    assert max(expected) > 0


def test_each_set_is_made_once_for_all_models(images, monkeypatch):
    made = []

    def counting(images, name, severity, *arguments, **options):
        made.extend([(name, severity)] * (len(images) > 1))
        return corrupt(images, name, severity, *arguments, **options)

    monkeypatch.setattr(corruption, "corrupt", counting)
    corruption_errors({"a": linear(0), "b": linear(1)}, (images[:2], [0, 1]))
    assert made == [(name, severity) for name in CORRUPTIONS for severity in SEVERITIES]


def test_holds_one_block_of_a_set_at_a_time(images, monkeypatch):
    models = {"a": linear(0)}
    data = images, guesses(models["a"], images)
    whole = corruption_errors(models, data, ["contrast"])
    blocks, held = [], []

    def watching(*arguments, **options):
        block = corrupt(*arguments, **options)
        blocks.append(weakref.ref(block.base))
        held.append(sum(len(alive()) for alive in blocks if alive() is not None))
        return block

    monkeypatch.setattr(corruption, "corrupt", watching)
    monkeypatch.setattr(corruption, "_BLOCK_BYTES", 3 * 3072)
    assert corruption_errors(models, data, ["contrast"]) == whole
    assert 3 <= max(held) <= 6  # a block lives until the next one replaces it


def test_official_and_generated_agree_where_the_images_do(test_data):
    official = CIFAR10C(test_data / "cifar-10-c-sample")
    test, models = nl.datasets.load("cifar10", test_data, "test"), {"a": linear(0)}
    read = corruption_errors(models, test, official=official)["a"]
    made = corruption_errors(models, test.subset(slice(40)), official.corruptions)["a"]
    assert (read.official, read.images) == (True, 40)
    assert (read.clean, read.corrupted) == (made.clean, made.corrupted)
    with pytest.raises(ValueError, match="test set"):
        corruption_errors(models, test.subset(slice(1, None)), official=official)


def test_bad_input_is_refused_before_any_work(images):
    unusable = {"a": None}
    with pytest.raises(ValueError, match="rain"):
        corruption_errors(unusable, (images, [0] * 20), ["fog", "rain"])
    with pytest.raises(ValueError, match="uint8"):
        corruption_errors(unusable, (images / 255, [0] * 20))
    with pytest.raises(ValueError, match="no images"):
        corruption_errors(unusable, (images[:0], []))


def test_names_that_lack_a_class_are_not_renumbered():
    model = nl.Sequential(nl.Flatten(), nl.Linear(3 * 8 * 8, 3))
    data = np.zeros((2, 3, 8, 8), np.uint8), ["bee", "cow"]
    with pytest.raises(ValueError, match="name 2 classes"):
        nl.robustness.corruption_errors({"model": model}, data)
    with pytest.raises(ValueError, match="name 2 classes"):
        nl.robustness.attack_curves({"model": model}, data, [0.1])

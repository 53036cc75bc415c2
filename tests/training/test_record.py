"""A model knows its data and its network, and `fit` says what will not learn."""

import dataclasses
import tracemalloc
import warnings

import numpy as np
import pytest

import nplayers as nl
from nplayers.datasets import Dataset
from nplayers.training import Evaluation
from nplayers.training.fingerprints import record_training, share_trained_on
from tests.training.tiny import images, network

NAMES = np.array(["ant", "bee", "cow"])


def one_hot(labels):
    """A set on which the identity is a perfect model. It has only the classes that occur."""
    return Dataset(np.eye(3, dtype=np.float32)[labels], NAMES[labels])


def perfect():
    model = nl.Linear(3, 3, bias=False)
    model.load_state_dict({"weight": 9 * np.eye(3)})
    return model


def test_a_set_that_lacks_a_class_is_matched_by_name(tmp_path):
    model, lacking, path = perfect(), one_hot([1, 2, 2]), tmp_path / "checkpoint.h5"
    history = nl.fit(model, one_hot([0, 1, 2]), lacking, epochs=1, checkpoint=path)
    assert history.epochs[0].validation_accuracy == 1
    named = nl.fold(perfect(), (3,), classes=NAMES)
    for scored in (model, nl.load_checkpoint(path), nl.fold(model, (3,)), named):
        assert nl.evaluate(scored, lacking).confusion.diagonal().tolist() == [0, 1, 2]
    assert (lacking.classes, lacking.labels.tolist()) == (["bee", "cow"], [0, 1, 1])
    with pytest.raises(ValueError, match="'dog'"):
        nl.evaluate(named, Dataset(np.eye(3), ["ant", "bee", "dog"]))
    with pytest.warns(UserWarning, match="name 2 classes, but the model has 3"):
        nl.evaluate(perfect(), lacking)


def test_names_in_another_letter_case_are_matched_by_name_not_by_place():
    program = nl.fold(perfect(), (3,), classes=NAMES)
    assert nl.evaluate(program, Dataset(np.eye(3), ["ant", "Bee", "COW"])).accuracy == 1
    twice = Dataset(np.eye(3), np.eye(3)[:, :2], ["Ant", "ANT"], task="multilabel")
    with pytest.raises(ValueError, match="differ only in letter case"):
        nl.evaluate(program, twice)


def test_targets_are_matched_by_name():
    program = nl.fold(perfect(), (3,), classes=NAMES)
    swapped = Dataset(np.eye(3), 9 * np.eye(3)[:, ::-1], NAMES[::-1], task="regression")
    assert nl.evaluate(program, swapped).rmse == 0
    assert nl.evaluate(program, Dataset(np.eye(3), [0, 0, 1], ["cow"], task="multilabel")).hits[2]


@pytest.mark.parametrize(
    ("trained", "given", "warning"),
    [
        (np.uint8, np.uint8, None),
        (np.uint8, lambda pixels: pixels / 255, None),
        (np.uint8, np.float32, "too large, and the model was trained on 0 to 1"),
        (np.int64, np.float32, None),
        (np.int64, np.uint8, "uint8 inputs become 0 to 1, and the model was trained on 0 to 247"),
        (np.int64, lambda pixels: pixels / 255, "no higher than 1"),
    ],
)
def test_inputs_in_other_units_get_a_warning(trained, given, warning, tmp_path):
    (pixels, labels), model = images(), network()
    nl.fit(model, (trained(pixels), labels), epochs=1)
    nl.fold(model, (2, 8, 8), strategy="layers").save(tmp_path / "model.h5")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nl.load(tmp_path / "model.h5")(given(pixels))
        nl.evaluate(model, (given(pixels), labels))
    assert [warning in str(each.message) for each in caught] == ([True] * 2 if warning else [])


def small(activation=nl.ReLU, dropout=0.2):
    return nl.Sequential(nl.Flatten(), nl.Dropout(dropout), activation(), nl.Linear(128, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": small(activation=nl.Hardtanh)}, r"layer 2 was ReLU\(\), not Hardtanh\(\)"),
        ({"model": small(dropout=0.4)}, r"layer 1 was Dropout\(p=0.2\), not Dropout\(p=0.4\)"),
        ({"model": small(activation=nl.GELU)}, "not GELU"),
        ({"train": images(seed=1)}, "training samples"),
        ({"validation": images(seed=3)}, "validation samples"),
        ({"train": Dataset(*images(), NAMES)}, "classes was"),
        ({"loss": nl.CrossEntropyLoss(label_smoothing=0.1)}, "loss was"),
        ({"clip_grad_norm": 1}, "clip_grad_norm was None"),
    ],
)
def test_another_network_or_other_samples_do_not_resume(change, message, tmp_path):
    options = {"model": small(), "train": images(), "validation": images(seed=2), "resume": True}
    nl.fit(epochs=1, checkpoint=tmp_path / "checkpoint.h5", **options)
    with pytest.raises(ValueError, match=message):
        nl.fit(epochs=2, checkpoint=tmp_path / "checkpoint.h5", **options | change)


def test_a_change_inside_ones_own_forward_does_not_resume(tmp_path):
    def own(function):
        class Own(nl.Module):
            def forward(self, x):
                return function(x)

        return nl.Sequential(small(), Own())

    options = {"train": images(), "checkpoint": tmp_path / "checkpoint.h5", "resume": True}
    nl.fit(own(abs), epochs=1, **options)
    nl.fit(own(abs), epochs=2, **options)
    with pytest.raises(ValueError, match=r"forward\(\) of your own has changed"):
        nl.fit(own(lambda x: x * x), epochs=3, **options)


def test_a_checkpoint_in_use_is_refused_until_its_run_ends(tmp_path):
    options = {"checkpoint": tmp_path / "checkpoint.h5", "resume": True}

    def second_run(epoch):
        with pytest.raises(FileExistsError, match="in use by another run"):
            nl.fit(small(), images(), epochs=2, **options)

    nl.fit(small(), images(), epochs=1, on_epoch=second_run, **options)
    assert len(nl.fit(small(), images(), epochs=2, **options).epochs) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.h5"]


def test_the_sketch_estimates_an_overlap(rng):
    data = Dataset(rng.random((6000, 4)), np.zeros(6000, int))
    record = record_training(nl.Identity(), data.subset(slice(3000)), {})
    shares = [share_trained_on(data.subset(slice(a, a + 3000)), record) for a in (0, 1500, 3000)]
    assert shares == [1, pytest.approx(0.5, abs=0.15), 0]


def test_parameters_that_get_no_gradient_are_named():
    class CutOff(nl.Module):
        def __init__(self):
            self.a, self.b, self.head = nl.Linear(3, 2), nl.Linear(3, 2), nl.Linear(4, 3)

        def forward(self, x):
            return self.head(nl.Tensor(np.concatenate([self.a(x), self.b(x)], 1)))

    model = CutOff()
    model.b.bias.requires_grad = False
    with pytest.warns(UserWarning, match=r"reached a\.weight, a\.bias, b\.weight, which") as caught:
        nl.fit(model, one_hot([0, 1, 2]), epochs=3)
    assert len(caught) == 1


def test_statistics_stay_only_when_frozen_and_eval_alone_is_pointed_out():
    model = network()
    norm = model[7].requires_grad_(False).eval()
    with pytest.warns(UserWarning, match=r"layer 7 back in training mode.*freeze_statistics"):
        nl.fit(model, images(), epochs=1)
    before = norm.freeze_statistics().state_dict()
    assert before["running_mean"].any()
    nl.fit(model, images(), epochs=1, optimizer="adamw")
    np.testing.assert_equal(norm.state_dict(), before)


def test_memory_for_scores_goes_with_the_samples_not_the_classes_squared(rng):
    model, data = nl.Linear(2, 40_000), (rng.random((20, 2)), np.arange(20))
    tracemalloc.start()
    try:
        nl.fit(model, data, data, epochs=1)
        scores = nl.evaluate(model, data)
        assert (len(scores.class_accuracy), scores.majority_share) == (40_000, 0.05)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_an_evaluation_is_still_made_from_its_confusion():
    made = Evaluation(0.5, np.array([[3, 0], [1, 1]]))
    assert made.metrics == {"accuracy": 0.8, "balanced_accuracy": 0.75, "majority_share": 0.6}
    scores = dataclasses.asdict(nl.evaluate(perfect(), one_hot([0, 1, 2])))
    assert scores["confusion"].tolist() == np.eye(3).tolist()


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [(nl.Adam, "betas", (0.5, 0.9)), (nl.SGD, "momentum", 0.5), (nl.RMSprop, "alpha", 0.5)],
)
def test_an_optimiser_with_other_options_does_not_resume(kind, key, value, tmp_path):
    model, data = nl.Linear(2, 2), (np.eye(2), [0, 1])

    def train(epochs, **options):
        optimizer = kind(model.parameters(), **options)
        path = tmp_path / "checkpoint.h5"
        return nl.fit(model, data, epochs=epochs, optimizer=optimizer, checkpoint=path, resume=True)

    train(1)
    with pytest.raises(ValueError, match=f"the optimiser's {key} was"):
        train(2, **{key: value})
    assert len(train(2).epochs) == 2


def test_a_model_may_keep_a_config_of_its_own(tmp_path):
    class Configured(nl.Module):
        def __init__(self):
            super().__init__()
            self.config, self.head = {"width": 3}, nl.Linear(2, 2)

        def forward(self, x):
            return self.head(x)

    model, x = Configured(), np.eye(2, dtype=np.float32)
    nl.fit(model, (x, [0, 1]), epochs=1, checkpoint=tmp_path / "fit.h5")
    nl.save_checkpoint(tmp_path / "own.h5", model)
    for name in ("fit.h5", "own.h5"):
        loaded = nl.load_checkpoint(tmp_path / name, Configured())
        np.testing.assert_array_equal(loaded(x).numpy(), model(x).numpy())

"""A model knows its data and its network, and `fit` says what will not learn."""

import contextlib
import dataclasses
import tracemalloc

import numpy as np
import pytest

import nplayers as nl
from nplayers.datasets import Dataset
from nplayers.training.fingerprints import record_training, trained_on_already
from tests.support.tiny import images, network

NAMES = np.array(["ant", "bee", "cow"])


def one_hot(labels):
    """A set on which the identity is a perfect model. It has only the classes that occur."""
    return Dataset(np.eye(3, dtype=np.float32)[labels], NAMES[labels])


def perfect():
    model = nl.Linear(3, 3, bias=False)
    model.load_state_dict({"weight": 9 * np.eye(3)})
    return model


def test_names_are_not_guessed_for_a_model_that_learned_numbers():
    model, x = perfect(), np.eye(3, dtype=np.float32)
    nl.fit(model, (x, np.arange(3)), epochs=1, progress=False)
    for data in (x, NAMES[::-1]), Dataset(x, NAMES[::-1]):
        with pytest.raises(ValueError, match="not clear which is 'ant'"):
            nl.evaluate(model, data)
    with pytest.warns(UserWarning, match="matched by number"):
        assert nl.evaluate(model, Dataset(x, np.arange(3), NAMES[::-1])).accuracy == 1
    assert nl.evaluate(nl.fold(model, (3,), classes=NAMES[::-1]), (x, NAMES[::-1])).accuracy == 1
    with pytest.raises(ValueError, match="class '0', which the model lacks"):
        nl.evaluate(nl.fold(model, (3,), classes=list("357")), Dataset(x, list("012")))


def test_a_forward_that_has_lost_a_skip_connection_is_another_network(tmp_path):
    class Block(nl.Module):
        def __init__(self, join):
            self.first, self.second, self.join = nl.Linear(3, 3), nl.Linear(3, 3), join

        def forward(self, x):
            x = self.first(x)
            return nl.functional.relu(self.join(x, self.second(x)))

    path = tmp_path / "checkpoint.h5"
    nl.fit(Block(lambda x, y: x + y), one_hot([0, 1, 2]), epochs=1, checkpoint=path, progress=False)
    nl.load_checkpoint(path, Block(lambda x, y: nl.stack([y, x], 1).sum(1)))
    with pytest.raises(ValueError, match="another network's: its connections were 4, not 3"):
        nl.load_checkpoint(path, Block(lambda x, y: y))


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
    with pytest.raises(ValueError, match="name 2 classes, but the model has 3"):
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
    ("trained", "given", "refusal"),
    [
        (np.uint8, np.uint8, None),
        (np.uint8, lambda pixels: pixels / 255, None),
        (np.uint8, lambda pixels: pixels / 255 + 0.3, None),
        (np.uint8, np.float32, "reach 2.., and the model was trained on 0 to 1"),
        (np.uint8, lambda pixels: pixels // 32 * 1.0, "reach 7"),
        (np.uint8, lambda pixels: pixels / 127.5 - 1, "reach -1"),
        (np.uint8, lambda pixels: (pixels / 255 - 0.13) / 0.3, "reach 2"),
        (np.int64, np.float32, None),
        (np.int64, np.uint8, "uint8 become 0 to 1, and the model was trained on 0 to 2"),
        (np.int64, lambda pixels: pixels / 255, "no higher than 1"),
        (lambda pixels: pixels / 128 - 1, np.uint8, "uint8 become 0 to 1"),
        (lambda pixels: pixels / 255, np.uint8, None),
        (lambda pixels: pixels / 255, np.float32, "far too large"),
        (lambda pixels: pixels > 99, lambda pixels: np.uint8(pixels > 99), "1/255"),
    ],
)
def test_inputs_in_other_units_are_refused(trained, given, refusal, tmp_path):
    (pixels, labels), model = images(), network()
    nl.fit(model, (trained(pixels), labels), epochs=1)
    nl.fold(model, (2, 8, 8), strategy="layers").save(tmp_path / "model.h5")
    program, other = nl.load(tmp_path / "model.h5"), given(pixels)
    for use in (
        lambda: program(other),
        lambda: program(other[:1]),
        lambda: program.predict(other),
        lambda: nl.evaluate(model, (other, labels)),
        lambda: nl.fit(network(), (trained(pixels), labels), (other, labels), epochs=1),
    ):
        with pytest.raises(ValueError, match=refusal) if refusal else contextlib.nullcontext():
            use()


def test_an_outlier_is_not_another_unit(rng):
    x, model = rng.normal(size=(40, 5)), nl.Linear(5, 2)
    nl.fit(model, (x, np.arange(40) % 2), epochs=1)
    x[0, 2] = 1e4
    for batch in (x, x[:1], x[:2]):
        np.testing.assert_allclose(nl.fold(model, (5,))(batch), model(batch).numpy(), 1e-4, 1e-5)


def test_one_reading_may_be_an_outlier_and_a_late_sample_is_looked_at():
    line, x = nl.Linear(1, 1), np.arange(8.0)[:, None]
    nl.fit(line, (x, x), loss="mse", epochs=1)
    assert nl.fold(line, (1,))([[150.0]]) == pytest.approx(line(x[:1] + 150).numpy())
    program = nl.Program([], (1, 2, 2), preprocessing={"shape": [1, 2, 2]})
    with pytest.raises(ValueError, match="reach 255"):
        program(np.repeat([0.0, 255], 80).reshape(40, 1, 2, 2))


def test_a_part_that_the_optimizer_does_not_hold_may_be_cut_off():
    class Probe(Own):
        def forward(self, x):
            with nl.no_grad():
                features = self.body(x.flatten(1))
            return self.head(features)

    model = Probe(None)
    losses = nl.fit(model, images(), epochs=9, optimizer=nl.Adam(model.head.parameters(), 0.1))
    assert losses.step_losses[-1] < losses.step_losses[0]


def test_other_names_are_not_matched_by_place():
    program, german = nl.fold(perfect(), (3,), classes=NAMES), ["Ameise", "Biene", "Kuh"]
    for data in (Dataset(np.eye(3), german), (np.eye(3), german)):
        with pytest.raises(ValueError, match="'Ameise', which the model lacks"):
            nl.evaluate(program, data)


@pytest.mark.parametrize("pair", [False, True])
def test_a_second_fit_keeps_the_models_class_numbers(pair):
    model, lacking = perfect(), one_hot([1, 2, 2])
    nl.fit(model, one_hot([0, 1, 2]), epochs=1)
    with pytest.warns(UserWarning, match="no training sample has the class 'ant'"):
        history = nl.fit(model, (lacking.images, NAMES[[1, 2, 2]]) if pair else lacking, epochs=1)
    assert history.step_losses[0] < 0.01
    assert [each.label for each in nl.fold(model, (3,)).predict(np.eye(3))] == list(NAMES)


def test_a_new_head_or_other_classes_are_numbered_anew():
    model = nl.Sequential(perfect())
    nl.fit(model, one_hot([0, 1, 2]), epochs=1)
    with pytest.raises(ValueError, match="would move 'bee' to another"):
        nl.fit(model, (np.eye(3), ["bee", "cow", "dog"]), epochs=1)
    model.trained_on = None
    nl.fit(model, (np.eye(3), ["bee", "cow", "dog"]), epochs=1)
    assert model.trained_on.classes == ["bee", "cow", "dog"]
    smaller = nl.Sequential(model, nl.Linear(3, 2))
    smaller.trained_on = model.trained_on
    nl.fit(smaller, (np.eye(3), ["cow", "dog", "dog"]), epochs=1)
    assert smaller.trained_on.classes == ["cow", "dog"]


def test_a_name_that_two_outputs_share_gets_their_probability():
    program = nl.fold(perfect(), (3,), classes=["crane", "dog", "crane"])
    [(label, probabilities)] = program.predict([1.0, 0, 0])
    assert (label, probabilities["crane"]) == ("crane", pytest.approx(0.9999, abs=1e-4))
    with pytest.raises(ValueError, match="'crane' names the model's outputs 0 and 2"):
        nl.evaluate(program, (np.eye(3), ["crane", "dog", "crane"]))
    assert nl.evaluate(program, (np.eye(3), [0, 1, 2])).accuracy == 1


def test_an_autoencoders_uint8_targets_are_scaled_as_its_inputs():
    pixels, _ = images()
    assert nl.evaluate(nl.Identity(), (pixels, pixels), loss="mse").rmse == 0
    with pytest.raises(ValueError, match="targets / 255"):
        nl.evaluate(nl.Identity(), (pixels / 255, pixels), loss="mse")
    with pytest.raises(ValueError, match="pixels or plain values"):
        nl.evaluate(nl.Identity(), (pixels, pixels // 64), loss="mse")


@pytest.mark.parametrize("moves", [{"flip": True}, {"crop": 1}])
@pytest.mark.parametrize("shape", [(2, 8, 8), (8, 8), (64,)])
def test_inputs_are_not_moved_without_their_masks(moves, shape):
    masks = np.ones((60, *shape))
    loss = "mse" if len(shape) == 3 else "bce"  # Labels for each pixel move with their images.
    with pytest.raises(ValueError, match="not their targets"):
        nl.fit(nl.Conv2d(2, 2, 1), (images()[0], masks), loss=loss, **moves)
    with pytest.raises(ValueError, match="not their targets"):
        nl.datasets.batches(Dataset(images()[0], masks, task="regression"), 8, **moves)


class Filling(nl.Module):
    def forward(self, x):
        return nl.cat([nl.where(x[:, :1] == x[:, :1], x[:, :1], 0.0), x[:, 1:]], 1)


@pytest.mark.parametrize("gap", [np.nan, np.inf])
@pytest.mark.parametrize("activation", [nl.ReLU, nl.Sign])
def test_a_gap_among_the_inputs_is_refused_with_its_sample(activation, gap, rng):
    model = nl.Sequential(nl.Linear(2, 4), activation(), nl.Linear(4, 2))
    x, y = rng.normal(size=(10, 2)), np.arange(10) % 2
    clean, x[7, 1] = x.copy(), gap
    for use in (
        lambda: nl.fit(model, (x, y), validation=0.5),
        lambda: nl.fit(model, (clean, y), (x, y)),
        lambda: nl.evaluate(model, (x, y)),
        lambda: nl.evaluate(nl.fold(model, (2,)), (x, y)),
        lambda: nl.fold(model, (2,)).predict(x),
    ):
        with pytest.raises(ValueError, match=r"sample 7 .*NaN or infinity"):
            use()


def test_a_model_that_fills_gaps_takes_them_where_it_does(rng):
    model = nl.Sequential(Filling(), nl.Linear(2, 4), nl.ReLU(), nl.Linear(4, 2))
    x, y = rng.normal(size=(10, 2)), np.arange(10) % 2
    x[3, 0] = np.nan
    nl.fit(model, (x, y), epochs=2)
    expected = nl.evaluate(model, (np.nan_to_num(x), y)).loss
    assert nl.evaluate(nl.fold(model, (2,)), (x, y)).loss == pytest.approx(expected, 1e-5)
    x[5, 1] = np.nan
    with pytest.raises(ValueError, match="sample 5"):
        nl.evaluate(model, (x, y))


def test_outputs_that_are_nan_have_no_score():
    model = perfect()
    model.weight.data[0, 0] = np.nan
    with pytest.raises(FloatingPointError, match="no score"):
        nl.evaluate(model, one_hot([0, 1, 2]))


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


def test_the_sketch_knows_training_samples_and_a_short_one_estimates_the_rest(rng):
    data = Dataset(rng.random((6000, 4)), np.zeros(6000, int))
    record, half = record_training(nl.Identity(), data.subset(slice(3000)), {}), slice(1500, 4500)
    known, others = trained_on_already(data.subset(half), record)
    assert (known.tolist(), others) == ([True] * 1500 + [False] * 1500, pytest.approx(0, abs=0.01))
    short = dataclasses.replace(record, sketch=record.sketch[: 128 * 16])
    assert trained_on_already(data.subset(half), short)[1] == pytest.approx(0.5, abs=0.15)


def test_a_row_added_before_resuming_is_named_and_not_the_network(tmp_path, rng):
    def train(x):
        model = nl.Sequential(nl.Normalize(x.mean(0), x.std(0)), nl.Linear(2, 2))
        options = {"checkpoint": tmp_path / "checkpoint.h5", "resume": True}
        nl.fit(model, (x, np.arange(len(x)) % 2), epochs=1, **options)

    rows = rng.random((9, 2))
    train(rows[:8])
    with pytest.raises(ValueError, match="the data has changed: training data was 8 samples"):
        train(rows)


class Own(nl.Module):
    def __init__(self, activation):
        self.body, self.head = nl.Linear(128, 4), nl.Linear(4, 3)
        self._activation = activation

    def forward(self, x):
        return self.head(self._activation(self.body(x.flatten(1))))


@pytest.mark.parametrize("by_fit", [True, False])
@pytest.mark.parametrize(
    ("make", "ours", "other"),
    [
        (small, nl.ReLU, nl.Tanh),
        (Own, nl.functional.relu, nl.functional.tanh),
        (Own, nl.functional.relu, nl.functional.leaky_relu),
    ],
)
def test_weights_do_not_load_into_another_activation(make, ours, other, by_fit, tmp_path):
    model, path = make(ours), tmp_path / "checkpoint.h5"
    if by_fit:
        nl.fit(model, images(), epochs=1, checkpoint=path)
    else:
        nl.save_checkpoint(path, model, images())
    untouched = (wrong := make(other)).state_dict()
    with pytest.raises(ValueError, match="another network's"):
        nl.load_checkpoint(path, wrong)
    np.testing.assert_equal(wrong.state_dict(), untouched)
    np.testing.assert_equal(nl.load_checkpoint(path, make(ours)).state_dict(), model.state_dict())


def test_a_schedule_of_other_arguments_does_not_take_the_saved_state(tmp_path):
    def parts(steps):
        optimizer = nl.SGD(model.parameters(), 0.1)
        return {"optimizer": optimizer, "schedule": nl.CosineAnnealingLR(optimizer, steps)}

    model, path = small(), tmp_path / "checkpoint.h5"
    nl.save_checkpoint(path, model, **parts(10))
    nl.load_checkpoint(path, small(dropout=0.5))
    nl.load_checkpoint(path, model, **parts(10))
    with pytest.raises(ValueError, match="T_max was 10, not 20"):
        nl.load_checkpoint(path, model, **parts(20))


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
    with pytest.raises(ValueError, match=f"the optimizer's {key} was"):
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

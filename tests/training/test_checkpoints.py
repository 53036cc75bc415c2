"""Stopping and resuming, and checkpoints that must be refused."""

import numpy as np
import pytest

from nplayers import cli, layers, load
from nplayers.artifact import hdf5
from nplayers.artifact.hdf5 import ArtifactError
from nplayers.training import fit, load_checkpoint, loop, read_checkpoint
from tests.support.tiny import assert_same_state, images, masked_network, network

OPTIONS = {"validation": 12, "batch_size": 10, "lr": 0.02, "crop": 1, "flip": True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.h5"


def interrupt_after(count):
    seen = []

    def on_epoch(epoch):
        seen.append(epoch)
        if len(seen) == count:
            raise KeyboardInterrupt

    return on_epoch


def assert_resumes_exactly(build, first_leg, path, **options):
    """The second leg starts from other weights and another seed, so all comes from the file."""
    options = OPTIONS | {"epochs": 4} | options
    straight = build(0)
    expected = fit(straight, images(), **options)
    try:
        fit(build(0), images(), checkpoint=path, **options | first_leg)
    except KeyboardInterrupt:
        assert "on_epoch" in first_leg
    resumed = build(1)
    history = fit(resumed, images(), checkpoint=path, resume=True, **options)
    assert history.step_losses == expected.step_losses
    assert [e.validation_loss for e in history.epochs] == [
        e.validation_loss for e in expected.epochs
    ]
    assert_same_state(resumed, straight)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam"},
        {"optimizer": "sgd", "patience": 3},
        {"optimizer": "rmsprop", "schedule": "plateau", "lr": 0.3},
    ],
    ids=str,
)
def test_two_epochs_and_two_more_equal_four(options, path):
    assert_resumes_exactly(network, {"epochs": 2}, path, **options)


@pytest.mark.parametrize("schedule", ["cosine", "one-cycle"])
def test_a_schedule_resumes_after_an_interrupt(schedule, path):
    assert_resumes_exactly(network, {"on_epoch": interrupt_after(2)}, path, schedule=schedule)


@pytest.mark.parametrize("step", [3, 5, 12])
def test_a_run_resumes_from_any_step(step, path):
    assert_resumes_exactly(network, {"max_steps": step}, path, schedule="one-cycle")


@pytest.mark.parametrize("epochs", [1, 2, 3, 4])
def test_pruning_resumes_in_either_round(epochs, path):
    stop = {"on_epoch": interrupt_after(epochs)}
    assert_resumes_exactly(masked_network, stop, path, epochs=2, keep=0.3, schedule="cosine")


def test_a_long_epoch_is_saved_on_the_way(path, monkeypatch):
    class Failing(layers.Identity):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            if self.calls > loop.LOG_EVERY + 2:
                raise KeyboardInterrupt
            return x

    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(layers.Sequential(network(), Failing()), images(), batch_size=2, checkpoint=path)
    assert len(read_checkpoint(path).state["history"]["step_losses"]) == loop.LOG_EVERY


def test_stretching_a_schedule_is_announced(path):
    fit(network(), images(), epochs=1, schedule="cosine", checkpoint=path)
    with pytest.warns(UserWarning, match="laid out for 1 epochs and now spans 3"):
        history = fit(
            network(), images(), epochs=3, schedule="cosine", checkpoint=path, resume=True
        )
    assert [epoch.lr for epoch in history.epochs[1:]] == pytest.approx([0.25e-3, 0])


@pytest.mark.parametrize("towards_cpu", [False, True])
def test_a_run_moves_between_devices(device, towards_cpu, path):
    first, second = (device, "cpu") if towards_cpu else ("cpu", device)
    expected = fit(network().to(dtype=np.float64), images(), epochs=2, **OPTIONS)
    fit(network().to(first, np.float64), images(), epochs=1, checkpoint=path, **OPTIONS)
    model = network(1).to(second, np.float64)
    history = fit(model, images(), epochs=2, checkpoint=path, resume=True, **OPTIONS)
    np.testing.assert_allclose(history.step_losses, expected.step_losses, rtol=1e-7)
    assert_same_state(load_checkpoint(path), model)


def test_nan_stops_training_and_the_good_checkpoint_stays(device, path):
    pixels, labels = images()
    inputs, saved = pixels / np.float32(255), []

    def spoil(epoch):
        saved.append(path.read_bytes())
        inputs[:] = np.nan

    with pytest.raises(FloatingPointError, match="the loss became nan at step 4, in epoch 2"):
        fit(network().to(device), (inputs, labels), batch_size=20, checkpoint=path, on_epoch=spoil)
    assert [path.read_bytes()] == saved


def test_weights_that_overflow_in_the_last_step_are_not_saved(path):
    with pytest.raises(FloatingPointError, match="weight became"):
        fit(network(), images(), epochs=1, optimizer="sgd", lr=1e300, checkpoint=path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"resume": False}, FileExistsError, "resume=True"),
        ({"batch_size": 5}, ValueError, "batch_size was 64, not 5"),
        ({"lr": 0.5}, ValueError, "lr was"),
        ({"optimizer": "sgd"}, ValueError, "optimizer was Adam, not SGD"),
        ({"train": images(61)}, ValueError, "training data was 60 samples"),
        ({"epochs": 1}, ValueError, "2 epochs in"),
        ({"model": layers.Linear(2, 2)}, ValueError, "weight"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(change, error, message, path):
    options = {"model": network(), "train": images(), "epochs": 2, "checkpoint": path}
    fit(**options)
    before = path.read_bytes()
    with pytest.raises(error, match=message):
        fit(**options | {"resume": True, "epochs": 3} | change)
    assert path.read_bytes() == before


def test_a_model_with_its_own_layers_is_passed_in(path):
    class Double(layers.Module):
        def forward(self, x):
            return x * 2

    model = layers.Sequential(network(), Double())
    fit(model, images(), epochs=1, checkpoint=path, settings={"note": "mine"})
    with pytest.raises(ValueError, match="Double"):
        load_checkpoint(path)
    assert_same_state(load_checkpoint(path, layers.Sequential(network(1), Double())), model)
    saved = read_checkpoint(path)
    assert (saved.input_shape, saved.settings) == ((2, 8, 8), {"note": "mine"})


def rewrite(path, route, value):
    """Put `value` at a route such as "state/history", with a valid checksum; `...` deletes."""
    node = tree = hdf5.read(path, "checkpoint")
    *parents, last = (int(key) if key.isdigit() else key for key in route.split("/"))
    for key in parents:
        node = node[key]
    if value is ...:
        del node[last]
    else:
        node[last] = value
    hdf5.write(path, "checkpoint", tree)


@pytest.mark.parametrize(
    ("route", "value"),
    [
        ("weights", ...),
        ("weights", [1]),
        ("weights/0.weight", ...),
        ("weights/0.weight", np.zeros(3, np.float32)),
        ("weights/0.weight", "text"),
        ("input_shape", [2, -8, 8]),
        ("input_shape", [10**6] * 3),
        ("classes", 3),
        ("config", {"type": "Linear"}),
        ("config", {"type": "Linear", "in_features": 10**7, "out_features": 10**7}),
        ("config/layers", 5),
    ],
    ids=str,
)
def test_an_inconsistent_checkpoint_does_not_load(route, value, path):
    fit(network(), images(), epochs=1, checkpoint=path)
    rewrite(path, route, value)
    with pytest.raises(ArtifactError, match=r"checkpoint\.h5"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("route", "value"),
    [
        ("state/plan", ...),
        ("state/optimizer/state", []),
        ("state/optimizer/state/0/exp_avg", np.zeros(2)),
        ("state/optimizer/param_groups/0/lr", "fast"),
        ("state/history/epochs", []),
        ("state/history/epochs/0/validation_loss", "low"),
        ("state/history/best_epoch", 7),
        ("state/start", {}),
    ],
    ids=str,
)
def test_an_inconsistent_checkpoint_does_not_resume(route, value, path):
    fit(network(), images(), epochs=1, checkpoint=path)
    rewrite(path, route, value)
    with pytest.raises(ArtifactError, match=r"checkpoint\.h5"):
        fit(network(), images(), epochs=2, checkpoint=path, resume=True)


def test_a_checkpoint_folds_although_its_data_lacked_the_last_class(path):
    fit(layers.Linear(2, 3), (np.eye(2), [0, 1]), epochs=1, checkpoint=path, progress=False)
    assert cli.main(["fold", str(path), str(path.with_name("model.h5"))]) == 0
    assert load(path.with_name("model.h5")).classes == ["0", "1", "2"]


def test_resuming_refuses_another_momentum(tmp_path):
    options = {"optimizer": "sgd", "checkpoint": tmp_path / "checkpoint.h5", "resume": True}
    fit(network(), images(), epochs=1, momentum=0.5, **options)
    with pytest.raises(ValueError, match=r"momentum was 0\.5, not 0\.8"):
        fit(network(), images(), epochs=2, momentum=0.8, **options)

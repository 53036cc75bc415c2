"""A replayed run against the same run on the tape, bit for bit."""

import dataclasses
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.schedules import LRScheduler
from nplayers.cli import main
from nplayers.datasets import Dataset
from nplayers.kernels import threads
from nplayers.kernels.replay import player
from nplayers.models import PRESETS, build
from nplayers.training import read_checkpoint
from nplayers.training.settings import FIT_OPTIONS
from tests.support import random_layers
from tests.support.mpi import MPIEXEC, ROOT, needs_mpi
from tests.support.replaying import (
    assert_same_run,
    cnn,
    fresh,
    images,
    mlp,
    random_data,
    replayed,
    trained,
)
from tests.support.tiny import write_npz

pytestmark = pytest.mark.usefixtures("compiler")


def rows():
    return random_data(mlp(), (5,))


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_with_its_recipe(name):
    preset = PRESETS[name]
    recipe = {k: v for k, v in dataclasses.asdict(preset.recipe).items() if k in FIT_OPTIONS}
    shape = (preset.input_shape[0], 32, 32) if len(preset.input_shape) == 3 else preset.input_shape
    data = (
        images(4, shape) if len(shape) == 3 else Dataset(images(4, shape).images / 99, [0, 1, 2, 0])
    )
    normalize = (0.5, 0.3) if preset.recipe.normalize else None
    brief = {"epochs": 2 if preset.recipe.scales else 1, "batch_size": 2, "min_steps": 0}
    replayed(lambda: build(name, 3, shape, normalize), data, **recipe | brief)


@pytest.mark.parametrize("seed", range(24))
def test_random_networks(seed):
    shape = random_layers.sample_shape(np.random.default_rng(seed), seed % 4)
    optimizer = ["sgd", "adamw", "rmsprop"][seed % 3]

    def make():
        stack = random_layers.stack(random_layers.seeded(seed), shape, 5)
        return nl.Sequential(nl.BatchNorm(shape[0]), stack)

    replayed(make, shape, optimizer=optimizer, lr=1e-3, clip_grad_norm=1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "schedule": "one-cycle", "weight_decay": 0.1},
        {"optimizer": "sgd", "momentum": 0, "schedule": "cosine", "clip_grad_norm": 0.1},
        {"optimizer": "sgd", "optimizer_options": {"dampening": 0.5}},
        {"optimizer": "adam", "weight_decay": 0.1, "optimizer_options": {"amsgrad": True}},
        {"optimizer": "adamw", "schedule": "one-cycle", "validation": 0.3, "patience": 1},
        {"optimizer": "rmsprop", "momentum": 0.5, "optimizer_options": {"centered": True}},
        {"optimizer": "muon", "schedule": "linear", "weight_decay": 0.1},
        {"optimizer": fresh(lambda model: nl.Muon(model.parameters(), nesterov=False))},
        {"optimizer": "adam-tune", "schedule": "plateau", "lr": 1.0},
        {"crop": 2, "flip": True, "scales": (0.5, 0.75, 1), "seed": 2**40},
        {"crop": 3, "reflect": True, "flip": True, "alternate": True, "full_batches": True},
        {"loss": nl.CrossEntropyLoss([1, 5, 2], label_smoothing=0.1)},
    ],
    ids=" ".join,
)
def test_options_leave_no_python_in_a_step(options):
    callbacks = replayed(cnn, images(), epochs=6, **options)
    assert callbacks == (["random_words"] if "seed" in options else [])


@pytest.mark.parametrize("channels", [5, 16, 21])
@pytest.mark.parametrize("window", [(2, 2), (3, 3), (4, 4), (2, 3), (3, 1), (2, 2, 1)], ids=str)
def test_a_max_pools_gradient_may_replace_its_input(channels, window):
    def make():
        pooled = nl.Conv2d(3, channels, 1), nl.MaxPool2d(*window), nl.Conv2d(channels, 3, 1)
        return nl.Sequential(*pooled, nl.AdaptiveAvgPool2d(1), nl.Flatten())

    replayed(make, images(8, (3, 6, 12)))


@pytest.mark.parametrize("loss", ["mse", "l1", "bce"])
def test_other_tasks(loss):
    x = rows().images
    assert replayed(mlp, (x.astype(np.float64), (x[:, :3] > 0) * 1.0), loss=loss) == []


def test_a_batch_that_counts_for_nothing():
    replayed(mlp, rows(), loss=nl.CrossEntropyLoss([1, 0, 0]), batch_size=2)


def test_momentum_that_a_schedule_turns_off_and_on():
    def run(replay):
        nl.manual_seed(0)
        optimizer = nl.SGD((model := mlp()).parameters(), momentum=0.9)
        schedule = nl.OneCycleLR(optimizer, 0.1, 10, base_momentum=0)
        options = {"optimizer": optimizer, "schedule": schedule, "progress": False}
        return model, nl.fit(model, rows(), epochs=5, batch_size=11, replay=replay, **options)

    assert_same_run(run(None), run(False))


def test_any_number_of_threads(monkeypatch):
    def run(count, replay):
        monkeypatch.setattr(threads, "_threads", count)
        return trained(
            lambda: cnn(16), images(40, (3, 16, 16)), replay, optimizer="muon", batch_size=32
        )

    wanted = run(1, False)
    for count in (1, 2, 5):
        assert_same_run(run(count, True), wanted)


def test_a_short_step_takes_the_quicker_number_of_threads():
    for alone, together in (1e-4, 2e-4), (2e-4, 1e-4), (0.1, 0.2):
        choice = player._ThreadChoice()
        for _ in range(100):
            choice.note(alone if choice.alone else together)
        assert choice.alone == (alone < together < 0.1)


@pytest.mark.parametrize("first", [True, False])
def test_a_resume_that_switches(first, tmp_path):
    options = {"epochs": 3, "optimizer": "adamw", "schedule": "one-cycle", "crop": 1}
    stored = {"checkpoint": tmp_path / "run.h5", "resume": True, **options}
    trained(cnn, images(), first, max_steps=2, **stored)
    trained(cnn, images(), not first, max_steps=7, **stored)
    assert_same_run(
        trained(cnn, images(), first, **stored), trained(cnn, images(), False, **options)
    )


def test_the_flag(tmp_path):
    data = str(write_npz(tmp_path / "data.npz"))
    common = ["train", "--data", data, "--model", "lenet", "--epochs", "1", "--quiet"]
    for name, flags in ("replayed", []), ("taped", ["--no-replay"]):
        assert main([*common, *flags, "--out", str(tmp_path / name)]) == 0
    counts = [(tmp_path / name / "metrics.json").read_text() for name in ("replayed", "taped")]
    assert ['"replayed_steps": 0' in text for text in counts] == [False, True]
    one, other = (
        read_checkpoint(tmp_path / name / "checkpoint.h5") for name in ("replayed", "taped")
    )
    np.testing.assert_equal(one.weights, other.weights)


def _scale_in_place(model, optimizer, data, loss):
    model[0].weight.data *= 0.5


CHANGES = {
    "freezes": lambda model, *_: model[0].requires_grad_(False),
    "thaws": lambda model, *_: model[4].requires_grad_(True),
    "freezes statistics": lambda model, *_: model.freeze_statistics(),
    "switches a mode": lambda model, *_: model[3].eval(),
    "sets an attribute": lambda model, *_: setattr(model[3], "p", 0.6),
    "swaps a layer": lambda model, *_: model.layers.__setitem__(2, nl.Tanh()),
    "patches a forward": lambda model, *_: setattr(model[2], "forward", lambda x: x * 2),
    "loads weights": lambda model, *_: model.load_state_dict(cnn().state_dict()),
    "transposes memory": lambda m, *_: setattr(m[9].weight, "data", m[9].weight.data.copy("F")),
    "writes into a weight": _scale_in_place,
    "converts": lambda model, *_: model.to(np.float64),
    "sets the rate": lambda _, optimizer, *__: optimizer.param_groups[0].update(lr=0.05),
    "turns AMSGrad on": lambda _, optimizer, *__: optimizer.param_groups[0].update(amsgrad=True),
    "reloads the state": lambda _, optimizer, *__: optimizer.load_state_dict(
        optimizer.state_dict()
    ),
    "edits samples": lambda _, __, data, ___: data.images.__ifloordiv__(2),
    "edits labels": lambda _, __, data, ___: data.labels.sort(),
    "edits the class weights": lambda _, __, ___, loss: loss.weight.__imul__([1, 2, 3]),
    "leaves C": lambda *_: nl.set_engine("numpy"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_epochs(change):
    def run(replay):
        nl.set_engine("auto")
        nl.manual_seed(0)
        model, data, loss, seen = cnn(), images(), nl.CrossEntropyLoss([1, 1, 1]), []
        model[4].requires_grad_(False)
        optimizer = nl.Adam(model.parameters())

        def on_epoch(epoch):
            seen.append([(each.numpy(), each.grad) for each in model.parameters()])
            if epoch.epoch == 1:
                CHANGES[change](model, optimizer, data, loss)

        options = {"optimizer": optimizer, "loss": loss, "on_epoch": on_epoch, "progress": False}
        return model, nl.fit(model, data, epochs=3, batch_size=8, replay=replay, **options), seen

    found, wanted = run(None), run(False)
    assert found[1].replayed_steps >= 3
    assert_same_run(found, wanted)
    np.testing.assert_equal(found[2], wanted[2])  # What the callback saw, and kept.


@pytest.mark.parametrize("make", [mlp, lambda: build("mlp", 3, (5,))])
def test_a_callback_that_changes_nothing_costs_no_recording(make, monkeypatch):
    made, begin = [], player.Player.__init__
    monkeypatch.setattr(player.Player, "__init__", lambda *given: made.append(begin(*given)))
    trained(make, rows(), None, epochs=4, validation=4, on_epoch=lambda epoch: None)
    assert len(made) == 2  # The full batches, and the last.


def test_an_imported_network_is_the_librarys_code(tmp_path):
    pytest.importorskip("onnx")
    nl.export.to_onnx(
        nl.fold(nl.Sequential(cnn(), nl.Residual(nl.GELU())), (3, 8, 8)), tmp_path / "a.onnx"
    )
    runs = [
        trained(lambda: nl.from_onnx(tmp_path / "a.onnx"), images(), each) for each in (None, False)
    ]
    assert runs[0][1].replayed_steps
    assert_same_run(*runs)


def test_arrays_from_before_keep_their_values():
    model = cnn()
    before, copies = [each.data for _, each in model._state()], model.state_dict().values()
    assert nl.fit(model, images(), epochs=1, progress=False).replayed_steps
    np.testing.assert_equal(before, list(copies))


class Own(nl.Module):
    """A user's model, with any `habit`."""

    forwards = 0

    def __init__(self, habit=lambda self, x: x):
        self.body, self.habit, self.calls = mlp(), habit, 0
        self.register_buffer("mean", np.zeros(5, np.float32))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            x = self.habit(self, x)
        return self.body((x - self.mean)[:, [4, 3, 2, 1, 0]].tanh())


class Halving(LRScheduler):
    def options(self, index):
        return {"lr": 0.1 / 2**self.last_epoch}


def test_a_users_code_is_replayed_only_if_asked():
    def noisy(x, random):
        return (x + random.random(x.shape, np.float32))[:, ::-1]

    def fourth(outputs, labels):
        return ((outputs[np.arange(len(labels)), labels] - 1) ** 4).mean()

    for make, options in (Own, {}), (mlp, {"augment": noisy}), (mlp, {"loss": fourth}):
        assert trained(make, rows(), None, **options)[1].replayed_steps == 0
        replayed(make, rows(), epochs=4, **options)
    runs = []
    for replay in (None, True):
        nl.manual_seed(0)
        optimizer = nl.SGD((model := mlp()).parameters())
        options = {"optimizer": optimizer, "schedule": Halving(optimizer), "progress": False}
        runs.append((model, nl.fit(model, rows(), replay=replay, **options)))
    assert [bool(history.replayed_steps) for _, history in runs] == [False, True]
    assert_same_run(*runs)


def test_a_global_that_a_callback_changes():
    factor = []
    start = fresh(lambda model: factor.append(1) or (lambda epoch: factor.append(epoch.epoch + 1)))
    replayed(lambda: Own(lambda _, x: x * factor[-1]), rows(), batch_size=2, on_epoch=start)


BETWEEN_STEPS = {
    "sets an attribute": lambda model, _: setattr(model[2], "p", 0.6),
    "freezes": lambda model, _: model[0].requires_grad_(False),
    "swaps a layer": lambda model, _: model.layers.__setitem__(1, nl.Tanh()),
    "loads weights": lambda model, _: model.load_state_dict(mlp().state_dict()),
    "restarts": lambda model, own: own.load_state_dict(nl.Adam(model.parameters()).state_dict()),
}


@pytest.mark.parametrize("change", BETWEEN_STEPS)
@pytest.mark.parametrize("changer", ["augment", "schedule"])
def test_a_change_between_two_steps(change, changer):
    def run(replay):
        nl.manual_seed(0)
        optimizer, calls = nl.Adam((model := mlp()).parameters()), []

        def changing(result, *_):
            calls.append(result)
            if len(calls) == 10:  # No check against the tape follows in this epoch.
                BETWEEN_STEPS[change](model, optimizer)
            return result

        class Changing(LRScheduler):
            def options(self, index):
                return changing({})

        given = {changer: changing if changer == "augment" else Changing(optimizer)}
        given |= {"optimizer": optimizer, "batch_size": 2, "replay": replay, "progress": False}
        return model, nl.fit(model, random_data(mlp(), (5,), 30), epochs=1, **given)

    found = run(True)
    assert found[1].replayed_steps
    assert_same_run(found, run(False))


def test_a_loss_that_follows_the_schedule_is_refused():
    optimizer = nl.SGD((model := mlp()).parameters())
    schedule = nl.CosineAnnealingLR(optimizer, 11)

    def loss(outputs, labels):  # Its one change would come after the last check.
        return nl.CrossEntropyLoss()(outputs, labels) * (1 + (schedule.last_epoch > 8))

    options = {"optimizer": optimizer, "schedule": schedule, "loss": loss, "progress": False}
    with pytest.raises(ValueError, match=r"can reach \w+, which changes from step to step"):
        nl.fit(model, rows(), epochs=1, batch_size=2, replay=True, **options)


def _counts(self, x):
    self.calls += 1
    return x


CALLS, RANDOM = [0], np.random.default_rng(0)


def _counts_in_a_global(self, x):
    CALLS[0] += 1
    return x


def _counts_in_its_class(self, x):
    type(self).forwards += 1
    return x


def _counts_elsewhere(self, x, calls=iter(range(1, 1000))):  # noqa: B008
    return x * next(calls)


def _hides_a_refusal(self, x):
    try:
        return x / x.abs().max().item()
    except Exception:
        return x


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, r"reads a value .*test_replay.py, line \d+"),
        (lambda _, x: x * np.asarray(x.numpy()).std(), "reads the values of an array"),
        (lambda _, x: x * x[x > 0].mean(), "by a mask"),
        (lambda _, x: x * len(np.unique(x.numpy())), "calls np.unique"),
        (lambda _, x: x * (np.random.random() < 2), "draws random numbers"),
        (_counts, "changes calls"),
        (_counts_in_a_global, "changes CALLS"),
        (_counts_in_its_class, "changes forwards"),
        (lambda _, x: x * (RANDOM.random() < 2), "changes RANDOM"),
        (_counts_elsewhere, "at step 1 the replay and the tape disagree on the loss"),
        (_hides_a_refusal, "reads a value"),
    ],
)
def test_what_cannot_be_recorded_is_named(habit, cause):
    with pytest.raises(ValueError, match=f"cannot be replayed, since .*{cause}"):
        trained(lambda: Own(habit), rows(), True)
    assert len(trained(lambda: Own(habit), rows(), None)[1].epochs) == 2


def test_other_obstacles_are_named():
    class Slower(nl.SGD):
        def update(self, weight, grad, state, group):
            return weight - grad * group["lr"] / state["step"]

    own = {"optimizer": fresh(lambda model: Slower(model.parameters()))}
    assert trained(mlp, rows(), None, **own)[1].replayed_steps == 0
    with pytest.raises(ValueError, match="the optimizer Slower"):
        trained(mlp, rows(), True, **own)
    with pytest.raises(ValueError, match="only float32 is recorded, not float64"):
        trained(lambda: mlp().to(np.float64), rows(), True)
    nl.set_engine("numpy")
    with pytest.raises(ValueError, match="needs the C engine"):
        trained(mlp, rows(), True)


@pytest.mark.parametrize("replay", [None, True])
def test_a_fault_of_the_step_is_reported_as_on_the_tape(replay):
    with pytest.raises(ValueError, match=r"^Linear.* got shape"):
        trained(mlp, images(), replay)
    with pytest.raises(ValueError, match="label 3 is not among the classes 0 to 2"):
        trained(mlp, (rows().images, np.arange(22) % 4), replay)


def test_nan_stops_at_once():
    stops = []
    for replay in (None, False):
        nl.manual_seed(0)
        optimizer = nl.SGD((model := mlp()).parameters(), 1e15)
        with pytest.raises(FloatingPointError, match="the loss became") as caught:
            nl.fit(model, rows(), batch_size=1, optimizer=optimizer, replay=replay, progress=False)
        stops.append(str(caught.value))
        assert f"at step {optimizer.state_dict()['state'][0]['step']}," in stops[-1]
    assert stops[0] == stops[1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer's signal")
def test_ctrl_c_is_heard_within_a_step(monkeypatch):
    model = nl.Sequential(*(nl.Conv2d(32, 32, 7, padding=3) for _ in range(40)))
    x, run = np.zeros((8, 32, 32, 32), np.float32), player.Player.run

    def interrupted(self):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        run(self)

    monkeypatch.setattr(player.Player, "run", interrupted)
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    before = model.state_dict()
    try:
        with pytest.raises(KeyboardInterrupt):
            nl.fit(model, (x, x + 1), loss="mse", progress=False)
    finally:
        signal.signal(signal.SIGVTALRM, usual)
    np.testing.assert_equal(model.state_dict(), before)  # The update was never reached.


@pytest.mark.parametrize("name", ["resnet8", "lenet-cl"])
def test_no_more_memory_than_the_tape(name):
    data, peaks = images(160, (3, 32, 32)), []
    for replay in (None, False):
        tracemalloc.start()
        trained(lambda: build(name, 3), data, replay, batch_size=64, validation=16)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] <= peaks[1]


RANKS = """
import nplayers as nl
from nplayers.training import mpi_group
from tests.support.replaying import random_data, replayed

class Own(nl.Sequential):
    def forward(self, x):
        return super().forward(x) * 2

layers = lambda: [nl.Linear(4, 8), nl.BatchNorm(8), nl.ReLU(), nl.Dropout(), nl.Linear(8, 3)]
with mpi_group() as group:
    for kind in (nl.Sequential, Own):
        # The last batch has 2 samples for 3 ranks.
        data, loss = random_data(kind(*layers()), (4,), 18), nl.CrossEntropyLoss([1, 0, 2])
        callbacks = replayed(lambda: kind(*layers()), data, epochs=5, loss=loss, group=group)
        assert "sum" in callbacks
    print("<done>")
"""


@needs_mpi
def test_several_ranks():
    command = [MPIEXEC, "-n", "3", sys.executable, "-c", RANKS]
    trained(mlp, rows(), True)  # The ranks then find the engine built.
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert run.stdout.count("<done>") == 3, run.stderr

"""A run that is replayed on a GPU, against the same run on its tape."""

import dataclasses
import re

import numpy as np
import pytest
import threadpoolctl

import nplayers as nl
from nplayers.autograd.backend import device_of, to_device, to_host
from nplayers.datasets import Dataset
from nplayers.kernels.cuda import launching
from nplayers.kernels.replay.gpu_player import GpuPlayer
from nplayers.models import PRESETS, build
from nplayers.training.parallel import Group
from nplayers.training.settings import FIT_OPTIONS
from tests.support import random_layers, sequences
from tests.support.checks import assert_close
from tests.support.replaying import cnn, fresh, images, mlp, random_data, trained

pytestmark = [
    pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True),
    pytest.mark.usefixtures("device"),
]


def on_gpu(make, data, replay, **options):
    return trained(lambda: make().to("cuda"), data, replay, **options)


def assert_same_run(one, other):
    """Not to the bit: a real GPU's atomic sums have no fixed order."""
    assert_close(np.array(one[1].step_losses), np.array(other[1].step_losses), 1e-5)
    wanted = other[0].state_dict()
    for name, array in one[0].state_dict().items():
        assert_close(array, wanted[name], 1e-5)


@pytest.fixture
def compare(monkeypatch):
    """Replay from the first step on. Gives the names of the calls that allocate."""
    callbacks, link = set(), GpuPlayer.link

    def poisoned(player, arena, on_copies=False):
        callbacks.update(player.callbacks)
        arena.fill(255)  # NaN, for whatever is read before it is written.
        link(player, arena, on_copies)

    def both_ways(make, data, **options):
        options = {"epochs": 3} | options  # A user's code is still checked on its first four steps.
        found = on_gpu(make, data, True, **options)
        assert found[1].replayed_steps
        assert_same_run(found, on_gpu(make, data, False, **options))
        return sorted(callbacks)

    monkeypatch.setattr("nplayers.training.replay.replayer.checks_gpu", lambda: False)
    monkeypatch.setattr(GpuPlayer, "link", poisoned)
    # The mock's products are the host's, whose rounding depends on how many threads BLAS has then.
    with threadpoolctl.threadpool_limits(1):
        yield both_ways


QUICK = (
    "lenet-cl",
    "lenet-binary",
    "lenet-masked",
    "tcnn-mnist",
    "mobilenet-tiny",
    "cnn-audio",
    "mlp",
)
# The mock would take minutes for these, whose layers the others have too.
LARGE = "tcnn0", "tcnn1", "tcnn2", "resnet18", "resnet50"


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.toolchains)
        for name in PRESETS
        if name not in LARGE
    ],
)
def test_presets_with_their_recipes(name, compare):
    preset = PRESETS[name]
    recipe = {k: v for k, v in dataclasses.asdict(preset.recipe).items() if k in FIT_OPTIONS}
    shape = (preset.input_shape[0], 32, 32) if len(preset.input_shape) == 3 else preset.input_shape
    data = images(4, shape)
    data = data if len(shape) == 3 else Dataset(data.images / 99, data.labels)
    normalize = (0.5, 0.3) if preset.recipe.normalize else None
    brief = {"epochs": 2 if preset.recipe.scales else 1, "batch_size": 2, "min_steps": 0}
    compare(lambda: build(name, 3, shape, normalize), data, **recipe | brief)


@pytest.mark.parametrize("seed", range(16))
def test_random_networks(seed, compare):
    shape = random_layers.sample_shape(np.random.default_rng(seed), seed % 4)

    def make():
        stack = random_layers.stack(random_layers.seeded(seed), shape, 5)
        return nl.Sequential(nl.BatchNorm(shape[0]), stack)

    compare(make, random_data(make(), shape), optimizer="sgd", lr=1e-3, clip_grad_norm=1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "schedule": "one-cycle", "weight_decay": 0.1, "clip_grad_norm": 0.1},
        {"optimizer": "adamw", "schedule": "cosine", "validation": 0.3, "patience": 1},
        {"optimizer": "rmsprop", "momentum": 0.5, "optimizer_options": {"centered": True}},
        {"optimizer": "muon", "schedule": "linear", "weight_decay": 0.1},
        {"crop": 3, "reflect": True, "flip": True, "alternate": True},
        {"augment": lambda x, rng: x[:, :, ::-1]},
        {"loss": nl.CrossEntropyLoss([1, 5, 2], ignore_index=1, label_smoothing=0.1)},
    ],
    ids=" ".join,
)
def test_options_allocate_nothing(options, compare):
    assert compare(cnn, images(), **options) == [] or not launching.can_launch()


@pytest.mark.parametrize("loss", ["mse", "l1", "bce"])
def test_other_tasks(loss, compare):
    x = random_data(mlp(), (5,)).images
    compare(mlp, (x.astype(np.float64), (x[:, :3] > 0) * 1.0), loss=loss)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_recurrent_layers(kind, compare):
    make = lambda: sequences.sequence_model(kind, next(iter(sequences.STYLES)))  # noqa: E731
    compare(make, random_data(make(), (4, sequences.FEATURES)))


def test_many_classes_and_toeplitz_matrices(compare):
    def make():
        first = nl.Conv2d(3, 2, 3, algorithm="toeplitz")
        return nl.Sequential(first, nl.Flatten(), nl.Linear(72, 300))

    assert "cross_entropy" in compare(make, images(), optimizer="sgd")


def test_a_callback_that_changes_the_model(compare):
    def freezing(model):
        return lambda epoch: (model[0].requires_grad_(False), model.freeze_statistics())

    compare(cnn, images(), on_epoch=fresh(freezing))


class Twins(Group):
    """Rank 0 of two, whose other rank has the same samples."""

    def __init__(self):
        super().__init__()
        self.size = 2

    def sum(self, array):
        return to_device(np.asarray(to_host(array) * 2), device_of(array))

    def broadcast(self, value):
        return value

    def ranks_unlike_first(self, value):
        return []


@pytest.mark.parametrize("checked", [False, True])
def test_sums_over_ranks(checked, compare, monkeypatch):
    monkeypatch.setattr("nplayers.training.replay.replayer.checks_gpu", lambda: checked)
    assert "sum" in compare(cnn, images(), group=Twins())


def test_the_first_three_steps_of_each_shape_are_checked(capsys):
    options = {"epochs": 4, "optimizer": "adamw", "schedule": "one-cycle"}
    found = on_gpu(cnn, images(), None, **options)
    assert found[1].replayed_steps == (8 - 3) + (4 - 3) and not capsys.readouterr().err
    assert_same_run(found, on_gpu(cnn, images(), False, **options))


def skipping(name):
    """A player that leaves out the last launch of a kernel."""

    def link(player, *arguments, real=GpuPlayer.link):
        real(player, *arguments)
        places = [
            n for n, call in enumerate(player._calls) if getattr(call.function, "name", 0) == name
        ]
        del player._steps[places[-1]]

    return "link", link


def with_wrong_state(player, arena, on_copies, real=GpuPlayer.link):
    """Only the optimizer's buffers come out wrong, which the weights would show a step later."""
    real(player, arena, on_copies)
    (adam,) = (call for call in player._calls if getattr(call.function, "name", 0) == "adam")
    mean = player.array(adam.arguments[2][0].fields[2])
    player._steps.append(lambda: mean.fill(1))


def raising(player):
    raise RuntimeError("invalid argument")


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        (skipping("norm_gradients"), "disagree on the gradient of"),
        (skipping("adam"), "disagree on"),
        (skipping("copy_each"), "disagree on .*(running|batches)"),
        (("link", with_wrong_state), "disagree on the optimizer's state"),
        (("run", raising), "failed with RuntimeError"),
    ],
)
def test_a_replay_that_differs_gives_way_to_the_tape(patch, cause, monkeypatch, capsys):
    if not launching.can_launch():
        pytest.skip("the mock's kernels need C++")
    monkeypatch.setattr(GpuPlayer, *patch)
    found = on_gpu(cnn, images(), None, on_epoch=lambda epoch: None)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"training on the tape.* at step 1 .*{cause}", line)
    assert found[1].replayed_steps == 0
    assert_same_run(found, on_gpu(cnn, images(), False))
    with pytest.raises(ValueError, match=cause):
        on_gpu(cnn, images(), True)


def test_a_step_that_needs_much_of_the_memory_stays_on_the_tape(monkeypatch):
    monkeypatch.setattr("nplayers.training.replay.replayer.free_bytes", lambda: 100_000)
    assert on_gpu(cnn, images(), None, epochs=3)[1].replayed_steps == 0
    with pytest.raises(ValueError, match="a third of the GPU's free memory"):
        on_gpu(cnn, images(), True)


class Reading(nl.Linear):
    def forward(self, x):
        return super().forward(x) * x.sum().item()


class Masking(nl.Linear):
    def forward(self, x):
        return super().forward(x) + x[x > 0].sum()


class Writing(nl.Linear):
    def forward(self, x):
        return super().forward(nl.functional.batch_norm(x, *STATISTICS, training=self.training))


STATISTICS = []


@pytest.mark.parametrize(
    ("layer", "cause"),
    [(Reading, "reads a value"), (Masking, "by a mask"), (Writing, "not part of the step")],
)
def test_what_a_replay_could_not_repeat_is_refused(layer, cause):
    STATISTICS[:] = [nl.Tensor(np.ones(5, np.float32)).to("cuda") for _ in range(2)]
    with pytest.raises(ValueError, match=cause):
        on_gpu(lambda: layer(5, 3), random_data(mlp(), (5,)), True)
    assert all((each.numpy() == 1).all() for each in STATISTICS)

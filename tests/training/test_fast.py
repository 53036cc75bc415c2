"""The fast presets and their parts: whitening, identity filters, Muon by name, smaller images."""

import json
import subprocess
import sys

import numpy as np
import pytest
import threadpoolctl

import nplayers as nl
from nplayers.autograd import Tensor, gradcheck
from nplayers.autograd.backend import to_host
from nplayers.cli import main
from nplayers.kernels.batches import shrunk
from nplayers.models import build
from nplayers.models.fast import RECIPE
from nplayers.training import Settings
from nplayers.training.batches import ProgressiveResizing
from nplayers.training.optimizers import muon_for
from tests.support.fast_recipe import tinted, trained
from tests.support.mpi import MPIEXEC, ROOT, needs_mpi
from tests.support.tiny import assert_same_state, images, write_npz

NAMES = ["cnn-fast", "tcnn-fast"]


@pytest.mark.parametrize("stride", [1, 2])
def test_fit_whitens_what_reaches_the_layer_once(stride, rng):
    x = rng.normal(3, 1, (40, 2, 6, 6)).cumsum(3).astype(np.float32)
    front = nl.Sequential(nl.Normalize(1, 3), nl.Whitening2d(2, 2, stride, eps=1e-9))
    model = nl.Sequential(front, nl.AdaptiveMaxPool2d(1), nl.Flatten(), nl.Linear(16, 2))
    for scale in (1, 5):
        nl.fit(model, (x * scale, np.arange(40) % 2), epochs=1, progress=False)
        y = front(x).numpy().transpose(1, 0, 2, 3).reshape(16, -1)
        np.testing.assert_allclose(y[:8] @ y[:8].T / y.shape[1], np.eye(8), atol=1e-3)
        np.testing.assert_allclose(y[8:], -y[:8], atol=1e-4)


def test_whitening_keeps_the_largest_components(rng):
    layer = nl.Whitening2d(3, 1, components=1)
    layer.whiten(rng.normal(size=(200, 3, 5, 5)) * np.reshape([1, 10, 0], (3, 1, 1)))
    np.testing.assert_allclose(abs(layer.weight.numpy()[0].ravel()), [0, 0.1, 0], atol=0.005)
    with pytest.raises(ValueError, match="NaN"):
        layer.whiten(np.full((1, 3, 2, 2), np.nan))


def test_identity_filters_copy_their_input(rng):
    for layer, shape in [
        (nl.Conv1d(4, 4, 5, padding=2, groups=2, bias=False), (2, 4, 6)),
        (nl.Conv2d(3, 5, 3, padding=1, bias=False), (2, 3, 4, 4)),
        (nl.TensorConv2d(2, 3, 3, (2, 3), (2, 3), padding=1), (2, 2, 4, 4, 2, 2, 3)),
    ]:
        x, rest = rng.random(shape, np.float32), layer.weight.numpy()[shape[1] :].copy()
        np.testing.assert_allclose(nl.init_identity(layer)(x).numpy()[:, : shape[1]], x, atol=1e-5)
        np.testing.assert_array_equal(layer.weight.numpy()[shape[1] :], rest)


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (0, 4, 2, 3, 1, 5), (0, 2, 3, 1, 4, 5)])
def test_tensor_pool_in_any_layout(order, rng):
    x = rng.normal(size=(2, 2, 4, 5, 2, 3)).transpose(order).copy().transpose(np.argsort(order))
    expected = x[:, :, :, :4].reshape(2, 2, 2, 2, 2, 2, 2, 3).max((3, 5))
    pool, leaf = nl.TensorMaxPool2d(2), Tensor(x, requires_grad=True)
    np.testing.assert_array_equal(pool(leaf).numpy(), expected)
    np.testing.assert_array_equal(nl.TensorMaxPool2d()(x).numpy(), x.max((2, 3), keepdims=True))
    assert gradcheck(pool, [leaf])


def test_shrinking_takes_means_over_areas(rng):
    x, shrink = rng.random((2, 3, 8, 12)), ProgressiveResizing((0.75, 1), 4)
    expected = x.repeat(3, 2).repeat(3, 3).reshape(2, 3, 6, 4, 9, 4).mean((3, 5))
    np.testing.assert_allclose(shrunk(x, shrink.sides(x.shape[1:], 1)), expected)
    assert shrink.sides(x.shape[1:], 2) is None
    assert ProgressiveResizing((0.5, 1), 1).sides(x.shape[1:], 0) is None
    with pytest.raises(ValueError, match="global pool"):
        shrink.check(build("lenet"), (3, 32, 32))
    with pytest.raises(ValueError, match="end with 1"):
        ProgressiveResizing((0.5,), 2).check(build("cnn-fast"), (3, 32, 32))


@pytest.mark.parametrize("name", ["resnet8", "mobilenet-tiny", "lenet"])
def test_muon_by_name_trains_ordinary_networks(name):
    nl.manual_seed(0)
    model = build(name, 3, (3, 16, 16), (0.3, 0.2))
    held = [id(each) for group in muon_for(model).param_groups for each in group["params"]]
    assert sorted(held) == sorted(map(id, model.parameters()))
    options = {"optimizer": "muon", "schedule": "linear", "batch_size": 15, "progress": False}
    history = nl.fit(model, images(shape=(3, 16, 16)), epochs=16, **options)
    assert history.epochs[-1].train_loss < 0.3


def test_a_rate_does_not_carry_over_to_or_from_muon():
    assert Settings.from_recipe("lenet", optimizer="muon").lr == 0.1
    adam = Settings.from_recipe("cnn-fast", optimizer="adam")
    assert (adam.lr, adam.weight_decay, adam.optimizer_options) == (0.001, 0, None)


@pytest.mark.parametrize("name", NAMES)
def test_learns_resumes_exactly_and_folds(name, device, tmp_path, request):
    if device != "cpu":  # The mock's products round by the number of threads that BLAS has then.
        request.addfinalizer(threadpoolctl.threadpool_limits(1).restore_original_limits)
    whole, history = trained(name, device)
    assert history.epochs[-1].train_loss < 0.6 * history.epochs[0].train_loss
    path = tmp_path / "run.h5"
    trained(name, device, checkpoint=path, max_steps=4)
    with pytest.raises(ValueError, match="scales"):
        trained(name, device, checkpoint=path, resume=True, scales=None)
    assert_same_state(trained(name, device, checkpoint=path, resume=True)[0], whole)
    x = tinted()[0] / np.float32(255)
    program = nl.fold(nl.load_checkpoint(path), (2, 8, 8))
    np.testing.assert_allclose(to_host(program(x)), whole(x).numpy(), atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(1, 1, 40), (1, 28, 28), (3, 2, 3), (4, 33, 50), (3, 224, 224)])
def test_adapts_to_the_data(name, shape):
    model = build(name, 7, shape, width=0.25)
    assert (
        model(np.ones((2, *shape), np.float32)).shape == (2, *model.output_shape(shape)) == (2, 7)
    )


def test_command_takes_the_recipe_and_its_changes(tmp_path):
    flags = "train --model cnn-fast --option widths=4,8 --dataset npz --quiet --epochs 2"
    flags += " --scales 0.75 1 --optimizer-option bias_rate=1"
    main([*flags.split(), "--data", str(write_npz(tmp_path / "a.npz")), "--out", str(tmp_path)])
    settings = json.loads((tmp_path / "metrics.json").read_text())["settings"]
    assert settings["scales"] == [0.75, 1]
    assert settings["optimizer_options"] == RECIPE.optimizer_options | {"bias_rate": 1}


@needs_mpi
def test_ranks_train_as_one_process(tmp_path):
    """In float64, since Muon and the pools magnify the rounding of sums in another order."""
    script = f"""
from nplayers.training import mpi_group
from tests.support.fast_recipe import trained
with mpi_group() as group:
    trained("cnn-fast", dtype="float64", group=group, checkpoint={str(tmp_path / "run.h5")!r})
"""
    launch = [MPIEXEC, "-n", "2", sys.executable, "-c", script]
    subprocess.run(launch, check=True, timeout=120, cwd=ROOT)
    shared = nl.load_checkpoint(tmp_path / "run.h5").state_dict()
    for key, alone in trained("cnn-fast", dtype="float64")[0].state_dict().items():
        np.testing.assert_allclose(shared[key], alone, atol=1e-6, err_msg=key)

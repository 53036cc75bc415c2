"""A comparison is fair only if the peers compute what the nplayers models do."""

import shutil

import numpy as np
import pytest
from benchmarking import onnx_peer
from benchmarking.presets import build_preset, random_images, relative_error, resized
from benchmarking.steps import FIT, JAX, step_workloads
from benchmarking.workloads import NplayersStep, OnnxInference, TorchInference, TorchStep

from nplayers import layers, models
from nplayers.kernels.engine import get_engine, set_engine
from nplayers.training import Settings, fit
from tests.support.checks import shaken

torch = pytest.importorskip("torch")
torch_layers = pytest.importorskip("benchmarking.torch_layers")
torch_peer = pytest.importorskip("benchmarking.torch_peer")
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def settings_restored():
    """A workload chooses the engine and the threads for its whole process."""
    engine, threads = get_engine(), torch.get_num_threads()
    yield
    set_engine(engine)
    torch.set_num_threads(threads)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def assert_same_as_peer(model, shape, rng):
    """Two training passes, then evaluation with the statistics that they left."""
    model.to(dtype=np.float64).train()
    peer = torch_peer.build(model.config(), model.state_dict())
    for _ in range(2):
        x = rng.random((2, *shape))
        output = model(x)
        found = peer(torch.tensor(x).contiguous(memory_format=torch.channels_last))
        assert relative_error(found.detach().numpy(), output.numpy()) < 1e-9
    upstream = rng.standard_normal(output.shape)
    output.backward(upstream)
    found.backward(torch.tensor(upstream))
    found_grads = flat(p.grad.numpy() for p in peer.parameters())
    assert relative_error(found_grads, flat(p.grad for p in model.parameters())) < 1e-8
    found = peer.eval()(torch.tensor(x))
    assert relative_error(found.detach().numpy(), model.eval()(x).numpy()) < 1e-9


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lenet", {}),
        ("lenet-cl", {}),
        ("lenet-cl", {"rescale": False}),
        ("base-relu", {}),
        ("base-respro", {}),
        ("dk", {"depth": 2}),
        ("dk-cl", {"depth": 3}),
        ("dk-cl", {"depth": 3, "alpha": 1.5}),
        ("tcnn-mnist", {}),
    ],
)
def test_torch_peer_has_the_same_outputs_and_gradients(name, options, rng):
    assert_same_as_peer(models.build(name, **options), models.PRESETS[name].input_shape, rng)


@pytest.mark.parametrize(
    "name", ["pooled-cnn", "deep-chain", "separable", "resnet8", "resnet20", "mobilenet-tiny"]
)
def test_torch_peer_of_an_ordinary_network(name, rng):
    model, shape = build_preset(resized(name, 0.3, 12))
    assert shape == (3, 12, 12)
    assert_same_as_peer(shaken(model, rng), shape, rng)


def test_width_and_size_go_only_where_a_network_takes_them():
    assert resized("separable", 0.5, 48) == "separable:width=0.5:input_shape=3,48,48"
    assert resized("separable:width=2", 0.5, None) == "separable:width=2"
    assert resized("lenet", 0.5, None) == "lenet"
    assert build_preset("pooled-cnn:width=0.5")[0][0].out_channels == 16


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("vgg", "choose from .*deep-chain"),
        ("separable:depth=2", "no option 'depth'"),
        ("separable:width=0", "positive number"),
        ("separable:wide", "KEY=VALUE"),
    ],
)
def test_a_mistaken_network_is_explained(spec, cause):
    with pytest.raises(ValueError, match=cause):
        build_preset(spec)


@pytest.mark.parametrize("side", ["numpy", pytest.param("c", marks=needs_compiler)])
def test_each_engine_takes_the_peers_steps(side):
    workloads = step_workloads("separable:width=0.25:input_shape=3,8,8", [side], batch_size=8)
    ours, theirs = (workload.prepare() for workload in workloads.values())
    assert get_engine() == side
    losses = np.array([(ours().item(), theirs().item()) for _ in range(3)])
    assert losses[-1, 0] < losses[0, 0]
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-3)


@needs_compiler
@pytest.mark.parametrize("spec", ["small-mlp:units=8", "small-cnn:pools=True:input_shape=2,16"])
def test_jax_takes_the_steps_that_fit_does(spec):
    pytest.importorskip("jax")
    workloads = step_workloads(spec, [FIT], batch_size=8, peer=JAX)
    ours, theirs = (workload.prepare() for workload in workloads.values())
    found = fit(
        workloads[FIT].model(),
        (workloads[FIT].inputs, workloads[FIT].labels),
        epochs=4,
        progress=False,
    )
    np.testing.assert_allclose(found.step_losses, [theirs() for _ in range(4)], rtol=1e-3)
    assert ours() == pytest.approx(found.step_losses[0])
    assert min(workloads[FIT].time(ours, 0.01)) > 0 < min(workloads[JAX].time(theirs, 0.01))


@pytest.mark.parametrize("handwritten", [True, False])
def test_tensor_peer_with_either_batch_norm(handwritten, rng, monkeypatch):
    monkeypatch.setattr(torch_layers, "handwritten_is_faster", lambda device: handwritten)
    assert_same_as_peer(models.build("tcnn-mini"), (3, 32, 32), rng)


def test_tensor_peer_stays_in_the_lowered_layout(rng):
    def convolution():
        return layers.TensorConv2d(1, 1, 3, contract=(2, 3), produce=(2, 3), padding=1)

    block = layers.Residual(convolution(), layers.BatchNorm(1), layers.PReLU())
    model = layers.Sequential(convolution(), block)
    peer = torch_peer.build(model.config(), model.state_dict())
    y = peer(torch.randn(2, 1, 5, 5, 4, 2, 3))
    assert y.permute(0, 4, 2, 3, 1, 5, 6).is_contiguous()


def test_deep_peer_keeps_its_range_in_float32():
    model, shape = build_preset("dk-cl:depth=64:input_shape=3,8,8")
    inputs = random_images(2, shape)
    workload = TorchInference(config=model.config(), state=model.state_dict(), inputs=inputs)
    found, expected = workload.to_host(workload.prepare()()), model(inputs).numpy()
    assert relative_error(found[0] - found[1], expected[0] - expected[1]) < 1e-3


def test_both_sides_take_the_same_training_steps():
    model, shape = build_preset("lenet-cl")
    step = {"config": model.config(), "state": model.state_dict(), "labels": np.arange(8)}
    ours, theirs = (
        side(inputs=random_images(8, shape), **step).prepare() for side in (NplayersStep, TorchStep)
    )
    losses = np.array([(ours().item(), theirs().item()) for _ in range(4)])
    assert losses[-1, 0] < losses[0, 0]
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-4)


@pytest.mark.parametrize(
    ("respro", "relu"),
    [("lenet-cl", "lenet"), ("base-respro", "base-relu"), ("dk-cl:depth=2", "dk:depth=2")],
)
def test_onnx_peer_is_the_matching_relu_network(respro, relu):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model, shape = build_preset(respro)
    twin, inputs = onnx_peer.relu_twin(model), random_images(3, shape)
    assert twin.config() == build_preset(relu)[0].config()
    workload = OnnxInference(graph=onnx_peer.build(twin, inputs.shape), inputs=inputs)
    assert relative_error(workload.prepare()(), twin(inputs).numpy()) < 1e-5


def test_a_layer_that_the_peer_lacks_is_named():
    model = layers.Sequential(layers.Hardtanh())
    with pytest.raises(ValueError, match="no Hardtanh layer"):
        torch_peer.build(model.config(), {})


def test_pytorchs_recipe_takes_the_steps_that_fit_does(rng):
    recipe = pytest.importorskip("benchmarking.torch_recipe")
    still = {"crop": 0, "flip": False, "reflect": False, "alternate": False, "scales": None}
    settings = Settings.from_recipe("cnn-fast", epochs=3, batch_size=8, **still)
    model = models.build("cnn-fast", 4, (3, 8, 8), widths=(4, 6)).to(dtype=np.float64)
    half = rng.standard_normal((8, 3, 8, 4))  # The peer always flips, which must not matter.
    images, labels = np.concatenate([half, half[..., ::-1]], 3), np.arange(8) % 4
    model[0].whiten(images)
    peer = torch_peer.build(model.config(), model.state_dict())
    recipe.fit(peer, torch.tensor(images), torch.tensor(labels), settings)
    loss = layers.CrossEntropyLoss(label_smoothing=settings.label_smoothing)
    fit(model, (images, labels), loss=loss, progress=False, **settings.fit_arguments())
    for name, weight in model.named_parameters():
        assert relative_error(peer.get_parameter(name).detach().numpy(), weight.numpy()) < 1e-6

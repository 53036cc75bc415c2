"""What is assigned to a layer after construction acts everywhere, or is refused."""

import copy
import inspect
import json
import pickle

import numpy as np
import pytest

import nplayers as nl
from nplayers.layers.config import LIBRARY
from nplayers.models.resnet import BasicBlock, ResNet
from tests.support.checks import assert_close
from tests.support.sequences import Outputs


def reloaded(model, tmp_path):
    nl.save_checkpoint(tmp_path / "checkpoint.h5", model)
    return nl.load_checkpoint(tmp_path / "checkpoint.h5")


def assert_acts_everywhere(model, x, expected, tmp_path):
    assert_close(model.eval()(x).data, expected, 1e-5)
    assert_close(nl.fold(model, x.shape[1:])(x), expected, 1e-4)
    assert_close(reloaded(model, tmp_path)(x).data, expected, 1e-5)


@pytest.mark.parametrize("value", [lambda w: w * 0.1, lambda w: w.numpy(), lambda w: 0.0])
def test_a_parameter_takes_only_a_parameter(value):
    layer = nl.Linear(3, 2)
    weight = layer.weight
    with pytest.raises(TypeError, match=r"Linear.weight is a parameter.*nl\.Parameter"):
        layer.weight = value(weight)
    assert layer.weight is weight
    layer.bias = None
    with pytest.raises(TypeError, match="bias is a parameter"):
        layer.bias = value(weight)
    layer.bias = nl.Parameter(np.ones(2, np.float32))
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]


def test_a_buffer_takes_an_array_and_keeps_its_kind(rng, device):
    norm, x = nl.BatchNorm(2).to(device).eval(), rng.standard_normal((3, 2), np.float32)
    norm.running_mean, norm.num_batches_tracked = np.array([1.0, 2.0]), 5
    state = norm.state_dict()
    assert (state["running_mean"].dtype, state["num_batches_tracked"]) == (np.float32, 5)
    assert_close(norm(x).numpy(), x - [1, 2], 1e-4)
    with pytest.raises(TypeError, match="running_var is a buffer"):
        norm.running_var = "ones"


@pytest.mark.parametrize("persistent", [False, True])
def test_a_buffer_may_be_none_for_a_while(persistent):
    layer = nl.Identity()
    layer.register_buffer("table", None, persistent)
    for _ in range(2):
        layer.table = nl.Tensor(np.ones(2, np.float32))
        assert layer.to(dtype=np.float64).table.dtype == np.float64
        assert ("table" in layer.state_dict()) == persistent
        layer.table = None


def test_a_running_average_has_pytorchs_values_and_gradients(rng):
    torch = pytest.importorskip("torch")

    def run(base, tensor):
        class Centre(base):
            def forward(self, x):
                self.running = 0.9 * self.running.detach() + 0.1 * x.mean(0)
                return x - self.running

        layer = Centre()
        layer.register_buffer("running", tensor(np.zeros(2)))
        for batch in batches:
            x = tensor(batch, requires_grad=True)
            (layer(x) ** 2).sum().backward()
        return layer, np.asarray(x.grad)

    batches = rng.standard_normal((3, 4, 2))
    (ours, found), (theirs, expected) = (
        run(nl.Module, nl.Tensor),
        run(torch.nn.Module, torch.tensor),
    )
    assert_close(found, expected)
    assert_close(
        copy.deepcopy(ours).state_dict()["running"], theirs.state_dict()["running"].numpy()
    )
    assert not ours.parameters()


# What each constructor is given, where that is required or a default would hide a change.
GIVEN = {
    **{"in_channels": 4, "out_channels": 4, "kernel_size": 3, "num_features": 4, "channels": 4},
    **{"in_features": 6, "out_features": 3, "num_groups": 2, "num_channels": 4, "hidden": 4},
    **{"normalized_shape": 6, "output_size": 2, "mean": 0.5, "std": 2.0, "function": "elu"},
    **{"contract": (2,), "produce": (2,), "unflattened_size": (2, 2), "dim": 1, "padding": 1},
    **{"columns": 6, "input_size": 6, "hidden_size": 3, "num_embeddings": 5, "embedding_dim": 2},
    **{"gate": 2, "hardswish": True},
}
OTHERS = {
    **{"algorithm": "toeplitz", "padding_mode": "reflect", "approximate": "tanh", "dim": -3},
    **{"function": "tanh", "contract": (1, 2), "produce": (3,), "unflattened_size": (4, 1)},
    **{"groups": 2, "num_groups": 4, "padding": 0, "end_dim": 2, "components": 2, "axis": 2},
    **{"n_fft": 8, "power": 1, "pad_mode": "constant", "norm": "slaney", "mel_scale": "slaney"},
    **{"kernel_size": 2, "alpha": 3.0, "stride": 2, "mode": "bilinear"},
}
DETECTOR = ("RowFeatures", "SignalFeatures", "SoundFeatures", "GaussianMixture")  # Not public.
COMPOSITE = (*DETECTOR, "Sequential", "Residual", "Parallel", "ConformalLayers", "ResNet")


def arguments_of(name):
    return inspect.signature(LIBRARY[name]).parameters


def sample_shape(name):
    if name in ("TableEncoder", "DenseEnsemble"):
        return (6,)
    if name in ("Spectrogram", "LogMel", "SoundAugmentation"):
        return 1, 500
    if name in ("GRU", "LSTM"):
        return 4, 6
    if name.startswith("Tensor"):
        return 4, 6, 6, 2
    return (4, *(6,) * int(name[-2])) if name[-2].isdigit() else (4, 6, 6)


@pytest.mark.parametrize(
    ("name", "argument"),
    [(name, each) for name in LIBRARY if name not in COMPOSITE for each in arguments_of(name)],
)
def test_an_argument_that_is_set_later_acts_or_is_refused(name, argument, rng):
    declared = arguments_of(name)
    given = {key: GIVEN[key] for key in declared if key in GIVEN}
    if "Pool" in name and "stride" in declared:
        given["stride"] = 3
    if "output_padding" in declared and argument != "stride":
        given["stride"] = 2
    if name == "Upsample":
        given = {"size": 4} if argument == "size" else {"scale_factor": 3.0}
        given |= {"mode": "bilinear", "align_corners": False} if argument == "align_corners" else {}
    if argument == "axis":
        del given["dim"]
    old = given.get(argument, declared[argument].default)
    if argument in OTHERS or old is None:
        value = OTHERS.get(argument, 2)
    else:
        value = (not old) if isinstance(old, bool) else old + (1 if type(old) is int else 0.25)
    layer = LIBRARY[name](**given).eval()
    before, x = layer.config(), rng.standard_normal((2, *sample_shape(name)), np.float32)
    x = np.float32(x > 0) if name == "Embedding" else x
    try:
        setattr(layer, argument, value)
    except (AttributeError, TypeError, ValueError):
        assert layer.config() == before
        assert argument not in ("padding", "dilation", "eps", "momentum", "algorithm", "p")
        return
    twin = LIBRARY[name](**given | {argument: value}).eval()
    twin.load_state_dict(layer.state_dict())
    assert layer.config() == twin.config()
    if name in ("GRU", "LSTM"):
        layer, twin = Outputs(layer), Outputs(twin)
    expected = twin(x.copy()).data
    assert_close(layer(x.copy()).data, expected, 1e-6)
    assert_close(nl.fold(layer, x.shape[1:])(x), expected, 1e-4)


@pytest.mark.parametrize(
    ("padding", "changes"),
    [
        (1, {"stride": (2, 2)}),
        (1, {"dilation": (2, 2), "padding": (2, 2)}),
        ("same", {"dilation": 2}),
    ],
)
def test_a_changed_convolution_is_pytorchs(padding, changes, rng, tmp_path):
    torch = pytest.importorskip("torch")
    conv, x = nl.Conv2d(2, 3, 3, padding=padding), rng.standard_normal((2, 2, 7, 7), np.float32)
    weights = conv.parameters()
    for name, value in changes.items():
        setattr(conv, name, value)
    assert all(a is b for a, b in zip(weights, conv.parameters(), strict=True))
    arrays = (torch.tensor(each) for each in (x, conv.weight.data, conv.bias.data))
    expected = torch.nn.functional.conv2d(*arrays, **{"padding": padding} | changes)
    assert_acts_everywhere(conv, x, expected.numpy(), tmp_path)


def test_setting_an_argument_draws_no_random_numbers():
    weights = []
    for stride in None, 2:
        nl.manual_seed(0)
        conv = nl.Conv2d(1, 1, 3)
        if stride:
            conv.stride = stride
        weights.append(nl.Linear(2, 2).weight.data)
    np.testing.assert_array_equal(*weights)


def test_sizes_may_follow_pruned_weights(rng, tmp_path):
    layer, x = nl.Linear(3, 4, bias=False), rng.standard_normal((2, 3), np.float32)
    with pytest.raises(AttributeError, match=r"out_features cannot become 2.*weight"):
        layer.out_features = 2
    layer.weight = nl.Parameter(layer.weight.data[:2])
    layer.out_features = 2
    assert_acts_everywhere(layer, x, x @ layer.weight.data.T, tmp_path)


def test_a_weight_of_another_kernel_size_needs_that_size(tmp_path):
    conv, x = nl.Conv1d(1, 1, 3, bias=False), np.ones((1, 1, 6), np.float32)
    conv.weight = nl.Parameter(np.ones((1, 1, 5), np.float32))
    with pytest.raises(ValueError, match="set kernel_size to match"):
        conv(x)
    conv.kernel_size = 5
    assert_acts_everywhere(conv, x, np.full((1, 1, 2), 5.0), tmp_path)


def test_an_option_that_only_pytorch_has_is_refused():
    with pytest.raises(AttributeError, match="no option return_indices"):
        nl.Conv2d(1, 1, 1).return_indices = True


def test_changes_inside_a_library_block_reach_the_checkpoint(rng, tmp_path):
    model, x = ResNet(18, num_classes=3).eval(), rng.standard_normal((1, 3, 16, 16), np.float32)
    model.conv1, model.maxpool = nl.Conv2d(3, 64, 3, 1, 1), nl.Identity()
    model.layer4[0].conv1.stride = model.layer4[0].downsample[0].stride = 1
    model.fc = nl.Sequential(nl.Dropout(), nl.Linear(512, 2))
    assert_close(reloaded(model, tmp_path)(x).data, model.eval()(x).data, 1e-6)


def test_a_block_that_cannot_be_rebuilt_is_refused():
    block = BasicBlock(2, 2)
    block.extra = nl.ReLU()
    with pytest.raises(ValueError, match="extra was added or removed: build the model yourself"):
        nl.from_config(block.config())


@pytest.mark.parametrize(("width", "bias"), [(2, True), (5, True), (1, False)])
def test_the_layers_of_an_imported_model_can_be_replaced(width, bias, rng, tmp_path):
    pytest.importorskip("onnx")
    body, path = nl.Sequential(nl.Linear(3, 8), nl.Tanh()), tmp_path / "model.onnx"
    nl.export.to_onnx(nl.fold(nl.Sequential(body, nl.Linear(8, 5)), (3,)), path)
    model, x = nl.from_onnx(path), rng.standard_normal((4, 3), np.float32)
    model.layers[-1] = head = nl.Linear(8, width, bias)
    expected = head(body(x)).data
    assert_close(model(x).data, expected, 1e-5)
    assert_close(nl.fold(model, (3,))(x), expected, 1e-5)
    assert any(each is head.weight for each in model.parameters())
    model.layers.append(nl.ReLU())
    with pytest.raises(ValueError, match="not added or removed"):
        model(x)


def test_a_layer_in_several_places_is_still_one_after_a_checkpoint(tmp_path):
    twice, other = nl.Sequential(nl.Linear(3, 3), nl.BatchNorm(3)), nl.Linear(3, 3)
    other.weight = twice[0].weight
    model = nl.Sequential(twice, nl.Tanh(), twice, nl.Residual(other, shortcut=twice[0]))
    loaded = reloaded(model, tmp_path)
    assert loaded[0] is loaded[2] and loaded[3].shortcut is loaded[0][0]
    assert loaded[3][0].weight is loaded[0][0].weight
    assert len(loaded.parameters()) == len(model.parameters()) == 5
    assert loaded.config() == json.loads(json.dumps(model.config()))
    np.testing.assert_equal(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("shared", [{"1": "0"}, {"0.weight": "0.bias"}, {"0.weight": "0"}])
def test_only_equal_things_are_shared(shared):
    config = nl.Sequential(nl.Linear(2, 3), nl.ReLU()).config()
    with pytest.raises(ValueError, match="cannot be the same"):
        nl.from_config(config | {"shared": shared})


def test_sample_inputs_are_copied_but_never_stored():
    model, samples = nl.Sequential(nl.Linear(2, 2)), np.full((1, 2), 1234.5678)
    config, keys = model.config(), list(model.state_dict())
    model.sample_inputs = samples
    assert (model.config(), list(model.state_dict())) == (config, keys)
    np.testing.assert_array_equal(copy.deepcopy(model).sample_inputs, samples)
    stored = pickle.dumps(model)
    assert samples.tobytes() not in stored and pickle.loads(stored).sample_inputs is None


@pytest.mark.parametrize("kind", [nl.Sequential, nl.Residual, nl.Parallel, nl.ConformalLayers])
def test_a_container_runs_an_assigned_layer_or_refuses_it(kind, rng):
    model, new = kind(nl.Linear(3, 3)), nl.Linear(3, 3)
    x = rng.standard_normal((2, 3), np.float32)
    with pytest.raises(AttributeError, match="head would be ignored"):
        model.head = new
    setattr(model, "0", new)
    assert_close(model(x).numpy(), kind(new)(x).numpy(), 0)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_a_container_with_its_own_forward_may_name_layers():
    class Headed(nl.Sequential):
        def forward(self, x):
            return self.head(super().forward(x))

    model = Headed(nl.Linear(3, 3))
    model.head = nl.Linear(3, 2)
    assert model.output_shape((3,)) == (2,)


def test_a_wrapped_model_keeps_its_class_names_and_its_input_scale(rng):
    x, labels = rng.integers(0, 256, (12, 3), np.uint8), np.arange(12) % 3
    model = nl.Linear(3, 3)
    nl.fit(model, nl.datasets.Dataset(x, labels, ["z", "a", "m"]), epochs=1, progress=False)
    program = nl.fold(nl.Sequential(nl.Sequential(model), nl.Softmax(1)), (3,))
    assert list(program.classes) == ["z", "a", "m"]
    with pytest.raises(ValueError, match="was trained on 0 to 1"):
        program(x.astype(np.float32))

    new_head = nl.Sequential(model, nl.Linear(3, 3)).trained_on
    assert (new_head.dtype, new_head.classes) == ("uint8", [])
    new_front = nl.Sequential(nl.Normalize(0, 255), model).trained_on
    assert (new_front.range, new_front.classes) == (None, ["z", "a", "m"])
    assert nl.Sequential(nl.ReLU()).trained_on is None

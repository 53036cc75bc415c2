"""A module with only a `forward` has PyTorch's numbers, and folds to the same function."""

import threading
import types

import numpy as np
import pytest

import nplayers as nl
from nplayers import functional as F
from nplayers.autograd.backend import to_device
from tests.support.checks import assert_close, laid_out

SHAPE = (4, 5, 6)


class Written(nl.Module):
    def __init__(self, formula):
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


def ours(device):
    def constant(*shape):
        return nl.Parameter(to_device(drawn(*shape), device))

    names = ("cat", "stack", "where", "maximum", "minimum", "einsum")
    return types.SimpleNamespace(F=F, c=constant, **{name: getattr(nl, name) for name in names})


def theirs(torch):
    names = ("cat", "stack", "where", "maximum", "minimum", "einsum")
    return types.SimpleNamespace(
        F=torch.nn.functional,
        c=lambda *shape: torch.tensor(drawn(*shape)),
        **{name: getattr(torch, name) for name in names},
    )


def drawn(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape)


# Each line is valid both here and in PyTorch. `m.c` makes a parameter of a shape.
FORMULAS = """
x + 1 - 2 * x / 3
(3 - x) * (2 / (x.abs() + 1)) - (-x) ** 2
m.c(4, 1, 1) * x + m.c(5, 6) - x / m.c(1, 4, 5, 1)
m.c(6) - x + m.c(1) / (x.exp() + m.c(4, 1, 6))
x.mean((2, 3), keepdim=True) * m.c(5, 6) + m.c(2, 1, 1, 1, 1)[0]
(m.c(3, 1, 1, 1, 1) * x).sum(0)
x * x.mean(dim=(2, 3)).sigmoid()[:, :, None, None]
x / (x.pow(2).sum(1, keepdim=True) + 1).sqrt() - x.amax(-1, keepdim=True)
2 ** x.tanh() + x.erf() + (x * x + 1).log() + x.clip(-0.5) + x.clamp(max=0.2) + x.clip(0, 1)
x.var((2, 3)) + x.var(dim=[-1, 2], correction=0) + x.amin((2, 3))
x.sum((1, 2, 3))
(x.abs() + 1) ** m.c(4, 1, 1) + (x * x + 1) ** x.tanh() + x ** m.c(1).detach().clip(3)
m.cat([x[..., :1].expand_as(x), m.c(1, 6).expand(len(x), 4, 5, -1)], 1)
x.flatten(1).mean(1) * 2 + 1
x.reshape(x.shape[0], 2, 2, 5, 6).swapaxes(1, 2).reshape(len(x), -1, 5, 6)
x.view(-1, 20, 6).permute(0, 2, 1).contiguous().unsqueeze(1).squeeze(1).flatten(start_dim=1)
x.permute(2, 0, 3, 1).tanh().sum(0).permute(0, 2, 1)
x[:, 1:3, ::2, -4:] + x[:, :2, 1:4, :4]
x[..., 0] + x[:, -1, None, :, 2]
x[:, [3, 0, 0]][: x.shape[0]]
x.chunk(2, dim=1)[0] * x.split([2, 2], 1)[1].sigmoid()
m.cat([x, m.F.relu(x), x[:, :1]], 1)
m.cat([x, m.c(1, 4, 2, 6)[[0] * len(x)]], dim=-2)
m.stack([x, x * 2], 1) + m.stack([x, x.tanh()]).mean(0)[:, None]
m.stack([x, -x], dim=-1)
m.where(x > 0.1, x, 0.3 * x) + m.where(x <= -x.tanh() + 1, 2.0, x)
m.where((x > 0) & ~(x >= 1) | (x < m.c(6) - 2), x.exp(), m.c(5, 1))
x * (x != 0) + x * (m.F.relu(x) == 0) + x * (m.c(6) < x)
m.F.relu(m.where(x > 0, 1.0, -1.0)) * x
m.maximum(x, x.mean(1, keepdim=True)) + m.minimum(m.c(6), x)
x @ m.c(6, 3) + (x @ m.c(6))[..., None]
m.c(2, 5) @ x + (m.c(5) @ x)[:, :, None]
x @ x.swapaxes(2, 3) + x @ m.c(4, 6, 5)
m.einsum("nchw,dc->ndhw", x, m.c(3, 4))
m.einsum("nchw,ndhw,c->nd", x, x.tanh(), m.c(4))
m.F.relu6(3 * x) + m.F.leaky_relu(x, 0.2) + m.F.hardtanh(x) + m.F.prelu(x, m.c(4))
m.F.silu(x) + m.F.gelu(x) + m.F.gelu(x, approximate="tanh") + m.F.hardswish(3 * x)
m.F.elu(x, 0.7) + m.F.softplus(x, 2) + m.F.mish(x) + m.F.sigmoid(x) + m.F.tanh(x)
m.F.softmax(x, 1) + m.F.log_softmax(x, dim=-1)
m.F.pad(x, (1, 2, 0, 1, 2, 0), value=0.5)
m.F.pad(x, (-1, 2, 1, -2))
m.F.pad(x, (2, 1, 4, 0), "reflect") + m.F.pad(x, (0, 3, 2, 2), "replicate")
m.F.pad(x, (2, 6, 1, 0), "circular")
m.F.max_pool2d(x, 3, 2, 1) + m.F.avg_pool2d(x, 2, ceil_mode=True)
m.F.adaptive_avg_pool2d(x, (3, 4)) + m.F.adaptive_max_pool2d(x, (3, 4))
m.F.adaptive_avg_pool2d(x, (7, None)) + m.F.adaptive_max_pool2d(x, 1)
m.F.interpolate(x, scale_factor=1.5) + m.F.interpolate(x, (7, 9))
m.F.conv2d(x, m.c(6, 2, 3, 2), m.c(6), (2, 1), 1, (1, 2), 2)
m.F.conv2d(x, m.c(3, 4, 2, 4), padding="same")
m.F.conv1d(x[:, :, 0], m.c(3, 4, 2)).sum(2) + m.F.conv3d(x[:, None], m.c(3, 1, 4, 5, 6)).flatten(1)
m.F.conv_transpose2d(x, m.c(4, 3, 3, 2), m.c(6), 2, 1, 1, 2)
m.F.linear(x, m.c(3, 6), m.c(3))
m.F.batch_norm(x, m.c(4).detach(), m.c(4).detach() * 2, m.c(4), None)
m.F.layer_norm(x, (5, 6), m.c(5, 6), m.c(5, 6)) + m.F.group_norm(x, 2, m.c(4))
m.F.dropout(x, 0.5, training=False)
""".strip().splitlines()


def formula(text, library):
    return eval(f"lambda x: {text}", {"m": library})


@pytest.mark.parametrize("text", FORMULAS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_and_gradients_are_pytorchs(text, rng, device):
    torch = pytest.importorskip("torch")
    batch = rng.standard_normal((3, *SHAPE))
    twin = torch.tensor(batch, requires_grad=True)
    expected = formula(text, theirs(torch))(twin)
    upstream = rng.standard_normal(expected.shape)
    expected.backward(torch.tensor(upstream))
    x = nl.Tensor(laid_out(batch, "channels-last", device), requires_grad=True)
    y = formula(text, ours(device))(x)
    y.backward(upstream)
    assert_close(y.data, expected.detach().numpy())
    assert_close(x.grad, twin.grad.numpy())


@pytest.mark.parametrize("text", FORMULAS)
def test_the_trace_is_the_same_function(text, rng, device, tmp_path):
    model = Written(formula(text, ours(device))).to(device, np.float64)
    batch = to_device(rng.standard_normal((3, *SHAPE)), device)
    nl.Program(model.lower(SHAPE), SHAPE, np.float64).save(tmp_path / "model.h5")
    program = nl.load(tmp_path / "model.h5", device)
    assert_close(program(batch), model(batch).data)
    assert program(batch[:0]).shape == (0, *model.output_shape(SHAPE))


def test_whole_powers_of_negative_numbers_and_of_zero():
    powers, x = np.arange(4.0), np.array([[-2.0], [0.0], [3.0]])
    program = nl.Program(Written(lambda x: x**powers).lower((1,)), (1,), np.float64)
    assert_close(program(x), x**powers)


def test_a_negative_step(rng):
    x = rng.standard_normal((2, *SHAPE), np.float32)
    program = nl.Program(Written(lambda x: x[:, ::-1, 3:0:-2, 1]).lower(SHAPE), SHAPE)
    assert_close(program(x), x[:, ::-1, 3:0:-2, 1])


REFUSED = {
    "reads the values": [
        lambda x: x if x.sum((1, 2, 3)).numpy()[0] else -x,
        lambda x: nl.Tensor(np.tanh(x.data)),
        lambda x: nl.Tensor(np.concatenate([x, x], 1)),
        lambda x: x[x > 0],
        lambda x: x.argmax(1),
    ],
    "mixes the samples": [
        lambda x: x if x.mean() > 0 else -x,
        lambda x: x - x.mean(0),
        lambda x: x[::-1],
        lambda x: x[:100],
        lambda x: x + x[0],
        lambda x: nl.cat([x, x]),
        lambda x: x.reshape(-1, 6),
        lambda x: x.flatten(1) @ x.flatten(1).T,
        lambda x: F.softmax(x, 0),
        lambda x: x * np.arange(len(x)).reshape(-1, 1, 1, 1),
        lambda x: x * np.ones((2, 1, 1, 1)),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.max_pool2d(x.swapaxes(0, 1), 2),
    ],
    "size of the batch": [
        lambda x: x / len(x),
        lambda x: x.tanh() if x.shape[0] > 8 else x,
        lambda x: x + np.random.default_rng().random(6),
    ],
    "only some batch sizes": [lambda x: x.reshape(2, 4, 5, 6)],
    "evaluation mode too": [lambda x: F.dropout(x)],
    "rounds to int32": [lambda x: x.to(dtype=np.int32)],
}


@pytest.mark.parametrize(
    ("cause", "forward"), [(cause, each) for cause, found in REFUSED.items() for each in found]
)
def test_a_refusal_names_the_module_and_the_line(cause, forward):
    with pytest.raises(nl.TraceError, match=f"^Written cannot be folded.*{cause}") as error:
        nl.fold(nl.Sequential(nl.ReLU(), nl.Residual(Written(forward))), SHAPE)
    assert f"{__file__}, line {forward.__code__.co_firstlineno}:" in str(error.value)


@pytest.mark.parametrize("forward", [lambda x: (x, x), lambda x: x.T, lambda x: nl.Tensor(1.0)])
def test_the_output_is_one_batch(forward):
    with pytest.raises(nl.TraceError, match=r"Written cannot be folded: its forward returns"):
        nl.fold(Written(forward), SHAPE)


class Mix(nl.Module):
    def __init__(self):
        self.share = nl.Parameter(np.float32(0.25))

    def forward(self, a, b, flip=False):
        return self.share * a + (1 - self.share) * b, -a if flip else a


class Network(nl.Module):
    def __init__(self):
        self.twice, self.norm, self.mix = nl.Conv2d(4, 4, 3, padding=1), nl.BatchNorm2d(4), Mix()
        self.head = nl.Sequential(nl.AdaptiveAvgPool2d(1), nl.Flatten(), nl.Linear(4, 3))

    def forward(self, x):
        _unused = x.exp()
        y, z = self.mix(self.twice(F.relu(self.norm(self.twice(x)))), x, flip=True)
        return self.head(F.dropout(y + z, 0.5, self.training))


def test_a_model_in_training_mode_is_traced_as_in_evaluation_and_left_alone(rng):
    model, x = Network(), rng.standard_normal((3, *SHAPE), np.float32)
    model(x)
    before = model.state_dict()
    program = nl.fold(model, SHAPE)
    assert all(each.training for each in model.modules())
    np.testing.assert_equal(model.state_dict(), before)
    assert_close(program(x), model.eval()(x).data, 1e-5)
    assert "elementwise" not in [node.primitive.kind for node in program.graph.nodes]


def test_other_threads_stay_in_training_mode():
    seen = []

    def forward(x):
        thread = threading.Thread(target=lambda: seen.append(model.training))
        thread.start(), thread.join()
        return x if model.training else -x

    model = Written(forward)
    assert len(model.lower(SHAPE)) == 1 and set(seen) == {True}


def test_the_summary_shows_each_call():
    names = [line.split("(")[0].split()[0] for line in Network().summary(SHAPE).splitlines()]
    assert [name for name in names if name[0].isupper()] == [
        *("Conv2d", "BatchNorm2d", "Conv2d", "AdaptiveAvgPool2d", "Flatten", "Linear")
    ]


def test_a_respro_in_a_forward_is_a_block_of_one():
    convolution, respro = nl.Conv2d(4, 2, 1), nl.ReSPro()
    first, block = Written(lambda x: respro(convolution(x))).lower(SHAPE)
    assert (first.kind, block.kind, block.inner()) == ("convolution", "block", [])


@pytest.mark.parametrize("step", [lambda x, y: y + y.tanh(), lambda x, y: y.tanh() + x])
def test_two_thousand_nodes(step, rng, tmp_path):
    def forward(x):
        y = x
        for _ in range(1000):
            y = step(x, y)
        return y

    x = rng.standard_normal((2, 3), np.float32)
    nl.fold(Written(forward), (3,)).save(tmp_path / "deep.h5")
    program = nl.load(tmp_path / "deep.h5")
    assert len(program.graph.nodes) == 2000
    assert_close(program(x), forward(nl.Tensor(x)).data, 1e-5)


def test_parts_may_have_the_names_of_optional_members(rng):
    class Named(nl.Module):
        def __init__(self):
            self.linear, self.fuse, self.lower = (nl.Linear(3, 3) for _ in range(3))

        def forward(self, x):
            return self.fuse(self.linear(x).tanh() + self.lower(x))

    named, x = Named(), rng.standard_normal((2, 3), np.float32)
    model = nl.Sequential(named, nl.ReLU(), named, nl.ReSPro())
    assert "linear.weight" in named.state_dict() and not nl.Residual(named).linear
    expected = nl.ReSPro()(named(F.relu(named(x)))).data
    assert_close(model(x).data, expected, 1e-6)
    assert_close(nl.fold(model, (3,))(x), expected, 1e-5)
    assert_close(nl.fold(named, (3,))(x), named(x).data, 1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [("config", {"width": 3}), ("gain", 1.5), ("lower", 0.1), ("lower", []), ("fuse", None)],
)
def test_settings_may_have_the_names_of_optional_methods(name, value, rng):
    class Named(nl.Module):
        linear = True

        def forward(self, x):
            return 2 * x

    named, x = Named(), rng.standard_normal((2, 3), np.float32)
    model = nl.Sequential(named, nl.ReLU(), named, nl.ReSPro())
    expected, config = model(x).data, model.config()
    setattr(named, name, value)
    assert model.config() == config and "Named()" in model.summary((3,))
    assert_close(model(x).data, expected, 1e-6)
    assert_close(nl.fold(model, (3,))(x), expected, 1e-5)


def test_a_fuse_that_takes_no_layer_is_not_called(rng):
    class Branches(nl.Identity):
        def fuse(self):
            raise AssertionError("this would merge the branches for good")

    x = rng.standard_normal((2, 3), np.float32)
    assert_close(nl.Sequential(Branches(), nl.ReLU())(x).data, np.maximum(x, 0), 1e-7)

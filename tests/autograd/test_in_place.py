"""In-place operations give PyTorch's values and gradients: recorded, under no_grad and folded."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import nplayers as nl
from nplayers import functional as F
from nplayers.autograd.backend import to_device
from tests.support.checks import assert_close, laid_out

SHAPE = (4, 3, 6)

# Each program is valid here and in PyTorch. It starts from x, and leaves its result in y.
PROGRAMS = """
y = x; x += 1
y = x; x -= x.tanh(); x *= 3; x /= 2 + x.sigmoid().detach()[:, :1] * 0; x **= 2
y = x; F.relu(x, inplace=True)
y = x; F.relu6(x, True); x -= 1; F.leaky_relu(x, 0.2, inplace=True)
y = x; F.hardtanh(x, -0.5, 0.5, inplace=True)
y = x; F.elu(x, inplace=True)
y = x; F.silu(x, inplace=True); F.mish(x, True); F.hardswish(x, True); F.hardsigmoid(x, True)
y = x + 0 * nn.ReLU(inplace=True)(x); y = y + x
y = x; nn.ReLU6(True)(x); x = x + 0
y = x; nn.LeakyReLU(0.1, True)(x); nn.SiLU(True)(x); nn.Hardtanh(inplace=True)(x)
y = x; nn.Hardswish(True)(x); nn.Hardsigmoid(True)(x)
y = x; layer = nn.ReLU(True); layer.inplace = False; layer(x)
y = x; nn.Sequential(nn.Identity(), nn.ReLU(True))(x)
y = x; x[:, 1] += 1
y = x; v = x[:, 1:3, None, ::2]; v *= 2
y = x[:, 1:]; x += 2
y = x[:, :3]; v = x[:, 2:]; v *= -1
y = x[:, :3]; v = x[:, 2:]; del x; v *= -1
y = x; F.relu(x[:, 2:], inplace=True)
y = x; v = x.view(len(x), -1)[:, 5:20]; v += 1
y = x; v = x.permute(0, 2, 3, 1)[..., 0]; v -= 3
y = x; v = x.transpose(1, 2).unsqueeze(1); v *= 2
y = x; v = x.transpose(1, 2).reshape(len(x), -1); v *= 2
y = x; v = x.transpose(1, 2).contiguous(); v *= 2
y = x; v = x.contiguous(); v *= 2
y = x; v = x.clone(); v *= 2
y = x; v = x[:, [0, 2]]; v *= 2
y = x; v = nn.Flatten()(x); v *= 2
y = x; v = nn.Unflatten(1, (2, 2))(x); v[:, 0] = 5
y = x; v = F.pad(x, (0, 0)); v *= 2; v = F.pad(x, (-1, 0)); v *= 3
y = x; v = F.interpolate(x, (3, 6)); v *= 2
y = x; v = F.dropout(x, training=False); v *= 2
y = x[:, :1].expand(-1, 2, -1, -1); x += 1
y = x[:, :1].expand(-1, 2, -1, -1).contiguous(); y += 1; y = y + x[:, :2]
y = x; v = x[:, 0].detach(); v += 1
y = x; x[:, 0] = 0
y = x; x[:, 0] = x[:, 1] * 2
y = x; x[..., 1:5:2] = x[..., :1].exp()
y = x; x[:, [3, 0]] = x[:, 1:3] * 2
y = x; x[:, [3, 0]] += 1
y = x; x[:, 1, :, [4, 0]] = x[:, 2, :, :2] + 1
y = x; x[x < 0] = 0.5
y = x; x[x[..., 0] < 0] = 2
y = x; x[...] = x * 2
k = x > 0; n = k; k &= x < 1; k |= x < -1; y = x * n
""".strip().splitlines()


def run(program, x, library, nn, functional):
    names = {"x": x * 1, "m": library, "nn": nn, "F": functional}
    exec(program, names)
    return names["y"]


class Running(nl.Module):
    def __init__(self, program):
        self.program = program

    def forward(self, x):
        return run(self.program, x, nl, nl, F)


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_is_pytorchs(program, rng, device):
    torch = pytest.importorskip("torch")
    batch = rng.standard_normal((3, *SHAPE))
    twin = torch.tensor(batch, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        expected = run(program, twin, torch, torch.nn, torch.nn.functional)
    upstream = rng.standard_normal(expected.shape)
    expected.backward(torch.tensor(upstream))
    expected, model = expected.detach().numpy(), Running(program).to(device, np.float64)

    x = nl.Tensor(laid_out(batch, "channels-last", device), requires_grad=True)
    y = model(x)
    y.backward(upstream)
    assert_close(y.data, expected)
    # PyTorch's slope of hardsigmoid is 1/6 in float32, whatever the type.
    assert_close(x.grad, twin.grad.numpy(), 1e-6 if "ardsigmoid" in program else 1e-10)
    with nl.no_grad():
        assert_close(model(x).data, expected)
    assert_close(nl.fold(model, SHAPE)(to_device(batch, device)), expected)


def test_a_step_by_hand(device):
    layer = nl.Linear(3, 2).to(device)
    before, parameters = layer.state_dict(), layer.parameters()
    layer(np.ones((4, 3), np.float32)).sum().backward()
    with nl.no_grad():
        for p in layer.parameters():
            p.grad *= 0.5
            p -= 0.1 * p.grad
        layer.weight *= 0.1
        layer.weight[0] += 1
        layer.bias[1] = 7
    layer.bias.data -= 1
    assert list(map(id, layer.parameters())) == list(map(id, parameters))
    assert all(p.is_leaf and p.requires_grad and p.dtype == np.float32 for p in parameters)
    after = layer.state_dict()
    np.testing.assert_allclose(after["weight"], (before["weight"] - 0.2) / 10 + [[1], [0]], 1e-5)
    np.testing.assert_allclose(after["bias"], [before["bias"][0] - 1.2, 6], 1e-5)


def test_a_buffer_stays_one():
    layer = nl.BatchNorm1d(2)
    layer.running_var *= np.array([2.0, 3.0])
    layer.num_batches_tracked += 1
    state = layer.state_dict()
    assert (state["running_var"].tolist(), state["num_batches_tracked"]) == ([2, 3], 1)
    assert state["running_var"].dtype == np.float32


def test_views_of_a_parameter_follow_the_optimizer():
    p = nl.Parameter(np.ones((2, 2)))
    row, shared, kept = p[0], p.detach(), p.detach().clone()
    p.sum().backward()
    nl.SGD([p], 0.25).step()
    assert [each.numpy().max() for each in (row, shared, kept)] == [0.75, 0.75, 1]


def test_neither_the_tape_nor_the_caller_loses_an_array():
    given = np.array([[-1.0, 2.0]])
    x, w = nl.Tensor(given), nl.Parameter(np.array([3.0, 4.0]))
    y = (x * w).exp()
    loss = y.sum()
    F.relu(x, inplace=True)
    x[0, 1] = 9
    y *= 0
    with nl.no_grad():
        w += 1
    loss.backward()
    assert (given.tolist(), x.numpy().tolist()) == ([[-1, 2]], [[0, 9]])
    np.testing.assert_allclose(w.grad, [-np.exp(-3), 2 * np.exp(8)])


def test_what_is_written_into_a_constant_gets_a_gradient():
    w, out = nl.Parameter(np.array([1.0, 2.0])), nl.Tensor(np.zeros((3, 2)))
    out[0] = w[None]
    out[1:, 0] += w[1] * 3
    out.backward(np.arange(6.0).reshape(3, 2))
    assert (out.numpy().tolist(), w.grad.tolist()) == ([[1, 2], [6, 0], [6, 0]], [0, 19])


def test_dropout_in_place():
    x = nl.Tensor(np.ones((1, 100), np.float32))
    nl.Dropout(0.5, inplace=True)(x)
    assert set(x.numpy().ravel().tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("p += p * 2", "no_grad"),
        ("def forward(p): p += 1\nforward(p)", "no_grad"),
        ("p[0] = 1", "no_grad"),
        ("v = p.T; v *= 2", "no_grad"),
        ("x += np.ones((3, 2, 2))", "cannot change shape"),
        ("n = x.argmax(0); n *= 0.5", "cannot store float64"),
        ("v = x[0].expand(3, 2); v += 1", "expanded"),
    ],
)
def test_what_pytorch_refuses_is_refused(program, cause):
    p, x = nl.Parameter(np.ones((2, 2))), nl.Tensor(np.ones((2, 2)))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=cause):
        exec(program, {"p": p, "x": x, "np": np})
    assert p.numpy().tolist() == x.numpy().tolist() == [[1, 1], [1, 1]]


def test_a_weight_that_is_scaled_outside_a_forward_stays_a_parameter():
    layer = nl.Linear(2, 2)
    weight, before = layer.weight, layer.weight.numpy().copy()
    layer.weight *= 0.1
    assert layer.parameters()[0] is weight and weight.is_leaf and weight.requires_grad
    np.testing.assert_allclose(layer.state_dict()["weight"], before / 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("y = m.Tensor(x.dtype.type(0)).expand(x.shape).clone(); y += x", "into a constant"),
        ("y = m.Tensor(x.dtype.type(0)).expand(x.shape).clone(); y[:] = x", "into a constant"),
        ("y = x; x[0] = 1", "mixes the samples"),
        ("y = x.max(1).indices * 1.0", "indices"),
    ],
)
def test_what_a_program_cannot_hold_is_refused(program, cause):
    with pytest.raises(nl.TraceError, match=cause):
        nl.fold(Running(program), SHAPE)


def test_a_detached_value_does_not_keep_the_graph():
    y = nl.Parameter(np.ones(4)) * 2
    kept, source = [y.detach(), y[1:].reshape(3, 1).detach()], weakref.ref(y)
    del y
    assert source() is None
    kept[1] += 1
    assert kept[1].numpy().tolist() == [[3]] * 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_shares_nothing(duplicate):
    x = nl.Tensor(np.ones(3))
    view = x[1:]
    for each in (duplicate(x), duplicate(view)):
        each += 1
    assert x.numpy().tolist() == [1, 1, 1] and view.numpy().tolist() == [1, 1]

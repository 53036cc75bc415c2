"""Muon against its definition, written with singular values, and against PyTorch's."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd import Parameter
from nplayers.autograd.backend import to_device


def by_definition(weight, grads, lr, nesterov, hold_norm):
    w, total = weight.reshape(len(weight), -1), 0
    for grad in grads:
        g = grad.reshape(w.shape)
        total = 0.9 * total + g
        u, s, vt = np.linalg.svd(g + 0.9 * total if nesterov else total, full_matrices=False)
        s = s / np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        w = w * (len(w) ** 0.5 / np.linalg.norm(w) if hold_norm else 1 - lr * 0.1)
        w = w - lr * max(1, w.shape[0] / w.shape[1]) ** 0.5 * (u * s) @ vt
    return w.reshape(weight.shape)


def stepped(kind, weight, grads, device="cpu", **options):
    parameter = Parameter(to_device(weight.copy(), device))
    optimizer = kind([parameter], **options)
    for grad in grads:
        parameter.grad = to_device(grad, device)
        optimizer.step()
    return parameter.numpy()


@pytest.mark.parametrize("shape", [(4, 7), (7, 4), (1, 5), (6, 2, 3, 3), (20, 1, 3, 3), (3, 2, 5)])
@pytest.mark.parametrize(("nesterov", "hold_norm"), [(True, False), (False, False), (True, True)])
def test_follows_the_definition(shape, nesterov, hold_norm, rng, device):
    weight, *grads = rng.normal(size=(5, *shape))
    options = {"lr": 0.05, "nesterov": nesterov, "hold_norm": hold_norm}
    found = stepped(nl.Muon, weight, grads, device, momentum=0.9, **options)
    np.testing.assert_allclose(found, by_definition(weight, grads, **options), atol=1e-10)


def test_many_weights_move_as_each_does_alone(rng, device):
    """A GPU stacks those of one shape, tall or wide. These overfill one launch."""
    shapes = [(4, 6), (6, 4), (4, 2, 3), (2, 3, 2, 2), (5, 5), (130, 140), (3,)] * 6
    forms = [{}, {"hold_norm": True, "lr": 0.1}, {"ns_steps": 2}, {"row_axes": (0, -1)}]
    given = [(rng.normal(size=(3, *shape)), forms[n % 4]) for n, shape in enumerate(shapes)]
    parameters = [Parameter(to_device(arrays[0].copy(), device)) for arrays, _ in given]
    groups = [{"params": [p], **form} for p, (_, form) in zip(parameters, given, strict=True)]
    optimizer = nl.Muon(groups)
    for step in 1, 2:
        for parameter, (arrays, _) in zip(parameters, given, strict=True):
            parameter.grad = to_device(arrays[step], device)
        optimizer.step()
    for parameter, ((weight, *grads), form) in zip(parameters, given, strict=True):
        alone = stepped(nl.Muon, weight, grads, **form)
        np.testing.assert_allclose(parameter.numpy(), alone, atol=1e-12)


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_matches_pytorch_within_bfloat16(shape, adjust, rng):
    torch = pytest.importorskip("torch", "2.9")
    weight, *grads = rng.normal(size=(4, *shape)).astype(np.float32)
    theirs = torch.nn.Parameter(torch.tensor(weight))
    optimizer = torch.optim.Muon([theirs], adjust_lr_fn=adjust)
    for grad in grads:
        theirs.grad = torch.tensor(grad)
        optimizer.step()
    expected = theirs.detach().numpy() - weight
    found = stepped(nl.Muon, weight, grads, adjust_lr_fn=adjust) - weight
    assert np.linalg.norm(found - expected) < 0.04 * np.linalg.norm(expected)


def test_rows_may_span_several_axes(rng):
    weight, *grads = rng.normal(size=(3, 2, 5, 3))
    found = stepped(nl.Muon, weight, grads, row_axes=(0, -1))
    flat = [each.transpose(0, 2, 1).reshape(6, 5) for each in (found, weight, *grads)]
    np.testing.assert_allclose(flat[0], stepped(nl.Muon, flat[1], flat[2:]), atol=1e-12)


def test_vectors_follow_sgd(rng):
    weight, *grads = rng.normal(size=(4, 6))
    options = {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0}
    found, expected = (stepped(kind, weight, grads, **options) for kind in (nl.Muon, nl.SGD))
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_zeros_stay_zeros(device):
    zeros = np.zeros((3, 4), np.float32)
    assert not stepped(nl.Muon, zeros, [zeros], device, hold_norm=True).any()


@pytest.mark.parametrize(
    "bad", [{"ns_steps": 0}, {"momentum": 1}, {"adjust_lr_fn": "x"}, {"row_axes": (0, -2)}]
)
def test_refuses_bad_options(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        nl.Muon([Parameter(np.ones((2, 2)))], **bad)


def test_linear_schedule_matches_pytorch():
    torch = pytest.importorskip("torch")
    theirs = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.3)
    expected = torch.optim.lr_scheduler.LinearLR(theirs)
    found = nl.LinearLR(nl.SGD([Parameter(np.ones(1))], 0.3))
    for _ in range(8):
        assert found.get_last_lr() == pytest.approx(expected.get_last_lr())
        theirs.step(), expected.step(), found.step()

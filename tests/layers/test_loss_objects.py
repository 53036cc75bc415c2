"""The losses that `fit` takes, and gradient clipping, against PyTorch."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host

WEIGHT = np.array([0.5, 2.0, 0.0, 1.5])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CrossEntropyLoss", {}),
        ("CrossEntropyLoss", {"weight": WEIGHT}),
        ("CrossEntropyLoss", {"label_smoothing": 0.2}),
        ("CrossEntropyLoss", {"weight": WEIGHT, "label_smoothing": 0.3}),
        ("MSELoss", {}),
        ("L1Loss", {}),
        ("BCEWithLogitsLoss", {}),
        ("BCEWithLogitsLoss", {"weight": WEIGHT, "pos_weight": WEIGHT[::-1].copy()}),
    ],
)
def test_a_loss_against_pytorch(name, options, reduction, rng, device):
    torch = pytest.importorskip("torch")
    scores = 5 * rng.standard_normal((7, 4))
    scores[0] = 0, 800, -800, 0
    target = rng.integers(4, size=7) if name == "CrossEntropyLoss" else rng.random((7, 4))
    x = nl.Tensor(to_device(scores, device), requires_grad=True)
    twin = torch.tensor(scores, requires_grad=True)
    theirs = {k: torch.tensor(v) if k.endswith("weight") else v for k, v in options.items()}
    loss = getattr(nl, name)(reduction=reduction, **options)(x, target)
    expected = getattr(torch.nn, name)(reduction=reduction, **theirs)(twin, torch.tensor(target))
    upstream = np.array(rng.standard_normal(loss.shape))
    loss.backward(to_device(upstream, device))
    expected.backward(torch.tensor(upstream))
    np.testing.assert_allclose(loss.numpy(), expected.detach(), 1e-10, 1e-12)
    np.testing.assert_allclose(to_host(x.grad), twin.grad, 1e-10, 1e-12)


def test_options_do_not_widen_float32():
    x = nl.Tensor(np.zeros((2, 4), np.float32), requires_grad=True)
    assert nl.CrossEntropyLoss(WEIGHT, label_smoothing=0.1)(x, [0, 1]).dtype == np.float32
    assert nl.BCEWithLogitsLoss(pos_weight=WEIGHT)(x, np.ones((2, 4))).dtype == np.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nl.L1Loss()(x, np.zeros(4)), "equal shapes"),
        (lambda x: nl.BCEWithLogitsLoss()(x, np.zeros((4, 1))), "equal shapes"),
        (lambda x: nl.BCEWithLogitsLoss(pos_weight=[1, 2])(x, np.zeros((4, 4))), "pos_weight"),
        (lambda x: nl.CrossEntropyLoss([1, 2])(x, [0, 1, 0, 1]), "4 classes"),
        (lambda x: nl.CrossEntropyLoss([1, -2]), "0 or more"),
        (lambda x: nl.CrossEntropyLoss(label_smoothing=1.5), "from 0 to 1"),
        (lambda x: nl.MSELoss(reduction="max"), "reduction"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(nl.Tensor(np.zeros((4, 4))))


@pytest.mark.parametrize("norm_type", [2, 1, 3.5, np.inf])
@pytest.mark.parametrize("max_norm", [0.5, 100])
def test_clipping_against_pytorch(max_norm, norm_type, rng, device):
    torch = pytest.importorskip("torch")
    grads = [np.array(rng.standard_normal(shape), np.float32) for shape in [(3, 4), (5,), ()]]
    ours = [nl.Parameter(to_device(np.zeros_like(grad), device)) for grad in grads]
    theirs = [torch.zeros(grad.shape, requires_grad=True) for grad in grads]
    for own, twin, grad in zip(ours, theirs, grads, strict=True):
        own.grad, twin.grad = to_device(grad, device), torch.tensor(grad)
    norm = nl.clip_grad_norm_([*ours, nl.Parameter(np.ones(2))], max_norm, norm_type)
    expected = torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type)
    assert float(norm) == pytest.approx(float(expected), rel=1e-6)
    for own, twin in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(to_host(own.grad), twin.grad.numpy(), 1e-6, strict=True)


def test_clipping_a_gradient_whose_square_overflows():
    parameter = nl.Parameter(np.zeros(4, np.float32))
    parameter.grad = np.full(4, 1e30, np.float32)
    nl.clip_grad_norm_(parameter, 2)
    np.testing.assert_allclose(parameter.grad, 1, 1e-6)
    parameter.grad[0] = np.nan
    with pytest.raises(RuntimeError, match="nan"):
        nl.clip_grad_norm_(parameter, 2, error_if_nonfinite=True)

"""The losses against PyTorch, and at the ends of their range."""

import itertools

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from tests.support.checks import TOLERANCE, assert_close


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["cross_entropy", "mse_loss"])
def test_against_pytorch(name, reduction, dtype, rng, device):
    torch = pytest.importorskip("torch")
    scores = (5 * rng.standard_normal((7, 4))).astype(dtype)
    if name == "cross_entropy":
        target = ours = rng.integers(4, size=7)
    else:
        target = rng.standard_normal((7, 4)).astype(dtype)
        ours = to_device(target, device)
    x = nl.Tensor(to_device(scores, device), requires_grad=True)
    twin = torch.tensor(scores, requires_grad=True)
    loss = getattr(nl, name)(x, ours, reduction=reduction)
    expected = getattr(torch.nn.functional, name)(twin, torch.tensor(target), reduction=reduction)
    upstream = np.array(rng.standard_normal(loss.shape), dtype)
    loss.backward(to_device(upstream, device))
    expected.backward(torch.tensor(upstream))
    assert loss.dtype == x.grad.dtype == dtype
    assert_close(loss.data, expected.detach().numpy(), TOLERANCE[dtype])
    assert_close(x.grad, twin.grad.numpy(), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("logits", "loss", "gradient"),
    [([1e8, 1e8], np.log(2), [0.5, -0.5]), ([1000, 0], 1000, [1, -1]), ([-np.inf, 0], 0, [0, 0])],
)
def test_cross_entropy_of_extreme_logits(logits, loss, gradient, device):
    x = nl.Tensor(to_device(np.float32([logits]), device), requires_grad=True)
    result = nl.cross_entropy(x, np.array([1]))
    result.backward()
    assert result.item() == pytest.approx(loss)
    assert x.grad.tolist() == [gradient]


@pytest.mark.parametrize("label", [-1, 7])
def test_names_a_label_out_of_range(label, device):
    with pytest.raises(ValueError, match=rf"(?<!\d){label}\b"):
        nl.cross_entropy(nl.Tensor(to_device(np.zeros((2, 7)), device)), np.array([0, label]))


@pytest.mark.parametrize("labels", [[0], [[0], [1]], [0.5, 1.0]])
def test_refuses_labels_of_another_shape_or_kind(labels):
    with pytest.raises((ValueError, TypeError), match="label"):
        nl.cross_entropy(nl.Tensor(np.zeros((2, 3))), np.array(labels))


def test_mse_refuses_a_target_that_would_broadcast():
    with pytest.raises(ValueError, match=r"\(3, 1\)"):
        nl.mse_loss(nl.Tensor(np.zeros((3, 1))), np.zeros(3))


def test_the_sum_over_no_samples_is_zero(device):
    x = nl.Tensor(to_device(np.zeros((0, 3)), device), requires_grad=True)
    loss = nl.cross_entropy(x, np.zeros(0, np.int64), reduction="sum")
    loss.backward()
    assert loss.item() == 0 and x.grad.shape == (0, 3)


def test_mse_does_not_round_its_target_to_whole_number_inputs():
    with pytest.raises(TypeError, match="floats"):
        nl.mse_loss(np.array([1, 2]), np.array([1.5, 2.5]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("places", [(), (6,), (3, 5), (2, 1, 3)])
def test_cross_entropy_per_pixel_or_step_against_pytorch(places, reduction, rng, device):
    torch = pytest.importorskip("torch")
    for weighted, smoothing, ignored in itertools.product([False, True], [0, 0.2], [-100, 0, 255]):
        count, classes = rng.integers(4, 9), rng.integers(2, 7)
        scores = 3 * rng.standard_normal((count, classes, *places))
        labels = rng.integers(classes, size=(count, *places))
        labels[rng.random(labels.shape) < 0.3], labels[0] = ignored, 1
        weight = rng.uniform(0.1, 2, classes) if weighted else None
        options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        x = nl.Tensor(to_device(scores, device), requires_grad=True)
        twin = torch.tensor(scores, requires_grad=True)
        loss = nl.cross_entropy(x, labels, weight, **options)
        expected = torch.nn.functional.cross_entropy(
            twin, torch.tensor(labels), torch.tensor(weight) if weighted else None, **options
        )
        upstream = np.array(rng.standard_normal(loss.shape))
        loss.backward(to_device(upstream, device))
        expected.backward(torch.tensor(upstream))
        assert_close(loss.data, expected.detach().numpy())
        assert_close(x.grad, twin.grad.numpy())


def test_an_ignored_label_counts_for_nothing_whatever_its_logits():
    logits = np.array([[-np.inf, 0], [0, 0]])
    assert nl.cross_entropy(logits, np.uint8([255, 1]), ignore_index=255).item() == np.log(2)


def test_a_reduction_in_the_place_of_the_weights_is_named():
    with pytest.raises(TypeError, match="reduction='sum'"):
        nl.cross_entropy(np.zeros((1, 2)), [0], "sum")

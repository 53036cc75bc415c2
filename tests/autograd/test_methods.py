"""Comparing, printing and rearranging tensors."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import to_device


def test_equality_is_element_by_element(device):
    t = Tensor(to_device(np.array([0.0, 1.0, 2.0]), device))
    assert (t * (t != 1)).numpy().tolist() == [0, 0, 2]
    assert (t * (t == t * t / 2)).numpy().tolist() == [0, 0, 2]
    assert (1 == t).numpy().tolist() == [False, True, False]  # noqa: SIM300
    assert t not in (None, "text")


def test_an_array_on_the_left_gives_a_tensor():
    assert (np.arange(2) != Tensor([0.0, 0.0])).numpy().tolist() == [False, True]


def test_tensors_are_hashed_by_identity():
    a, b = Tensor([1.0, 2.0]), Tensor([1.0, 2.0])
    assert {a: 1, b: 2}[b] == 2 and b not in {a}


def test_a_parameter_is_found_in_a_list_by_identity():
    found = [Parameter(np.ones(shape)) for shape in (1, 1, 3, (2, 2), (2, 2))]
    assert [found.index(each) for each in found] == [0, 1, 2, 3, 4]
    assert found[1] not in found[:1] and found[3] != found[4]
    assert (found[3] == found[4]).numpy().all()


def test_one_number_is_formatted_as_a_number(device):
    loss = Tensor(to_device(np.array(0.12345), device), requires_grad=True) * 2
    assert (f"{loss:.3f}", f"{loss}", int(loss * 10)) == ("0.247", str(loss), 2)


def test_argmax(device):
    t = Tensor(to_device(np.array([[1.0, 3.0, 3.0], [4.0, 0.0, 1.0]]), device))
    assert t.argmax().item() == 3
    assert t.argmax(1).numpy().tolist() == t.argmax(dim=-1).numpy().tolist() == [1, 0]
    assert t.argmax(axis=0, keepdims=True).shape == (1, 3)


def test_clip_passes_the_gradient_at_its_limits_and_keeps_integers():
    t = Tensor([-2.0, -1.0, 0.0, 1.0, 2.0], requires_grad=True)
    t.clip(-1, 1).backward(np.arange(5.0))
    assert t.grad.tolist() == [0, 1, 2, 3, 0]
    assert Tensor(np.array([1, 200], np.uint8)).clip(max=9).dtype == np.uint8


def test_joins_keep_float32_and_take_any_axis(device):
    a = Tensor(to_device(np.ones((2, 3), np.float32), device), requires_grad=True)
    for y in (nl.cat([a, a]), nl.stack([a, a], -1), nl.where(a > 0, 1.0, a), nl.maximum(a, 0)):
        assert (y.dtype, y.device) == (np.float32, device)
    nl.cat([a, 2 * a], axis=0).backward(np.arange(12.0).reshape(4, 3))
    assert Tensor(a.grad).numpy().tolist() == [[12, 15, 18], [21, 24, 27]]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda t: t.mean(axis=0, dim=1), "two names"),
        (lambda t: t.sum((0, -2)), "twice"),
        (lambda t: t.flatten(2), "out of bounds"),
        (lambda t: t.split([1, 1], 1), "cannot split"),
        (lambda t: nl.cat([t, t.T], 1), r"\(2, 3\), \(3, 2\)"),
        (lambda t: nl.cat([]), "one or more"),
        (lambda t: nl.stack([t, t[0]]), "one shape"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mistake(Tensor(np.ones((2, 3))))


def test_a_cast_to_whole_numbers_passes_no_gradient():
    x = Tensor(np.array([1.5, 2.5]), requires_grad=True)
    (x * x.to(dtype=np.int64)).sum().backward()
    np.testing.assert_array_equal(x.grad, [1, 2])

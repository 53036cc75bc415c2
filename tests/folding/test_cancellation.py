"""Large constants, masks and offsets fold to the model's outputs, with no check to fall back on."""

import numpy as np
import pytest

import nplayers as nl
import nplayers.functional as F
from nplayers.folding.pipeline import STRATEGIES
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.random_layers import seeded

WIDTH = 4
HIDDEN = np.float32([0, -np.inf, 0, -np.inf])


class Formula(nl.Module):
    def __init__(self, function):
        self.function = function
        self.a, self.b, self.c = (nl.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.function(self, x)


def near(level, deviation):
    return lambda rng: (level + deviation * rng.standard_normal((16, WIDTH))).astype(np.float32)


def masks(rng):
    x = (rng.random((16, WIDTH)) < 0.6).astype(np.float32)
    x[:, 0] = 1
    return x


def stamped(rng):
    x = near(0, 1)(rng)
    x[:, 0] = 1.7e9 + 128 * rng.integers(-4, 5, len(x))
    return x


def twins(rng):
    return near(0, 1)(rng)[:, [0, 1, 0, 1]]


SELECT = np.eye(WIDTH, dtype=np.float32)[::-1]
SWAP = SELECT[::-1] - SELECT[::-1][[2, 3, 0, 1]]
FINE = near(47.375, 1e-4)
CASES = {
    "mask": (lambda m, x: F.softmax(m.a(x) + (1 - x) * -1e9, -1), masks),
    "mask from 1": (lambda m, x: F.softmax((x - 1) * 1e9 + m.a(x), -1), masks),
    "mask in two steps": (lambda m, x: F.softmax(m.a(x) + (x * 1e9 - 1e9), -1), masks),
    "mask of a layer": (lambda m, x: F.softmax(m.a(x) + (1 - x @ SELECT) * -1e9, -1), masks),
    "mask before layers": (lambda m, x: m.c(m.b(m.a(x) + (1 - x) * -1e9)), lambda r: masks(r) ** 0),
    "infinite mask": (lambda m, x: F.softmax(m.a(x) + HIDDEN, -1), near(0, 1)),
    "infinite outputs": (lambda m, x: (m.a(x) + HIDDEN) * 2, near(0, 1)),
    "time in a branch": (
        lambda m, x: m.a(nl.cat([(x[:, :1] - 1.7e9) / 128, x[:, 1:]], 1)),
        stamped,
    ),
    "fine": (lambda m, x: (x - 47.375) * 1e4, FINE),
    "fine in steps": (lambda m, x: (x - 47.375) / 100 * 1e6, FINE),
    "fine after a product": (lambda m, x: ((x - 47.375) @ m.a.weight) * 1e4, FINE),
    "fine after a ReLU": (lambda m, x: F.relu((x - 47.375) @ m.a.weight) * 1e4, FINE),
    "fine in weights": (lambda m, x: (x - 47.375) @ (m.a.weight * 1e4), FINE),
    "fine after a choice": (lambda m, x: m.a((x @ SELECT - 47.375) * 1e4), FINE),
    "differences": (lambda m, x: m.b(m.a(x - x[:, [1, 2, 3, 0]])), near(1.7e9, 1e3)),
    "large branch": (lambda m, x: m.a(x) + x @ (SWAP * 1e7), twins),
    "brackets": (
        lambda m, x: (x.tanh() * 1e8 - x[:, [2, 3, 0, 1]].tanh() * 1e8) + m.a(x) + m.b(x),
        twins,
    ),
}


def assert_agrees(found, expected):
    """Each sample is within 1e-4 of its largest output that is not masked."""
    for ours, theirs in zip(found, expected, strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)]).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * max(scale, 1))


@pytest.mark.parametrize("case", CASES)
def test_a_formula_keeps_its_digits(case):
    rng, (function, draw) = seeded(0), CASES[case]
    model, x = Formula(function), draw(rng)
    for strategy in STRATEGIES:
        program = nl.fold(model, (WIDTH,), strategy=strategy, check=False)
        assert_agrees(program(x), model(x).numpy())
    assert "fallback" not in nl.fold(model, (WIDTH,)).report


def test_the_head_of_a_collapsed_block_leaves_an_offset_alone(rng):
    class Head(nl.Module):
        def forward(self, x):
            return (x - 500.0) @ np.ones((WIDTH, 1), np.float32)

    model = nl.Sequential(nl.Linear(WIDTH, WIDTH), nl.ReSPro(), Head())
    program = nl.fold(model, (WIDTH,), strategy="collapse", check=False)
    assert [stage.kind for stage in program.stages] == ["collapsed", "scale_shift", "dense"]


class Drawn(nl.Module):
    """A random graph over readings with an offset, a mask, and plain numbers, of WIDTH each."""

    def __init__(self, rng):
        self.level = np.float32(rng.choice([3.3, 47.375, 90, 1013.25, 3e5, 1.7e9], WIDTH))
        if rng.random() < 0.5:
            self.level[:] = self.level[0]
        self.unit = np.spacing(self.level) * np.float32(rng.choice([2, 30, 1000]))
        self.part, self.hide = 10.0 ** int(rng.integers(-3, 4)), -(10.0 ** int(rng.integers(4, 13)))
        self.steps = [(rng.integers(8), *rng.integers(2 + n, size=2)) for n in range(6)]
        self.layers = [nl.Linear(WIDTH, WIDTH, bias=rng.random() < 0.7) for _ in range(7)]

    def samples(self, rng):
        readings = self.level + self.unit * rng.standard_normal((16, WIDTH))
        return np.hstack([readings, masks(rng), near(0, 1)(rng)]).astype(np.float32)

    def forward(self, x):
        readings, mask, plain = (x[:, n * WIDTH : (n + 1) * WIDTH] for n in range(3))
        values = [(readings - self.level) * self.part / (self.unit * self.part), plain]
        for (kind, first, second), layer in zip(self.steps, self.layers, strict=False):
            a, b = values[first], values[second]
            values.append(
                [
                    lambda a, b, f: f(a),
                    lambda a, b, f: f(a) + b,
                    lambda a, b, f: F.relu(f(a)) - b,
                    lambda a, b, f: f(a * 1e6) * 1e-6,
                    lambda a, b, f: F.softmax(f(mask) + a + (1 - mask) * self.hide, -1),
                    lambda a, b, f: F.softmax(f(mask) + (mask - 1) * -self.hide, -1) * b,
                    lambda a, b, f: F.softmax(f(a) + HIDDEN, -1),
                    lambda a, b, f: ((readings - self.level) @ f.weight) / self.unit.max() + a,
                ][kind](a, b, layer)
            )
        return self.layers[-1](values[-1] + values[-2] + values[0])


def drawn(seed):
    rng = seeded(seed)
    model = Drawn(rng)
    x = model.samples(rng)
    program = nl.fold(model, x.shape[1:], strategy=STRATEGIES[seed % 3], check=False)
    return program, x, model(x).numpy()


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_with_large_constants(seed):
    program, x, expected = drawn(seed)
    assert_agrees(program(x), expected)
    assert_agrees(program(x[:1]), expected[:1])


@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_in_onnx(seed, tmp_path):
    program, x, expected = drawn(seed)
    assert_agrees(in_onnx_runtime(program, x, tmp_path), expected)


@pytest.mark.parametrize("seed", range(2))
def test_a_random_graph_in_c(seed, compiler):
    program, x, expected = drawn(seed)
    assert_agrees(program.compile()(x), expected)

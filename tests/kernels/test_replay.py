"""The recorder and the player, on functions of arrays."""

import numpy as np
import pytest

from nplayers.autograd.backend import add, compute, replaceable
from nplayers.kernels import engine, pointwise
from nplayers.kernels.buffers import aligned, zeros
from nplayers.kernels.compiled.calling import Size, pointer, run
from nplayers.kernels.replay.placeholder import Memory, NotRecordable
from nplayers.kernels.replay.player import Player, place_temporaries
from nplayers.kernels.replay.recorder import Recorder

pytestmark = pytest.mark.usefixtures("c_engine")


def played(function, x):
    """`function` recorded for one array, and its player's result for whatever `x` holds later."""
    recorder = Recorder()
    with recorder.recording():
        result = function(recorder.given(lambda: x, x)).as_view()
    player = Player(recorder, [result], engine.library())
    player.link(aligned(player.arena_bytes))
    return lambda: player.run() or player.array(result)


@replaceable
def _row_of_largest(x):
    return x[int(x.max(1).argmax())]


def _written(x):
    out = zeros((4, 12), x)
    out[1:, ::2] += x[::-1][:3]
    np.add.at(out, (x.argmax(1) % 4, 0), 1)
    np.maximum(out, x.sum(), out=out)
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda x: add(x.T, 2)[::-2] ** 2 / x.std() - np.arange(4),
        lambda x: np.where(x > 0, x, np.exp(x)).astype(np.float64).reshape(-1).cumsum(),
        lambda x: x.T.reshape(-1) @ np.concatenate([x[:2], -x[2:]]).ravel(),
        lambda x: x[x[:, 0].argmax()] * np.broadcast_to(x[:, :1], (4, 6))[3],
        lambda x: add(_row_of_largest(x), 1),
        lambda x: np.einsum("ab,cb->ca", x, np.stack(list(x)[1:])),
        _written,
    ],
)
def test_a_replay_follows_new_values(function, rng):
    x = np.ones((4, 6), np.float32)
    replay = played(function, x)
    for _ in range(3):
        x[...] = rng.normal(size=x.shape)
        np.testing.assert_array_equal(replay(), function(x), strict=True)


def _two_results(x):
    return x + 1, x * x


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda y: pointwise.relu(add(add(y, y), 1)), 1),
        (lambda y: add(pointwise.relu(y), y), 2),
        (lambda y: add(y, y.T), 2),
        (lambda y: add(y, y[:1]), 2),
        (lambda y: add(y[::-1], 1), 2),
        (lambda y: add(*compute(_two_results, y)), 3),
    ],
)
def test_an_element_wise_call_writes_over_an_input_only_if_nothing_else_reads_it(
    function, arrays, rng
):
    x = rng.normal(size=(64, 64)).astype(np.float32)
    found = played(lambda x: function(add(x, 1)), x)()
    np.testing.assert_array_equal(found, function(x + 1))
    assert found.base.origin.nbytes == arrays * x.nbytes  # The arena.


def test_a_setting_is_read_and_then_watched():
    recorder, settings = Recorder(), np.array([3, 7])
    with recorder.recording():
        given = recorder.given(lambda: settings, settings, readable=True)
        assert given[1, ...].item() == 7
    player = Player(recorder, [], engine.library())
    player.link(aligned(0))
    for place, holds in (0, True), (1, False):
        settings[place] += 1
        assert player.settings_hold() == holds


def _into_a_constant(x):
    np.zeros(x.shape)[...] = x


@pytest.mark.parametrize(
    "function",
    [
        *(np.asarray, np.array, np.ascontiguousarray, np.nonzero, np.unique, np.where),
        lambda x: np.array([x[0], x[1]]),
        lambda x: np.float32(x[0, 0]),
        lambda x: float(x.sum()),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x[: x.argmax()],
        lambda x: np.arange(24)[x.argmax()],
        lambda x: np.arange(6)[x.argmax(1)],
        lambda x: max(x[0]),
        lambda x: np.add.at(np.zeros(6), [0], x[0, :1]),
        replaceable(lambda x: float(x.sum())),
        _into_a_constant,
    ],
)
def test_values_cannot_escape(function):
    with pytest.raises(NotRecordable):
        played(lambda x: [function(x), x][1], np.ones((4, 6), np.float32))


@pytest.mark.parametrize(
    "function", [np.copyto, lambda a, b: np.add(a, b, out=a), replaceable(np.copyto)]
)
def test_a_constant_cannot_be_written_into(function):
    with pytest.raises(ValueError, match="read-only"):
        played(lambda x: function(np.zeros(3), x), np.ones(3))


def test_a_kernel_that_writes_into_a_constant_is_caught():
    def careless(x):
        run("copy_bytes", Size(12), pointer(x, (3,)), pointer(np.zeros(3, np.float32), (3,)))
        return x

    with pytest.raises(RuntimeError, match="did not come from `empty`"):
        played(careless, np.ones(3, np.float32))()


def test_temporaries_that_live_together_never_overlap(rng):
    memories = [Memory(np.empty(0), int(size)) for size in rng.integers(0, 5000, 200)]
    lives = np.sort(rng.integers(0, 20, (200, 2)), axis=1) + rng.integers(0, 80, (200, 1))
    used = [[m for m, life in zip(memories, lives, strict=True) if t in life] for t in range(100)]
    places, size = place_temporaries(used)
    most = 0
    for moment in range(100):
        alive = [
            m for m, (a, b) in zip(memories, lives, strict=True) if a <= moment <= b and m.size
        ]
        edges = np.ravel(sorted((places[m], places[m] + m.size) for m in alive))
        assert (np.diff(edges) >= 0).all() and not (edges[::2] % 64).any()
        most = max(most, sum(m.size for m in alive))
    assert most <= size <= 1.2 * most

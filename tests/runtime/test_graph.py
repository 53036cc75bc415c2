"""Graphs of primitives: running, cutting, and what a linear one says of itself."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.autograd.backend import to_device
from nplayers.runtime.graph import chain, cut
from tests.support.checks import assert_close

SHAPE = (2, 5, 4)


def linear_graph(rng):
    """Each linear primitive that is no layer, and each linear join."""
    draw = rng.standard_normal
    return rt.Graph(
        [
            (rt.Convolution(draw((3, 2, 3, 3)), draw(3), padding=(1, 1)), [0]),
            (rt.Constant((1, 5, 4), draw(20)), [1]),
            (rt.Concat(0), [0, 1, 2]),
            (rt.Reduce("mean", (1, 2)), [3]),
            (rt.Affine(draw((6, 1, 4)), draw((6, 1, 4))), [4]),
            (rt.Add(), [3, 5, 3]),
            (rt.Pad((0, 1, 0), (1, 2, 1), 0.5), [6]),
            (rt.Take(2, (4, 0, 0, 2)), [7]),
            (rt.Slice((1, 0, 0), (7, 8, 4), (2, 3, 1)), [8]),
            (rt.Reduce("sum", (0,)), [9]),
        ]
    )


def test_a_graph_runs_as_numpy_does(rng, device):
    graph, x = linear_graph(rng), rng.standard_normal((3, *SHAPE))
    convolution, constant, _, _, affine = (node.primitive for node in graph.nodes[:5])
    fixed = np.broadcast_to(constant.bias.reshape(1, 5, 4), (3, 1, 5, 4))
    y = np.concatenate([x, convolution.run(x), fixed], 1)
    y = 2 * y + y.mean((2, 3), keepdims=True) * affine.scale + affine.bias
    y = np.pad(y, [(0, 0), (0, 1), (1, 2), (0, 1)], constant_values=0.5)[..., [4, 0, 0, 2]]
    program = nl.Program([graph], SHAPE, np.float64, device=device)
    assert_close(program(x), y[:, 1::2, ::3].sum(1, keepdims=True))


@pytest.mark.parametrize("length", range(1, 11))
def test_transpose_matrix_norm_and_unbiased_agree(length, rng, device):
    graph = rt.Graph.pruned(linear_graph(rng).nodes, length)
    impulses = np.eye(np.prod(SHAPE)).reshape(-1, *SHAPE)
    matrix = (graph.run(impulses) - graph.run(0 * impulses)).reshape(len(impulses), -1).T
    assert graph.linear
    assert_close(graph.unbiased().run(impulses).reshape(len(impulses), -1).T, matrix)
    assert_close(graph.matrix(SHAPE).toarray(), matrix)
    assert np.linalg.norm(matrix, 2) <= graph.norm(SHAPE) * (1 + 1e-12)
    g = rng.standard_normal((2, *graph.output_shape(SHAPE)))
    placed = graph.map_arrays(lambda array: to_device(array, device))
    expected = (g.reshape(2, -1) @ matrix).reshape(2, *SHAPE)
    assert_close(placed.transpose(to_device(g, device), SHAPE), expected)


def test_the_field_of_branches_covers_them_all():
    wide = rt.Convolution(np.ones((2, 2, 3, 1)), padding=(1, 0))
    shift = [rt.Slice((0, 2, 0), SHAPE), rt.Pad((0, 0, 0), (0, 2, 0))]
    graph = rt.Graph([(wide, [0]), (shift[0], [0]), (shift[1], [2]), (rt.Concat(0), [1, 3])])
    assert (graph.field(SHAPE, 1), graph.field(SHAPE, 2)) == ((1, -1, 2), (1, 0, 0))
    pooled = rt.Graph([(rt.Reduce("mean", (1,)), [0]), (rt.Add(), [0, 1])])
    assert (pooled.field(SHAPE, 1), pooled.field(SHAPE, 2)) == (None, (1, 0, 0))


def test_a_flat_graph_is_cut_into_what_it_was_made_of(rng):
    relu = rt.Rectifier()
    gate = rt.Graph([(rt.Elementwise("sigmoid"), [0]), (rt.Multiply(), [0, 1])])
    stages = [relu, rt.Skip([rt.Skip([]), gate, rt.Skip([relu])]), gate, rt.Binarize()]
    flat = rt.Graph.of(stages)
    assert not any(node.primitive.inner() for node in flat.nodes)
    found = [[stage.kind for stage, _ in chain(s).walk(SHAPE)] for s in (cut(flat, SHAPE), stages)]
    assert found[0] == found[1]
    x = rng.standard_normal((2, *SHAPE))
    assert_close(flat.run(x), chain(stages).run(x))


def test_a_sum_that_broadcasts_is_no_skip():
    graph = rt.Graph([(rt.Reduce("max", (1,)), [0]), (rt.Add(), [0, 1])])
    assert [stage.kind for stage in cut(graph, SHAPE)] == ["graph"]


def test_concatenation_keeps_channels_last(rng):
    x = rng.standard_normal((2, 5, 4, 3)).transpose(0, 3, 1, 2)
    assert rt.Concat(0).run(x, x).transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([(rt.Add(), [0, 2]), (rt.Binarize(), [1])], "cycle"),
        ([(rt.Binarize(), [7])], "dangling"),
        ([(rt.Binarize(), [-1])], "at least 0"),
        ([(rt.Binarize(), [0]), (rt.Binarize(), [0])], "no node reads value 1"),
        ([(rt.Binarize(), [0, 0])], "cannot take 2"),
        ([(rt.Where(), [0, 0])], "cannot take 2"),
        ([(rt.Add(), [])], "cannot take 0"),
    ],
)
def test_bad_wiring_is_refused(nodes, cause):
    with pytest.raises(ValueError, match=cause):
        rt.Graph(nodes)


def fed_back(depth):
    """y ← tanh(y) + x, again and again: as skips, each would lie inside the next."""
    nodes = []
    for _ in range(depth):
        nodes += [(rt.Elementwise("tanh"), [len(nodes)]), (rt.Add(), [len(nodes) + 1, 0])]
    return rt.Graph(nodes)


def test_two_thousand_nodes_save_load_and_run_in_the_memory_of_a_few(rng, tmp_path):
    shape = (2000,)
    nl.Program(cut(fed_back(1000), shape), shape).save(tmp_path / "deep.h5")
    program, x = nl.load(tmp_path / "deep.h5"), rng.standard_normal((2, *shape), np.float32)
    expected = x
    for _ in range(1000):
        expected = np.tanh(expected) + x
    nl.Program(fed_back(1), shape)(x)  # The first call of any program imports threadpoolctl.
    tracemalloc.start()
    try:
        assert_close(program(x), expected, 1e-6)
        assert tracemalloc.get_traced_memory()[1] < 40 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("stage", "version"), [(rt.Binarize(), 1), (rt.Elementwise("exp"), 2)])
def test_the_lowest_version_is_written(stage, version, tmp_path):
    nl.Program([rt.Skip([stage])], SHAPE).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5") as file:
        assert file.attrs["format_version"] == version


def test_a_skip_must_keep_its_shape_although_a_sum_would_broadcast():
    with pytest.raises(ValueError, match="keep that shape"):
        nl.Program([rt.Skip([rt.Reduce("mean", (1,))])], SHAPE)


def test_a_weight_that_is_used_twice_stays_one_array(tmp_path):
    layer = nl.Linear(40, 40)
    program = nl.fold(nl.Sequential(layer, nl.Tanh(), nl.Residual(layer, nl.Tanh())), (40,))
    program.save(tmp_path / "model.h5")
    for each in (program, nl.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(program))):
        for graph in (each.graph, each.graph.map_arrays(np.float64)):
            first, second = (s.weight for s in graph.inner() if isinstance(s, rt.Dense))
            assert first is second


def test_weights_that_differ_in_one_number_stay_apart(rng):
    weight, x = rng.standard_normal((40, 40)), rng.standard_normal((2, 40))
    other = weight.copy()
    other[0, 1] += 1
    program = nl.Program([rt.Dense(weight), rt.Dense(other)], (40,), np.float64)
    assert_close(program(x), x @ weight.T @ other.T)


@pytest.mark.parametrize("inputs", [(0, 1), (1, 0)])
def test_a_residual_exports_alike_before_and_after_saving(inputs, tmp_path):
    program = nl.Program(rt.Graph([(rt.Binarize(), [0]), (rt.Add(), inputs)]), SHAPE)
    assert [stage.kind for stage in program.stages] == ["skip"]
    program.save(tmp_path / "model.h5")
    texts = set()
    for each in (program, nl.load(tmp_path / "model.h5")):
        nl.export.to_c(each, tmp_path / "net.c")
        texts.add((tmp_path / "net.c").read_text())
    assert len(texts) == 1


def test_the_summary_shows_the_wiring(rng):
    summary = nl.Program([linear_graph(rng)], SHAPE).summary()
    assert "1 = convolution(0)" in summary and "3 = concat(0, 1, 2)" in summary

"""Files whose graphs are miswired or too large are refused as they are opened."""

import tracemalloc

import pytest

import nplayers as nl
from nplayers.artifact import hdf5

RELU, ADD = {"kind": "rectifier"}, {"kind": "add"}


def graph(*nodes):
    return {"kind": "graph", "nodes": [list(node) for node in nodes]}


def nested(depth):
    stage = RELU
    for _ in range(depth - 1):
        stage = graph((stage, [0]))
    return stage


def fan(count):
    """`count` copies of the input, all live until one sum."""
    return graph(*[(RELU, [0])] * count, (ADD, list(range(1, count + 1))))


def padded(size):
    return {"kind": "pad", "before": [0, 0], "after": size}


@pytest.fixture
def opened(tmp_path):
    def load(*stages, **limits):
        tree = {"input_shape": [1, 1], "dtype": "float32", "stages": list(stages)}
        hdf5.write(tmp_path / "model.h5", "artifact", tree, 2)
        return nl.load(tmp_path / "model.h5", limits=nl.Limits(**limits))

    return load


CASES = {
    "cycle": [graph((ADD, [0, 2]), (RELU, [1]))],
    "dangling": [graph((RELU, [9]))],
    "no node reads": [graph((RELU, [0]), (RELU, [0]))],
    "only be a node of a graph": [ADD],
    "cannot combine": [graph((padded([1, 0]), [0]), (padded([2, 0]), [0]), (ADD, [1, 2]))],
    "cannot be joined": [graph((padded([0, 1]), [0]), ({"kind": "concat", "axis": 0}, [0, 1]))],
    "not an element-wise function": [{"kind": "elementwise", "function": "system"}],
    "65 levels of nesting": [nested(65)],
    "50,003 nodes": [fan(50_001)],
    "bytes to run one sample": [padded([2**13, 2**13]), fan(20)],
    "needs 4,398,0": [graph((padded([2**20, 0]), [0]), (padded([0, 2**20]), [0]), (ADD, [1, 2]))],
}


@pytest.mark.parametrize("cause", CASES)
def test_refused_before_anything_large_is_allocated(cause, opened):
    tracemalloc.start()
    try:
        with pytest.raises(nl.ArtifactError, match=f"model.h5 .*{cause}"):
            opened(*CASES[cause])
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_the_limits_can_be_reached_and_changed(opened):
    assert opened(nested(64))([[[-1.0]]]) == opened(nested(65), max_nesting=65)([[[0.0]]]) == 0
    assert opened(fan(8), max_nodes=10)([[[1.0]]]) == 8
    with pytest.raises(nl.ArtifactError, match=r"Limits\(max_nodes=10\)"):
        opened(fan(8), max_nodes=9)


def test_memory_counts_the_live_values_and_not_the_depth(opened):
    chain = graph(*[(RELU, [place]) for place in range(100)])
    assert opened(chain, max_bytes=8).output_shape == (1, 1)
    with pytest.raises(nl.ArtifactError, match="bytes to run one sample"):
        opened(fan(100), max_bytes=400)

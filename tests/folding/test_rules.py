"""Each rule fires where it is exact and cheaper, and nowhere else."""

import math
from collections import Counter

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.folding.rewriting import rewrite
from nplayers.folding.rules import RULES
from nplayers.runtime.graph import chain
from tests.support.checks import assert_close
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.random_layers import coin, integers

SHAPE = (4, 8, 8)
RNG = np.random.default_rng(0)
TO_FIRST, TO_LAST = rt.Transpose((2, 0, 1)), rt.Transpose((1, 2, 0))


def conv(inputs, outputs, size, stride=1, padding=0, dilation=1, groups=1, bias=True):
    size, stride, padding, dilation = (
        (n, n) if isinstance(n, int) else n for n in (size, stride, padding, dilation)
    )
    weight = RNG.standard_normal((outputs, inputs // groups, *size))
    bias = RNG.standard_normal(outputs) if bias else None
    return rt.Convolution(weight, bias, stride, padding, dilation, groups)


def norm(channels=4):
    return rt.ScaleShift(*RNG.standard_normal((2, channels)))


def dense(inputs, outputs):
    return rt.Dense(RNG.standard_normal((outputs, inputs)), RNG.standard_normal(outputs))


def branches(*chains):
    """The sum of chains over one input, added two at a time as a `forward` would."""
    nodes, total = [], None
    for branch in chains:
        value = 0
        for stage in branch:
            nodes.append((stage, [value]))
            value = len(nodes)
        if total is not None:
            nodes.append((rt.Add(), [total, value]))
        total = value if total is None else len(nodes)
    return rt.Graph(nodes)


def folded(stages, shape=SHAPE):
    """The kinds after rewriting, once the function and the work are seen to be no worse."""
    result = rewrite(rt.Graph.of(stages), shape, RULES, Counter())
    x = RNG.standard_normal((2, *shape))
    assert_close(result.run(x), chain(stages).run(x), 1e-11)
    assert result.total_multiply_adds(shape) <= chain(stages).total_multiply_adds(shape)
    return [node.primitive.kind for node in result.nodes]


ONE_CONVOLUTION = {
    "RepVGG": [branches([conv(4, 4, 3, 1, 1), norm()], [conv(4, 4, 1), norm()], [norm()])],
    "small branches first": [branches([], [norm()], [conv(4, 4, 1)], [conv(4, 4, 3, 1, 1)])],
    "strided": [branches([conv(4, 6, 3, 2, 1)], [conv(4, 6, 1, 2)])],
    "grouped": [branches([conv(4, 4, 3, 1, 1, groups=2)], [conv(4, 4, 1, groups=4)], [])],
    "dilated": [branches([conv(4, 4, 3, 1, 2, 2)], [conv(4, 4, 1)])],
    "crossed": [
        branches(*([conv(4, 4, k, 1, (k[0] // 2, k[1] // 2))] for k in [(1, 3), (3, 1), (3, 3)]))
    ],
    "a mean": [branches([conv(4, 4, 3, 1, 1)], [rt.AveragePool((3, 3), (1, 1), (1, 1))])],
    "a skip": [rt.Skip([conv(4, 4, 3, 1, 1)]), norm()],
    "a stack in a branch": [rt.Skip([conv(4, 9, 1, bias=False), conv(9, 4, 3, 1, 1)])],
    "expanded": [conv(4, 16, 1, bias=False), conv(16, 16, 3, 2, 1), norm(16), conv(16, 4, 1)],
    "wide middle": [conv(4, 32, 3, 1, 1), conv(32, 4, 3)],
    "shift first": [norm(), conv(4, 6, 3, groups=2)],
    "pad": [rt.Pad((0, 1, 2), (0, 1, 2)), conv(4, 4, 3, 1, 1)],
    "pad with an unread end": [rt.Pad((0, 1, 1), (0, 0, 0)), conv(4, 4, 3, 2)],
    "mixed constants": [conv(4, 4, 3), rt.Affine(np.full((1, 1, 1), 2.0)), norm(), norm(1)],
    "affine": [conv(4, 4, 3), rt.Affine(*RNG.standard_normal((2, 4, 1, 1)))],
}

KEPT = {
    "a bias under padding": [conv(4, 32, 1), conv(32, 4, 3, 1, 1)],
    "a border under padding": [conv(4, 32, 3, bias=False), conv(32, 4, 3, 1, 1)],
    "a shift under padding": [norm(), conv(4, 4, 3, 1, 1)],
    "a large shift": [rt.ScaleShift(np.ones(1), np.array([-1e5])), conv(4, 4, 3)],
    "separable": [conv(4, 4, 3, groups=4), conv(4, 8, 1)],
    "a bottleneck": [conv(4, 1, 1), conv(1, 4, 3)],
    "far apart": [branches([conv(4, 4, 3, 1, 1)], [conv(4, 4, 3, 1, 3, 3)])],
    "an activation": [branches([conv(4, 4, 3, 1, 1)], [conv(4, 4, 1), rt.Rectifier()])],
    "two readers": [conv(4, 4, 1), branches([norm(), rt.Rectifier()], [rt.Rectifier()])],
    "uneven pad": [rt.Pad((0, 0, 0), (0, 1, 1)), conv(4, 4, 3, 2)],
    "pad of ones": [rt.Pad((0, 1, 1), (0, 1, 1), 1.0), conv(4, 4, 3)],
    "zeros into a maximum": [rt.Pad((0, 1, 1), (0, 1, 1)), rt.MaxPool((3, 3))],
    "zeros into a mean that skips its own": [
        rt.Pad((0, 1, 1), (0, 1, 1)),
        rt.AveragePool((4, 4), (1, 1), (1, 1), count_include_pad=False),
    ],
}


@pytest.mark.parametrize("name", ONE_CONVOLUTION)
def test_becomes_one_convolution(name):
    assert folded(ONE_CONVOLUTION[name]) == ["convolution"]


@pytest.mark.parametrize("name", KEPT)
def test_stays_as_it_is(name, tmp_path):
    stages, x = KEPT[name], RNG.standard_normal((2, *SHAPE))
    assert folded(stages) == [node.primitive.kind for node in rt.Graph.of(stages).nodes]
    exported = in_onnx_runtime(nl.Program(stages, SHAPE), x, tmp_path)
    assert_close(exported, chain(stages).run(x), 1e-5)


def test_dense_layers_merge_as_convolutions_do():
    stages = [norm(), branches([dense(4, 9), dense(9, 4)], [dense(4, 4), norm()], [])]
    assert folded(stages, (4,)) == ["dense"]


def test_a_pad_goes_into_a_pool():
    border = (0, 1, 1), (0, 1, 1)
    assert folded([rt.Pad(*border, -math.inf), rt.MaxPool((3, 3))]) == ["max_pool"]
    assert folded([rt.Pad(*border), rt.AveragePool((3, 3))]) == ["average_pool"]


def test_branches_merge_inside_a_block_but_not_across_a_respro():
    block = rt.Block([ONE_CONVOLUTION["RepVGG"], [conv(4, 4, 1)]], [0.5], 1.0)
    (result,) = rewrite(chain([block]), SHAPE, RULES, Counter()).inner()
    assert [[stage.kind for stage in each] for each in result.segments] == [["convolution"]] * 2


def test_a_channels_last_model_keeps_only_its_first_transpose():
    def layer(convolution):
        return [TO_FIRST, convolution, TO_LAST, rt.Affine(*RNG.standard_normal((2, 1, 1, 4)))]

    squeeze = [rt.Reduce("mean", (0, 1)), rt.Reshape((4,)), dense(4, 4), rt.Reshape((1, 1, 4))]
    gate = rt.Graph(
        [*((stage, [i]) for i, stage in enumerate(squeeze)), (rt.Multiply(), [0, len(squeeze)])]
    )
    stages = [
        *(rt.Pad((1, 1, 0), (1, 1, 0)), *layer(conv(3, 4, 3)), rt.Rectifier()),
        rt.Skip([rt.Pad((1, 1, 0), (1, 1, 0)), *layer(conv(4, 4, 3)), rt.Clip(0, 6)]),
        *(gate, rt.Graph([(rt.Elementwise("tanh"), [0]), (rt.Concat(2), [0, 1])])),
        *(*layer(conv(8, 4, 3)), rt.Reshape((6 * 5 * 4,)), dense(6 * 5 * 4, 3)),
    ]
    kinds = Counter(folded(stages, (8, 7, 3)))
    assert (kinds["transpose"], kinds["pad"], kinds["affine"], kinds["scale_shift"]) == (1, 0, 0, 0)


def random_step(rng, shape):
    """A primitive of the kinds that rules look at. It may not fit."""
    channels, side = shape[0], integers(rng, 0, 1, 2)
    groups = int(rng.choice([1, 1, channels]))
    window = [integers(rng, 1, 3, 2), integers(rng, 1, 2, 2), side, integers(rng, 1, 2, 2)]
    same = [tuple(2 * n + 1 for n in side), 1, side, 1]
    sizes = [size if coin(rng) else 1 for size in shape]
    makers = [
        lambda: conv(channels, groups * integers(rng, 1, 9), *window, groups, coin(rng)),
        lambda: conv(channels, channels, *same, groups, coin(rng)),
        lambda: conv(channels, channels, *same, groups, coin(rng)),
        lambda: conv(channels, 9, 1, 1, side, bias=False),
        lambda: norm(channels if coin(rng) else 1),
        lambda: rt.Affine(*rng.standard_normal((2, *sizes))),
        lambda: dense(shape[-1], shape[-1]),
        lambda: rt.Transpose(tuple(rng.permutation(3).tolist())),
        lambda: rt.Transpose(tuple(rng.permutation(3).tolist())),
        lambda: rt.Pad((0, *side), (0, *(side if coin(rng) else integers(rng, 0, 2, 2)))),
        lambda: rt.AveragePool((3, 3), window[1], side, coin(rng), coin(rng)),
        lambda: rt.MaxPool((3, 2), window[1], side),
        lambda: rt.Slice(integers(rng, 0, 1, 3), shape, integers(rng, 1, 2, 3)),
        lambda: rt.Take(integers(rng, 0, 2), (1, 0, 0)),
        lambda: rt.Reduce(str(rng.choice(["sum", "mean", "max", "min"])), [integers(rng, 0, 2)]),
        lambda: rt.Softmax(integers(rng, 0, 2), coin(rng)),
        lambda: rt.Rectifier(rng.random(channels) if coin(rng) else None),
        lambda: rt.Constant(tuple(sizes), rng.random(math.prod(sizes)) if coin(rng) else None),
    ]
    return rng.choice(makers)()


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_of_primitives(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        nodes, shapes = [], [(3, 6, 6)]
        while len(nodes) < 14:
            recent = integers(rng, max(0, len(nodes) - 3), len(nodes), 2)
            try:
                if rng.random() < 0.35:
                    joins = [rt.Add(), rt.Add(), rt.Add(), rt.Concat(integers(rng, 0, 2))]
                    node = rng.choice(joins), (len(nodes), recent[0])
                else:
                    source = len(nodes) if rng.random() < 0.7 else recent[1]
                    node = random_step(rng, shapes[source]), (source,)
                shape = node[0].output_shape(*(shapes[value] for value in node[1]))
            except ValueError:
                continue
            if math.prod(shape) < 1000:
                nodes.append(rt.Node(*node))
                shapes.append(shape)
        graph = rt.Graph.pruned(nodes, len(nodes))
        result, x = rewrite(graph, shapes[0], RULES, Counter()), rng.normal(size=(2, *shapes[0]))
        assert_close(result.run(x), graph.run(x), 1e-10)
        assert_close(
            in_onnx_runtime(nl.Program(result, shapes[0]), x, tmp_path), graph.run(x), 1e-3
        )

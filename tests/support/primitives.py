"""An example of each primitive, with a formula for it. A new primitive needs only a row here.

The tests compare each with its formula, and take it through a file, ONNX and C. The convolutions,
the poolings and the blocks are not here: they are compared with PyTorch, and lie in the fixtures.
"""

import numpy as np
import scipy.special

import nplayers as nl
from nplayers import runtime as rt

SHAPE = (3, 4, 5)

_rng = np.random.default_rng(0)
_MATRIX, _CHANNELS, _ROWS = (_rng.standard_normal(s) for s in [(2, 5), (3,), (1, 4, 1)])


def _joined(join, *inputs):
    """A join of x, which is value 0, and relu(x), which is 1."""
    return rt.Graph([(rt.Rectifier(), [0]), (join, inputs)])


def _powers(x):
    """Of the two frames of 4 steps that 5 steps hold."""
    frames = np.stack([x[..., :4], x[..., 1:]], -1) * np.array([[0], [0.5], [1], [0.5]])
    return np.abs(np.exp(-0.5j * np.pi * np.outer(range(3), range(4))) @ frames) ** 2


def _gru(x):
    """Of one unit, with no bias, along rows of 5 features."""
    rows, h = [], 0
    for r, z, n in (x.reshape(len(x), -1, 5) @ _GATES.T).transpose(1, 2, 0):
        r, z = scipy.special.expit([r + h * _CHANNELS[0], z + h * _CHANNELS[1]])
        rows.append(h := (1 - z) * np.tanh(n + r * h * _CHANNELS[2]) + z * h)
    return np.stack(rows, 1)[..., None]


_GATES = _rng.standard_normal((3, 5))
_GRU = rt.Graph.of([rt.Reshape((12, 5)), rt.Recurrent("gru", _GATES, _CHANNELS[:, None])])

EXAMPLES = {
    "add": (_joined(rt.Add(), 0, 1, 0), lambda x: 2 * x + x.clip(0)),
    "affine": (rt.Affine(_ROWS, -_ROWS), lambda x: (x - 1) * _ROWS),
    "binarize": (rt.Binarize(), np.sign),
    "clip": (rt.Clip(-0.5, 1), lambda x: x.clip(-0.5, 1)),
    "concat": (_joined(rt.Concat(1), 1, 0), lambda x: np.concatenate([x.clip(0), x], 2)),
    "constant": (rt.Constant((3,), _CHANNELS), lambda x: np.tile(_CHANNELS, (len(x), 1))),
    "dense": (rt.Dense(_MATRIX), lambda x: x @ _MATRIX.T),
    "elementwise": (rt.Elementwise("tanh"), np.tanh),
    "embedding": (
        rt.Graph.of([rt.Elementwise("positive"), rt.Embedding(_MATRIX)]),
        lambda x: _MATRIX[(x > 0) * 1],
    ),
    "log_mel": (  # One band from 0 to 2 Hz, whose peak is the middle bin.
        rt.LogMel(4, 4, 1, 2, False, "reflect", 4, 1, 0, 2, False, "slaney", 0.5),
        lambda x: np.log(_powers(x)[..., 1:2, :] + 0.5),
    ),
    "matmul": (
        rt.Graph([(rt.Transpose((0, 2, 1)), [0]), (rt.MatMul(), [0, 1])]),
        lambda x: np.einsum("ncik,ncjk->ncij", x, x),
    ),
    "multiply": (_joined(rt.Multiply(), 0, 1), lambda x: x * x.clip(0)),
    "pad": (rt.Pad((0, 1, 0), (0, 0, 2)), lambda x: np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)])),
    "rectifier": (rt.Rectifier(np.array([0.25])), lambda x: np.maximum(x, x / 4)),
    "recurrent": (_GRU, _gru),
    "reduce": (rt.Reduce("mean", (0, 2)), lambda x: x.mean((1, 3), keepdims=True)),
    "reshape": (rt.Reshape((6, 10)), lambda x: x.reshape(-1, 6, 10)),
    "scale_shift": (rt.ScaleShift(_CHANNELS), lambda x: x * _CHANNELS[:, None, None]),
    "skip": (rt.Skip([rt.Binarize()]), lambda x: x + np.sign(x)),
    "slice": (rt.Slice((1, 0, 1), (3, 4, 5), (1, 2, 3)), lambda x: x[:, 1:, ::2, 1::3]),
    "softmax": (rt.Softmax(1), lambda x: scipy.special.softmax(x, 2)),
    "spectrogram": (rt.Spectrogram(4, 4, 1, 2, False, "reflect"), _powers),
    "take": (rt.Take(2, (4, 0, 0)), lambda x: x[..., [4, 0, 0]]),
    "transpose": (rt.Transpose((2, 0, 1)), lambda x: np.moveaxis(x, 3, 1)),
    "where": (_joined(rt.Where(), 1, 0, 1), lambda x: x.clip(0)),
}
"""By kind: a stage for samples of `SHAPE`, and what it makes of a batch."""


def side_by_side(shape, chains):
    """One program with the outputs of all the chains, so that one build tries them all."""
    nodes, ends = [], []
    for chain in chains:
        size = int(np.prod(rt.Graph.of(chain).output_shape(shape)))
        ends.append(rt.graph.splice(nodes, [*chain, rt.Reshape((size,))], 0))
    return nl.Program([rt.Graph([*nodes, rt.Node(rt.Concat(0), tuple(ends))])], shape)


def all_examples():
    """One program that holds every example."""
    return side_by_side(SHAPE, [[stage] for stage, _ in EXAMPLES.values()])

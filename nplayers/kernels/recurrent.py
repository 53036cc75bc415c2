"""A GRU or an LSTM along a batch of sequences, in one direction, and its gradients.

The formulas and the order of the gates are PyTorch's: r, z, n for a GRU, and i, f, g, o for an
LSTM. Arrays have the gate as their first axis here, so that each gate is contiguous.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nplayers.autograd.backend import Array, array_module, fused, replaceable, ufuncs

from .buffers import empty
from .threads import serial_blas, tiles

GATES = {"gru": 3, "gru_reset_first": 3, "lstm": 4}
"""By the kind of cell. "gru_reset_first" resets the state before its product, as ONNX's may."""

ACTIVATIONS = ("tanh", "relu")


class Cell(NamedTuple):
    """One of `GATES`, whether it starts at the last step, and one of `ACTIVATIONS`."""

    kind: str
    reverse: bool = False
    activation: str = "tanh"

    @property
    def gates(self) -> int:
        """How many rows a weight has for each hidden unit."""
        return GATES[self.kind]

    @property
    def states(self) -> int:
        """How many vectors one step hands to the next: h, and for an LSTM also c."""
        return 2 if self.kind == "lstm" else 1


class Weights(NamedTuple):
    """PyTorch's four arrays; and by how much an LSTM's i, f and o see c, as (3, hidden)."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None = None
    bias_hh: Array | None = None
    peephole: Array | None = None


class Forward(NamedTuple):
    """What a forward pass read and made, for its backward pass.

    `saved` is (gates + 1, steps, N, hidden or more): the gates, and then an LSTM's c, or what a
    GRU's r multiplies.
    """

    x: Array
    h: Array | None
    c: Array | None
    y: Array
    saved: Array


@replaceable
def recur(
    x: Array,
    h: Array | None,
    c: Array | None,
    weights: Weights,
    cell: Cell,
    sequence: bool = True,
    saves: bool = False,
) -> tuple[Array, Array | None]:
    """Run over `x`, (N, steps, features), from a first `h` and `c`, (N, hidden) or None for zeros.

    This gives y, and if it `saves`, the `saved` of `Forward`. The rows of y, (N, rows, hidden), are
    h at each step, or without `sequence` only the final h. An LSTM's final c is one more row.
    """
    (count, steps, _), hidden = x.shape, weights.weight_hh.shape[1]
    y = empty((count, (steps if sequence else 1) + cell.states - 1, hidden), x)
    saved: Array = empty((cell.gates + 1, steps, count, hidden), x) if saves else None
    if not count:
        return y, saved
    w, step = _by_gate(weights, cell), _lstm_step if cell.kind == "lstm" else _gru_step
    w = w._replace(weight_hh=w.weight_hh.swapaxes(1, 2).copy())
    h, c = _or_zeros(h, y), _or_zeros(c, y)
    with serial_blas:
        for t, from_x in _input_terms(x, w, cell):
            h, c, kept = step(from_x, h, c, w, cell)
            if sequence:
                y[:, t] = h
            for plane, value in enumerate(kept if saves else ()):
                saved[plane, t] = value
    if not sequence:
        y[:, 0] = h
    if cell.kind == "lstm":
        y[:, -1] = c
    return y, saved


@replaceable
def gradients(
    g: Array, done: Forward, weights: Weights, cell: Cell, to_x: bool
) -> list[Array | None]:
    """From the gradient of `y`, those of x (if `to_x`), of the first h and c, and of `weights`."""
    (count, steps, _), hidden, xp = done.x.shape, g.shape[2], array_module(g)
    w, saved, is_lstm = _by_gate(weights, cell), done.saved[..., :hidden], cell.kind == "lstm"
    h, c = _or_zeros(done.h, g), _or_zeros(done.c, g)
    before = _shifted(h, done.y[:, :steps].swapaxes(0, 1), cell)
    carried = _shifted(c, saved[4], cell) if is_lstm else before
    # The gradients of each gate's two sums, which differ only in a GRU's n.
    by_x = empty((cell.gates, steps, count, hidden), g)
    by_h = by_x if is_lstm else empty(by_x.shape, g)
    dh, dc = xp.zeros_like(h), g[:, -1] if is_lstm else None
    with serial_blas:
        for t in range(steps) if cell.reverse else reversed(range(steps)):
            dh, at = dh + g[:, t], (saved[:, t], carried[t], w, cell)
            if is_lstm:
                dh, dc = _lstm_back(dh, dc, by_x[:, t], *at)
            else:
                dh = _gru_back(dh, by_x[:, t], by_h[:, t], *at)
        dx = _through(by_x, w.weight_ih).swapaxes(0, 1) if to_x else None
        to_hh = _outer(by_h, before)
        if cell.kind == "gru_reset_first":
            to_hh[2 * hidden :] = _outer(by_h[2:], saved[0] * before)
        found = [dx, dh, dc, _outer(by_x, done.x.swapaxes(0, 1)), to_hh]
    found += [None if w.bias_ih is None else d.sum(axis=(1, 2)).ravel() for d in (by_x, by_h)]
    if w.peephole is None:
        return [*found, None]
    terms = by_x[0] * carried, by_x[1] * carried, by_x[3] * saved[4]
    return [*found, xp.stack([each.sum(axis=(0, 1)) for each in terms])]


def _lstm_step(
    from_x: Array, h: Array, c: Array, w: Weights, cell: Cell
) -> tuple[Array, Array, tuple[Array, ...]]:
    sums = h @ w.weight_hh
    sums += from_x
    if w.peephole is not None:
        sums[:2] += w.peephole[:2] * c
    gates, g = _sigmoid(sums[:2]), _squash(sums[2], cell)
    c = _sum_of_products(gates[0], g, gates[1], c)
    o = _sigmoid(sums[3] if w.peephole is None else sums[3] + w.peephole[2] * c)
    return o * _squash(c, cell), c, (gates[0], gates[1], g, o, c)


def _lstm_back(
    dh: Array, dc: Array, out: Array, saved: Array, before: Array, w: Weights, cell: Cell
) -> tuple[Array, Array]:
    """The gradients of the h and c that a step read. Those of its sums go into `out`."""
    i, f, g, o, c = (saved[plane] for plane in range(5))
    squashed = _squash(c, cell)
    out[3] = _gate_gradient(dh, squashed, o)
    dc = dc + _squash_gradient(dh * o, squashed, cell)
    if w.peephole is not None:
        dc += out[3] * w.peephole[2]
    out[0], out[1] = _gate_gradient(dc, g, i), _gate_gradient(dc, before, f)
    out[2] = _squash_gradient(dc * i, g, cell)
    dc *= f
    if w.peephole is not None:
        dc += (out[:2] * w.peephole[:2]).sum(axis=0)
    return _through(out, w.weight_hh), dc


def _gru_step(
    from_x: Array, h: Array, c: Array, w: Weights, cell: Cell
) -> tuple[Array, Array, tuple[Array, ...]]:
    sums = h @ (w.weight_hh if cell.kind == "gru" else w.weight_hh[:2])
    gates, bias = _sigmoid(from_x[:2] + sums[:2]), 0 if w.bias_hh is None else w.bias_hh[2]
    if cell.kind == "gru":
        reset = sums[2] + bias
        n = _squash(from_x[2] + gates[0] * reset, cell)
    else:
        reset, n = h, _squash(from_x[2] + (gates[0] * h) @ w.weight_hh[2] + bias, cell)
    return _blend(n, h, gates[1]), c, (gates[0], gates[1], n, reset)


def _gru_back(
    dh: Array, by_x: Array, by_h: Array, saved: Array, before: Array, w: Weights, cell: Cell
) -> Array:
    """The gradient of the h that a step read. Those of its sums go into `by_x` and `by_h`."""
    r, z, n, reset = (saved[plane] for plane in range(4))
    by_x[1] = _gate_gradient(dh, before - n, z)
    by_x[2] = dn = _squash_gradient(dh * (1 - z), n, cell)
    to_product = dn if cell.kind == "gru" else dn @ w.weight_hh[2]
    by_x[0] = _gate_gradient(to_product, reset, r)
    by_h[...] = by_x
    if cell.kind == "gru":
        by_h[2] *= r
        return dh * z + _through(by_h, w.weight_hh)
    return _sum_of_products(dh, z, to_product, r) + _through(by_h[:2], w.weight_hh[:2])


def _by_gate(weights: Weights, cell: Cell) -> Weights:
    """The matrices as (gates, hidden, columns), and the vectors as (gates, 1, hidden)."""
    hidden = weights.weight_hh.shape[1]
    matrices = (each.reshape(cell.gates, hidden, -1) for each in weights[:2])
    vectors = (None if each is None else each.reshape(-1, 1, hidden) for each in weights[2:])
    return Weights(*matrices, *vectors)


def _input_terms(x: Array, w: Weights, cell: Cell) -> Iterator[tuple[int, Array]]:
    """Each step in turn, with the terms of its sums that do not wait for the state."""
    (count, steps, features), (gates, hidden, _) = x.shape, w.weight_ih.shape
    order = -1 if cell.reverse else 1
    shared = 4 if cell.kind == "lstm" else 2  # The gates that just add their two biases.
    for block in tiles(steps, gates * count * hidden * x.itemsize, x)[::order]:
        terms = x[:, block].swapaxes(0, 1).reshape(-1, features) @ w.weight_ih.swapaxes(1, 2)
        if w.bias_ih is not None and w.bias_hh is not None:
            terms += w.bias_ih
            terms[:shared] += w.bias_hh[:shared]
        terms = terms.reshape(gates, -1, count, hidden)
        for t in range(steps)[block][::order]:
            yield t, terms[:, t - block.start]


def _or_zeros(state: Array | None, y: Array) -> Array:
    return array_module(y).zeros((len(y), y.shape[2]), y.dtype) if state is None else state


def _shifted(first: Array, states: Array, cell: Cell) -> Array:
    """The state that each step read, from those that the steps made."""
    parts = [states[1:], first[None]] if cell.reverse else [first[None], states[:-1]]
    return array_module(states).concatenate(parts)


def _through(g: Array, weight: Array) -> Array:
    """The gradient of what a weight multiplied, from those of the gates' sums."""
    rows = g.reshape(len(g), -1, g.shape[-1]) @ weight
    return rows.sum(axis=0).reshape(*g.shape[1:-1], weight.shape[2])


def _outer(g: Array, inputs: Array) -> Array:
    """The gradient of a weight, from those of the gates' sums and what it multiplied."""
    columns = inputs.shape[-1]
    rows = g.reshape(len(g), -1, g.shape[-1]).swapaxes(1, 2) @ inputs.reshape(-1, columns)
    return rows.reshape(-1, columns)


def _squash(x: Array, cell: Cell) -> Array:
    xp = array_module(x)
    return xp.tanh(x) if cell.activation == "tanh" else xp.maximum(x, 0)


def _squash_gradient(g: Array, y: Array, cell: Cell) -> Array:
    return _tanh_gradient(g, y) if cell.activation == "tanh" else g * (y > 0)


@fused
def _sigmoid(x: Array) -> Array:
    return ufuncs(x).tanh(x * 0.5) * 0.5 + 0.5  # Unlike exp, it cannot overflow.


@fused
def _gate_gradient(g: Array, factor: Array, gate: Array) -> Array:
    """That of a sigmoid's input, from that of `factor` times the `gate` that it gave."""
    return g * factor * gate * (1 - gate)


@fused
def _tanh_gradient(g: Array, y: Array) -> Array:
    return g * (1 - y * y)


@fused
def _sum_of_products(a: Array, b: Array, c: Array, d: Array) -> Array:
    return a * b + c * d


@fused
def _blend(new: Array, old: Array, kept: Array) -> Array:
    return new + kept * (old - new)

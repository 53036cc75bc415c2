"""Layers for tables: the encoding of a raw row, and an ensemble of dense networks."""

import math
import operator
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise, repeat

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import (
    Array,
    Shape,
    add,
    compute,
    fused,
    matmul,
    multiply,
    to_host,
    total,
    ufuncs,
)
from nplayers.autograd.parameter import generator
from nplayers.kernels import pointwise, random, tables
from nplayers.kernels.buffers import empty
from nplayers.kernels.layout import contiguous, take, take_transpose
from nplayers.kernels.tables import KEY_BASE
from nplayers.runtime import ShapeError
from nplayers.tracing import traced_as

from .activations import relu
from .arguments import count
from .config import reserve
from .initialization import Intercepting, Reached, set_values
from .linear import linear, uniform
from .module import Module
from .screening import merge_bins, middles, quantile_edges, screen
from .shaping import cat, where
from .state import Buffer, snapshot
from .step import current_step

# A number counts up to this many standard deviations from the mean. More would extrapolate
# further, and let an outlier do more harm.
_REACH = 6.0
# The gain of a bin at which no tree splits, and what a column's whole effect adds to a bin's. More
# fits finer detail, and more noise.
_LEAST_BIN_GAIN, _EFFECT_GAIN = 0.03, 2.0
# With fewer rows than this, much of a bin's effect is chance, and it counts for less.
_ROWS_FOR_EFFECTS = 3000
# The noise on the vectors in training, if the targets are pure noise, and without targets.
_FULL_NOISE, _USUAL_NOISE = 0.7, 0.1
# With more rows than this, the least gain grows and the noise shrinks.
_FEW_ROWS = 1000
# Trees choose among this many times the bins that are kept.
_FINER = 4
# Wider samples are images or signals, whose numbers each say too little for trees to rank them.
_MOST_SCREENED = 256
# A category with fewer rows counts as unseen: its vector could only memorize them.
_LEAST_ROWS = 2
# The rows from which a layer sets itself in a training loop other than `fit`.
_FIRST_ROWS = 4096
_NO_KEY = np.iinfo(np.int64).max


class TableEncoder(Intercepting, Module):
    """A learned vector for each cell of a raw row: from (N, columns) to (N, columns · features).

    A number is standardized and clipped, and also spread over up to `bins` bins, piecewise
    linearly (Gorishniy et al., arXiv 2203.05556). A category is given as its index, and the
    `categories` most frequent ones of all columns have vectors of their own. NaN and any other
    index are gaps, for which each column has one more vector. Training adds noise to the vectors.

    `fit`, or `adapt`, sets the layer from the training set. In another training loop it sets itself
    from its first 4,096 rows, and takes every column for a number.

    In a column that had no gap in training, one acts as a typical value.
    """

    def __init__(
        self, columns: int, features: int = 8, bins: int = 48, categories: int = 4096
    ) -> None:
        self.columns, self.features = count(columns, "columns"), count(features, "features")
        self.bins, self.categories = count(bins, "bins"), count(categories, "categories")
        # Each column has a ramp over its whole range, a ramp over each bin, and a flag for a gap.
        weight = np.zeros(reserve((columns, bins + 2, features)), np.float32)
        weight[:, 0] = generator().normal(0, features**-0.5, (columns, features))
        vectors = generator().normal(0, 0.1, reserve((categories, features)))
        self.weight, self.vectors = Parameter(weight), Parameter(vectors.astype(np.float32))
        self.gains = Buffer(_plain_gains(columns, bins))
        self.fill = Buffer(np.zeros(columns, np.float32))
        self.centers = Buffer(np.zeros((columns, bins + 1), np.float32))
        self.slopes = Buffer(np.zeros((columns, bins + 1), np.float32))
        self.slopes.data[:, 0] = 1 / _REACH
        self.means = Buffer(np.zeros((columns, bins + 1), np.float32))
        self.keys = Buffer(np.full(categories, _NO_KEY))
        self.noise = Buffer(np.full((), _USUAL_NOISE, np.float32))
        self.fitted = Buffer(np.zeros((), np.int64))
        self._first_rows: Array = np.empty((0, columns), np.float32)

    def adapt(
        self, rows: Array, targets: Array | None = None, categorical: Sequence[int] = ()
    ) -> None:
        """Set the layer from (N, columns) training rows. `categorical` numbers columns from 0.

        With `targets`, which are N class numbers as integers or else floats, the columns and bins
        that predict them get larger gains, and the noise suits what is left unexplained.
        """
        rows = to_host(Tensor(rows).data)
        self._check(rows.shape[1:])
        is_screened = targets is not None and self.columns <= _MOST_SCREENED
        levels = _FINER * self.bins if is_screened else self.bins
        numeric = [place for place in range(self.columns) if place not in categorical]
        edges = {place: quantile_edges(rows[:, place], levels) for place in numeric}
        codes = np.where(tables.are_indices(rows), rows, -1).astype(np.int32)
        effects, scales = np.zeros((self.columns, self.bins)), np.ones(self.columns)
        size, noise = max(1, len(rows) / _FEW_ROWS), _USUAL_NOISE
        if is_screened:
            for place in numeric:
                bins = middles(edges[place]).searchsorted(rows[:, place])
                codes[:, place] = np.where(np.isnan(rows[:, place]), levels + 1, bins)
            found = screen(codes, levels + 2, categorical, to_host(Tensor(targets).data))
            scales, noise = found.columns, _FULL_NOISE * found.noise / size ** (1 / 3)
            for place in numeric:
                edges[place], effects[place] = merge_bins(
                    edges[place], found.cuts[place], self.bins
                )
        spreads = self._set_ramps(rows, edges)
        gains = _plain_gains(self.columns, self.bins)
        gains[:, 1:-1] *= math.sqrt(size)
        trust = min(1, len(rows) / _ROWS_FOR_EFFECTS)
        gains[:, 1:-1] += trust * _EFFECT_GAIN * np.sqrt(effects) / spreads[:, 1:]
        keys = _frequent_keys(codes, categorical, self.categories)
        set_values(self, gains=gains * scales[:, None], keys=keys, noise=noise, fitted=1)

    def _set_ramps(self, rows: Array, edges: Mapping[int, Array]) -> Array:
        """Lay the ramps over the columns that have `edges`, and give their standard deviations."""
        fill, spreads = np.zeros(self.columns), np.ones(self.centers.shape)
        centers, slopes, means = np.zeros((3, *self.centers.shape))
        for place, each in edges.items():
            values = rows[np.isfinite(rows[:, place]), place].astype(np.float64)
            if not (len(values) and np.ptp(values)):
                continue
            fill[place] = np.median(each)
            centers[place, : len(each)] = values.mean(), *middles(each)
            slopes[place, : len(each)] = 1 / (_REACH * values.std()), *2 / np.diff(each)
            for at in ((place, number) for number in range(len(each))):
                ramp = ((values - centers[at]) * slopes[at]).clip(-1, 1)
                means[at], spreads[at] = ramp.mean(), ramp.std()
        slopes = slopes.clip(max=np.finfo(self.dtype).max)
        set_values(self, fill=fill, centers=centers, slopes=slopes, means=means)
        return spreads

    def forward(self, x: Tensor) -> Tensor:
        self._check(x.shape[1:])
        if self._intercepting:
            raise Reached(x.data)
        return self._run(x)

    @traced_as(lambda self, x: self._traced(x), inputs=2)
    def _run(self, x: Tensor) -> Tensor:
        if not self.training:
            return self._encoded(x)
        if not (self.statistics_frozen or self.fitted.item()):
            self._adapt_to_batch(x.numpy())
        step, y = current_step(), self._encoded(x)
        noise = random.noise(y.data, step.offset * y.shape[1] % 2**32, step.draw())
        return record(_plus_scaled(noise, self.noise.data, y.data), [y], lambda g: [g])

    def _encoded(self, x: Tensor) -> Tensor:
        """One op, with the samples along the last axis, where the loops are long."""
        cells, gains, to_inputs = contiguous(x.data.T), self.gains.data, x.requires_grad
        slots = tables.find_slots(cells, self.keys.data)
        basis = empty((*gains.shape, len(x)), cells)
        centers, slopes, means = (
            a.data[..., None] for a in (self.centers, self.slopes, self.means)
        )
        with np.errstate(over="ignore"):  # Infinity is clipped like any other outlier.
            values = _filled(cells, self.fill.data[:, None])[:, None]
            _ramps(values, centers, slopes, means, basis[:, :-1])
        _gaps(basis[:, -1], slots)
        weight, shape = multiply(self.weight.data, gains[..., None]), self.vectors.shape
        y = matmul(weight.swapaxes(1, 2), basis)
        tables.add_vectors(y, self.vectors.data, slots, gains[:, -1])

        def backward(g: Array) -> list[Array | None]:
            g, back = contiguous(g.T).reshape(y.shape), None
            if to_inputs:
                with np.errstate(over="ignore"):
                    back = _ramp_gradients(matmul(weight[:, :-1], g), values, centers, slopes)
                back = multiply(total(back, (1,))[:, 0], compute(operator.eq, basis[:, -1], 0)).T
            to_weight = multiply(matmul(basis, g.swapaxes(1, 2)), gains[..., None])
            return [back, to_weight, tables.vector_gradients(g, shape, slots, gains[:, -1])]

        rows = y.reshape(self.columns * self.features, len(x)).T
        return record(rows, [x, self.weight, self.vectors], backward)

    def _traced(self, x: Tensor) -> Tensor:
        """The same without a lookup, which no primitive has, and without the unused weights."""
        keys, gains = snapshot(self.keys), snapshot(self.gains)
        weight, vectors = snapshot(self.weight) * gains[..., None], snapshot(self.vectors)
        owners = keys // KEY_BASE
        categorical = np.unique(owners[keys != _NO_KEY]).tolist()
        parts = []
        if numeric := sorted(set(range(self.columns)) - set(categorical)):
            fill, centers, slopes = (
                snapshot(each)[numeric] for each in (self.fill, self.centers, self.slopes)
            )
            used = max(1, np.count_nonzero(slopes, axis=1).max())
            numbers = x[:, numeric] if categorical else x
            known = numbers.abs() >= 0
            offsets = where(known, numbers, fill).unsqueeze(2) - centers[:, :used]
            ramps = (offsets * slopes[:, :used]).clip(-1, 1)
            bias = -(weight[:, :-1] * snapshot(self.means)[..., None]).sum(axis=1)[numeric]
            cells = (ramps.unsqueeze(3) * weight[numeric, :used]).sum(2) + bias
            parts.append(cells + (1 - known).unsqueeze(2) * weight[numeric, -1])
        for place in categorical:
            own, gap = owners == place, weight[place, -1]
            one_hot = (x[:, place : place + 1] == keys[own] % KEY_BASE).to(dtype=x.dtype)
            table = vectors[own] * gains[place, -1] - gap
            parts.append(linear(one_hot, table.T, gap).unsqueeze(1))
        y = cat(parts, 1)[:, np.argsort(numeric + categorical)] if categorical else parts[0]
        return y.flatten(1)

    def _adapt_to_batch(self, rows: Array) -> None:
        """Follow the rows seen so far, those of other processes too, each time that they double."""
        step, before = current_step(), len(self._first_rows)
        batch = np.zeros((step.samples(len(rows)), self.columns))
        batch[step.offset : step.offset + len(rows)] = rows
        seen = np.concatenate([self._first_rows, step.sum(batch).astype(rows.dtype)])
        if len(seen).bit_length() > before.bit_length():
            self.adapt(np.unique(seen, axis=0))
            set_values(self, fitted=len(seen) >= _FIRST_ROWS)
        self._first_rows = seen[:0].copy() if self.fitted.item() else seen

    def _check(self, shape: Shape) -> None:
        if shape != (self.columns,):
            raise ShapeError("TableEncoder", shape, f"(N, {self.columns})")


class DenseEnsemble(Module):
    """The mean of `members` networks, each with `depth` hidden layers of `width` and ReLU.

    In training each sample goes through one member only, so the members learn independently, and
    a step costs no more arithmetic than one network's. As a regression's last layer, `fit` gives
    its outputs the targets' mean and standard deviation.
    """

    def __init__(
        self, in_features: int, out_features: int, width: int = 64, depth: int = 2, members: int = 4
    ) -> None:
        self.in_features = count(in_features, "in_features")
        self.out_features = count(out_features, "out_features")
        self.width, self.depth = count(width, "width"), count(depth, "depth")
        self.members = count(members, "members")
        sizes = chain([in_features], repeat(width, depth), [out_features])
        for number, (inputs, outputs) in enumerate(pairwise(sizes)):
            bound = 1 / math.sqrt(inputs)
            setattr(self, f"weight_{number}", uniform(bound, (members, inputs, outputs)))
            setattr(self, f"bias_{number}", uniform(bound, (members, 1, outputs)))
        self.mean = Buffer(np.zeros(out_features, np.float32))
        self.std = Buffer(np.ones(out_features, np.float32))

    def scale_outputs(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Multiply the outputs by `std`, and add `mean`."""
        set_values(self, mean=mean, std=std)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.in_features,):
            raise ShapeError("DenseEnsemble", x.shape[1:], f"(N, {self.in_features})")
        return self._run(x) * self.std + self.mean

    @traced_as(lambda self, x: self._traced(x), inputs=2)
    def _run(self, x: Tensor) -> Tensor:
        return self._dealt(x) if self.training else self._side_by_side(x.unsqueeze(0)).mean(0)

    def _traced(self, x: Tensor) -> Tensor:
        first, *others = (self._member(x, member) for member in range(self.members))
        return sum(others, first) / self.members

    def _layers(self) -> list[tuple[Parameter, Parameter]]:
        own = vars(self)
        return [(own[f"weight_{n}"], own[f"bias_{n}"]) for n in range(self.depth + 1)]

    def _member(self, x: Tensor, member: int) -> Tensor:
        for number, (weight, bias) in enumerate(self._layers()):
            x = linear(relu(x) if number else x, weight[member].T, bias[member, 0])
        return x

    def _dealt(self, x: Tensor) -> Tensor:
        """Deal the global batch to the members in turn, from a random one on."""
        step, width = current_step(), self.out_features
        places, sources = random.deal(x.data, self.members, step.offset, step.draw())
        rows = len(sources) // self.members
        hands = record(take(x.data, sources, 0), [x], lambda g: [take(g, places, 0)])
        y = self._side_by_side(hands.reshape(self.members, rows, self.in_features))
        y = y.reshape(len(sources), width)
        dealt = take(y.data, places, 0)
        return record(dealt, [y], lambda g: [take_transpose(g, places, 0, len(sources))])

    def _side_by_side(self, x: Tensor) -> Tensor:
        """From (members or 1, N, in_features) to (members, N, out_features)."""
        for number, (weight, bias) in enumerate(self._layers()):
            x = _grouped_linear(x, weight, bias, rectify=number < self.depth)
        return x


def _plain_gains(columns: int, bins: int) -> Array:
    return np.tile(np.array([_REACH, *[_LEAST_BIN_GAIN] * bins, 1], np.float32), (columns, 1))


@fused
def _filled(cells: Array, fill: Array) -> Array:
    return ufuncs(cells).where(cells != cells, fill, cells)


@fused
def _ramps(values: Array, centers: Array, slopes: Array, means: Array, out: Array) -> None:
    """Centered on its mean, a ramp that few rows reach learns from those rows alone."""
    ufuncs(values).subtract(ufuncs(values).clip((values - centers) * slopes, -1.0, 1.0), means, out)


@fused
def _ramp_gradients(g: Array, values: Array, centers: Array, slopes: Array) -> Array:
    return g * slopes * (ufuncs(g).abs((values - centers) * slopes) < 1.0)


@fused
def _gaps(out: Array, slots: Array) -> None:
    out[...] = slots.astype(np.float64) == float(tables.GAP)


@fused
def _plus_scaled(noise: Array, scale: Array, y: Array) -> Array:
    return noise * scale + y


@fused
def _rectified_sum(y: Array, bias: Array) -> Array:
    return ufuncs(y).maximum(y + bias, 0.0)


def _frequent_keys(codes: Array, categorical: Sequence[int], most: int) -> Array:
    """The sorted keys of the `most` frequent categories, padded to that length."""
    places = np.array(categorical, np.int64)
    indices = codes[:, places]
    keys, counts = np.unique((places * KEY_BASE + indices)[indices >= 0], return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    kept = np.sort(keys[order[counts[order] >= _LEAST_ROWS]])
    return np.concatenate([kept, np.full(most - len(kept), _NO_KEY)])


def _grouped_linear(x: Tensor, weight: Tensor, bias: Tensor, rectify: bool) -> Tensor:
    """(G or 1, N, in) @ (G, in, out) + (G, 1, out), and perhaps a ReLU, as one op."""
    inputs, w = x.data, weight.data
    y = (_rectified_sum if rectify else add)(matmul(inputs, w), bias.data)

    def backward(g: Array) -> list[Array]:
        g = pointwise.relu_gradient(y, g) if rectify else g
        return [matmul(g, w.swapaxes(1, 2)), matmul(inputs.swapaxes(1, 2), g), g]

    return record(y, [x, weight, bias], backward)

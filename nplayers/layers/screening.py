"""A table's quantile bins, and which of them predict its targets, by a few boosted trees.

Gradient descent is slow to drop a useless column or to find a threshold, and trees do both at once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array

# More of any of these finds weaker effects, and takes longer before the first step.
_TREES, _DEPTH, _MOST_CELLS, _MOST_TARGETS = 40, 4, 500_000, 32
_LEARNING_RATE = 0.3
# Each mean is shrunk as if it also had this many rows of zeros.
_PRIOR_ROWS = 5
# What every column is credited with, in units of the residuals' variance. More helps columns whose
# effects are too weak to be significant, and lets useless ones in.
_PRIOR_GAIN = 0.3
# A column's size is this power of its credit. More holds weak columns back harder.
_POWER = 0.2
# An edge of a bin is a mean of at least this many values, so that no file gives a sample away.
_LEAST_AVERAGED = 3


def quantile_edges(values: Array, bins: int) -> Array:
    """The edges of up to `bins` bins, as the means of runs of the sorted finite values.

    A repeated value counts by the root of its rows, so that a column of mostly zeros keeps its
    bins for the rest.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if not len(distinct):
        return np.zeros(1)
    spread = distinct.astype(np.float64).repeat(np.ceil(np.sqrt(counts)).astype(int))
    runs = max(1, min(bins + 1, len(spread) // _LEAST_AVERAGED))
    starts = np.arange(runs + 1) * len(spread) // runs
    edges = np.add.reduceat(spread, starts[:-1]) / np.diff(starts)
    # Edges that the values' type cannot tell apart are one.
    return np.unique(edges.astype(np.result_type(values, np.float32))).astype(np.float64)


def middles(edges: Array) -> Array:
    """The center of each bin."""
    return (edges[1:] + edges[:-1]) / 2


def merge_bins(edges: Array, effects: Array, bins: int) -> tuple[Array, Array]:
    """The edges of up to `bins` wider bins, and the sum of the `effects` in each of that many.

    A third of the edges are spread evenly, and the rest keep the bins with the largest effects.
    """
    effects = effects[: len(edges) - 1]
    worth = np.maximum(np.append(effects, 0), np.append(0, effects))
    worth[np.linspace(0, len(edges) - 1, bins // 3 + 2).round().astype(int)] = np.inf
    best = np.argsort(-worth, kind="stable")[: bins + 1]
    kept = np.sort(best[worth[best] > 0])
    sums = np.diff(np.append(0, effects.cumsum())[kept])
    return edges[kept], np.pad(sums, (0, bins - len(sums)))


class Screening(NamedTuple):
    """Sizes from 0 to 1.

    Attributes:
        columns: How much each column matters, beside the best.
        cuts: For each column, the fraction of its effect between each code and the next.
        noise: The standard deviation of what the trees leave unexplained, over the targets'.
    """

    columns: Array
    cuts: Array
    noise: float


def screen(codes: Array, levels: int, categorical: Sequence[int], targets: Array) -> Screening:
    """Screen (N, columns) whole numbers: a number's bin, below `levels`, or any category's index.

    `targets` are N class numbers as integers, or else floats.
    """
    rows = np.random.default_rng(0).permutation(len(codes))[
        : _MOST_CELLS // max(codes.shape[1], 2**_DEPTH)
    ]
    codes, residuals = codes[rows].astype(np.intp), _standardized(targets[rows])
    total = residuals.var(axis=0).sum()
    gains = np.zeros((codes.shape[1], levels))
    for place in categorical:
        codes[:, place] = _ranks(codes[:, place], residuals, levels)
    for _ in range(_TREES):
        leaves = _grow(codes, residuals[:, residuals.var(axis=0).argmax()], gains)
        for each in residuals.T:
            each -= _LEARNING_RATE * _means(leaves, each)[leaves]
    left = residuals.var(axis=0)
    credit = gains.sum(axis=1) + _PRIOR_GAIN * (left.max() or 1)
    cuts = gains / credit[:, None]
    return Screening((credit / credit.max()) ** _POWER, cuts, math.sqrt(left.sum() / (total or 1)))


def _standardized(targets: Array) -> Array:
    """Floats (N, K) about 0, with a column for each of the most frequent classes."""
    if targets.dtype.kind != "f":
        classes, counts = np.unique(targets, return_counts=True)
        targets = targets.reshape(-1, 1) == classes[np.argsort(-counts, kind="stable")]
        values = targets[:, :_MOST_TARGETS].astype(np.float64)
        return values - values.mean(axis=0)
    values = targets.reshape(len(targets), -1).astype(np.float64)
    values = values[:, :: math.ceil(values.shape[1] / _MOST_TARGETS)]
    spread = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(spread > 0, spread, 1)


def _means(groups: Array, values: Array) -> Array:
    return np.bincount(groups, values) / (np.bincount(groups) + _PRIOR_ROWS)


def _ranks(indices: Array, targets: Array, levels: int) -> Array:
    """Categories as levels, in order of their mean target.

    Each half of the rows is ranked by the other's means. By its own, any column with many
    categories would seem to predict.
    """
    groups = np.unique(indices, return_inverse=True)[1]
    target, odd = targets[:, targets.var(axis=0).argmax()], np.arange(len(indices)) % 2 == 1
    means = np.empty(len(indices))
    for half in (odd, ~odd):
        means[half] = _means(groups, np.where(half, 0, target))[groups[half]]
    distinct, ranks = np.unique(means, return_inverse=True)
    return ranks * levels // len(distinct)


def _grow(codes: Array, residuals: Array, gains: Array) -> Array:
    """Each row's leaf in a new tree. What a split gains beyond chance is added to `gains`."""
    (count, columns), levels = codes.shape, gains.shape[1]
    cells, repeated = codes + np.arange(columns) * levels, residuals.repeat(columns)
    nodes = np.zeros(count, np.intp)
    for width in 2 ** np.arange(_DEPTH):
        keys, size = (cells + nodes[:, None] * gains.size).ravel(), width * gains.size
        rows, sums = (
            np.bincount(keys, each, size).reshape(width, columns, levels).cumsum(axis=2)
            for each in (None, repeated)
        )
        left = sums**2 / (rows + _PRIOR_ROWS)
        right = (sums[..., -1:] - sums) ** 2 / (rows[..., -1:] - rows + _PRIOR_ROWS)
        scores = (left + right - left[..., -1:]).reshape(width, -1)
        best = scores.argmax(axis=1)
        variances = np.bincount(nodes, residuals**2, width) / rows[:, 0, -1].clip(1)
        # The largest of n squared normal numbers is about 2 ln n.
        chance = 2 * math.log(gains.size) * variances.clip(residuals.var())
        np.add.at(gains.reshape(-1), best, (scores.max(axis=1) - chance).clip(0))
        column, level = np.divmod(best[nodes], levels)
        nodes = 2 * nodes + (codes[np.arange(count), column] > level)
    return nodes

"""Which columns and cuts of a table predict its targets, by a few boosted trees.

Gradient descent is slow to drop a useless column or to find a threshold, and trees do both at once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array

# More of any of these finds weaker effects, and takes longer before the first step.
_TREES, _DEPTH, _MOST_ROWS, _MOST_TARGETS = 40, 4, 8192, 32
_LEARNING_RATE = 0.3
# Each mean is shrunk as if it also had this many rows of zeros.
_PRIOR_ROWS = 5
# What every column is credited with, in units of the residuals' variance. More helps columns whose
# effects are too weak to be significant, and lets useless ones in.
_PRIOR_GAIN = 0.01
_POWER = 0.2


class Screening(NamedTuple):
    """Sizes from 0 to 1.

    Attributes:
        columns: How much each column matters, beside the best.
        cuts: For each column, how much of its effect lies between each code and the next.
        noise: The standard deviation of what the trees leave unexplained, over the targets'.
    """

    columns: Array
    cuts: Array
    noise: float


def screen(codes: Array, levels: int, categorical: Sequence[int], targets: Array) -> Screening:
    """Screen (N, columns) whole numbers: a number's bin, below `levels`, or any category's index.

    `targets` are N class numbers as integers, or else floats.
    """
    rows = np.random.default_rng(0).permutation(len(codes))[:_MOST_ROWS]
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
    cuts = np.sqrt(gains / credit[:, None])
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

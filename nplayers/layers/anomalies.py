"""The layers of a detector: features of rows, signals or sound, and a mixture that scores them."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Array

from .activations import relu
from .arguments import count
from .config import reserve
from .initialization import set_values
from .linear import linear
from .module import Module
from .pooling import avg_pool1d
from .shaping import cat, where
from .sound import LogMel, Spectrogram
from .state import Buffer

# Standardized values stop here, far past any threshold, so that their squares stay finite.
_FARTHEST = 1e4
# The least standard deviation of a feature of a signal, and that of every yes-or-no feature.
_FINEST, _BINARY = 0.01, 0.5
# Power below this fraction of a channel's usual one is silence.
_SILENCE = 1e-5
_STRETCHES = 8
# Each channel is compared with this many of the next: all six axes of a motion sensor.
_NEIGHBORS = 5
_BANDS = 32
# A frame of sound counts by this power of its energy. 0 would count pauses in full, and 1 hardly
# anything but the loudest frame.
_EMPHASIS = 0.3

# The most principal components and Gaussians, and the most of their product, which sets the size.
_RANK, _COMPONENTS, _ROWS = 32, 16, 256
# The samples for each Gaussian, on average and at the least. One of fewer would describe them.
_USUAL_MEMBERS, _LEAST_MEMBERS = 30, 10
# A Gaussian's covariance is drawn to the common one as if by this many samples.
_PRIOR_MEMBERS = 24
_ITERATIONS = 12
# Outliers are judged by their distance to this many samples, and lie this many interquartile ranges
# past the upper quartile. A nearer fence suits dirtier data, but loses rare normal samples.
_REFERENCES, _FENCE = 500, 8


class RowFeatures(Module):
    """Raw rows (N, columns) as their numbers, their categories one-hot, and a flag for each gap.

    `categories` has each column's number of categories, or 0 for a number. A category is given as
    its index. NaN and any other index are gaps.
    """

    def __init__(self, categories: Sequence[int]) -> None:
        self.categories = list(categories)
        self.fill = Buffer(np.zeros(reserve((self.categories.count(0),)), np.float32))

    @property
    def floors(self) -> Array:
        """Each feature's least standard deviation."""
        marks = len(self.categories) + sum(self.categories)
        return np.repeat([0, _BINARY], [len(self.fill), marks])

    def adapt(self, rows: Array) -> None:
        """Fill gaps with the mean of a column's middle half, which is no single row's value."""
        fill = np.zeros(len(self.fill))
        for place, column in enumerate(rows.T[np.equal(self.categories, 0)]):
            if len(known := np.sort(column[column == column])):
                fill[place] = known[len(known) // 4 :][: (len(known) + 1) // 2].mean(dtype=float)
        set_values(self, fill=fill)

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        if numeric := [place for place, size in enumerate(self.categories) if not size]:
            numbers = x[:, numeric]
            known = numbers.abs() >= 0
            parts += [where(known, numbers, self.fill), 1 - known.to(dtype=x.dtype)]
        for place, size in enumerate(self.categories):
            if size:
                one_hot = (x[:, place : place + 1] == np.arange(size)).to(dtype=x.dtype)
                parts += [one_hot, 1 - one_hot.sum(1, keepdims=True)]
        return cat(parts, 1)


class SignalFeatures(Module):
    """Signals (N, channels, steps) as rows that say how they move, and not only how much.

    Each channel gives its mean, its log spectrum, its skewness, the kurtosis of its changes, and
    the level and the log power of the changes in each eighth of its length. Each pair gives the
    correlation of its values and of its changes, and which of the two leads.
    """

    def __init__(self, channels: int, steps: int) -> None:
        self.channels, self.steps = count(channels, "channels"), count(steps, "steps")
        self.scale = Buffer(np.ones(reserve((channels, 1)), np.float32))
        frame = min(max(1 << (steps // 3).bit_length() >> 1, 8), 256)  # Up to a third of it all.
        self.spectrogram = Spectrogram(frame, center=False)

    @property
    def floors(self) -> float:
        """Each feature's least standard deviation."""
        return _FINEST

    def adapt(self, signals: Array) -> None:
        """Bring each channel near to a standard deviation of 1, by a power of two."""
        spreads = signals.std(axis=2, dtype=np.float64)
        usual = [np.median(each[each > 0]) if each.any() else 1 for each in spreads.T]
        set_values(self, scale=2 ** -np.log2(usual).round())

    def forward(self, x: Tensor) -> Tensor:
        # From the first step, which is exact for a constant channel and for a large offset.
        first = x[:, :, :1]
        moved = ((x - first) * self.scale).clip(-_FARTHEST, _FARTHEST)
        level = moved.mean(2, keepdims=True)
        wave, changes = moved - level, moved[:, :, 1:] - moved[:, :, :-1]
        stretch = math.ceil(self.steps / _STRETCHES)
        parts = [
            level + first * self.scale,
            (self.spectrogram(wave).mean(3) + _SILENCE).log(),
            (avg_pool1d(changes * changes, stretch, ceil_mode=True) + _SILENCE).log(),
        ]
        wave, changes = _unit_power(wave), _unit_power(changes)
        squares, between = changes * changes, wave[:, :, 1:] + wave[:, :, :-1]
        parts += [
            avg_pool1d(wave, stretch, ceil_mode=True),
            (wave * wave * wave).mean(2),
            ((squares * squares).mean(2) + 1).log(),
        ]
        pairs = (wave, wave), (changes, changes), (between, changes)
        for gap in range(1, min(self.channels, _NEIGHBORS + 1)):
            parts += [(one[:, :-gap] * other[:, gap:]).mean(2) for one, other in pairs]
        return cat([part.flatten(1) for part in parts], 1)


def _unit_power(x: Tensor) -> Tensor:
    return x * ((x * x).mean(2, keepdims=True) + _SILENCE) ** -0.5


class SoundFeatures(Module):
    """Sound (N, 1, steps) as each log-mel band's mean, standard deviation and trend in time.

    Loud frames count for more, so it hardly matters where in the sample a short sound lies.
    """

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = count(sample_rate, "sample_rate")
        frame = max(1 << sample_rate.bit_length() >> 5, 256)  # About 32 ms.
        self.log_mel = LogMel(sample_rate, frame, n_mels=_BANDS, center=False)

    @property
    def floors(self) -> float:
        """Each feature's least standard deviation."""
        return _FINEST

    def adapt(self, sounds: Array) -> None:
        """Sound has one scale, so there is nothing to set."""

    def forward(self, x: Tensor) -> Tensor:
        bands = self.log_mel(x).flatten(1, 2)
        weights = bands.exp().sum(1, keepdims=True) ** _EMPHASIS
        weights = weights / weights.sum(2, keepdims=True)

        def mean(values: Tensor | Array) -> Tensor:
            return (weights * values).sum(2, keepdims=True)

        frames, level = np.arange(bands.shape[2]), mean(bands)
        times, changes = -(mean(frames) - frames), bands - level
        trend = mean(changes * times) * (mean(times * times) + _SILENCE) ** -0.5
        return cat([level, (mean(changes * changes) + _SILENCE) ** 0.5, trend], 1).flatten(1)


class GaussianMixture(Module):
    """From (N, features) to a score (N, 1): the negative log-likelihood, per feature.

    The features are standardized. Their first `rank` principal components follow the likeliest of
    `components` Gaussians, and the rest have one variance. `fitted` makes the layer from samples.
    """

    def __init__(self, features: int, rank: int = 1, components: int = 1) -> None:
        self.features, self.rank = count(features, "features"), count(rank, "rank")
        self.components = count(components, "components")

        def zeros(*shape: int) -> Array:
            return np.zeros(reserve(shape), np.float32)

        self.mean, self.scale = Buffer(zeros(features)), Buffer(zeros(features))
        self.costs, self.rest = Buffer(zeros(components)), Buffer(zeros(1))
        self.centers = Parameter(zeros(components * rank))
        self.whitening = Parameter(zeros(components * rank, rank))
        self.basis = Parameter(zeros(rank, features))

    @classmethod
    def fitted(cls, samples: Array, floors: Array | float, outliers: float, seed: int) -> Self:
        """The mixture for (N, features) samples, less any outliers, up to that fraction of them.

        A feature's standard deviation counts as `floors` where it is smaller.
        """
        rng, samples = np.random.default_rng(seed), samples.astype(np.float64)
        mean, scale = _standardization(samples, floors)
        samples = samples[_inliers((samples - mean) * scale, outliers, rng)]
        mean, scale = _standardization(samples, floors)
        z = (samples - mean) * scale
        size, varying = len(z), max(1, int(np.count_nonzero(np.ptp(z, axis=0))))
        rank = max(1, min(_RANK, varying, size // 3))
        basis = rng.standard_normal((z.shape[1], rank))
        for _ in range(_ITERATIONS):
            basis = np.linalg.qr(z.T @ (z @ basis))[0]
        points = z @ basis
        # Added to every variance, since few samples seem to fit better than new ones will.
        ridge = 0.001 + 0.3 * rank / size
        rest = (np.square(z).sum() - np.square(points).sum()) / size / max(1, varying - rank)
        wanted = max(1, min(_COMPONENTS, _ROWS // rank, size // _USUAL_MEMBERS))
        centers, whitening, costs = _gaussians(points, _clusters(points, wanted, rng), ridge)
        layer = cls(z.shape[1], rank, len(costs))
        set_values(layer, mean=mean, scale=scale, basis=basis.T, rest=1 / (rest + ridge) / varying)
        root = math.sqrt(varying)
        set_values(layer, centers=centers / root, whitening=whitening / root, costs=costs / varying)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        z = ((x - self.mean) * self.scale).clip(-_FARTHEST, _FARTHEST)
        points = linear(z, self.basis)
        offsets = linear(points, self.whitening) - self.centers
        squares = (offsets * offsets).reshape(-1, self.components, self.rank)
        nearest = (squares.sum(2) + self.costs).amin(1, keepdims=True)
        left = (z * z).sum(1, keepdims=True) - (points * points).sum(1, keepdims=True)
        return nearest + relu(left) * self.rest


def _standardization(samples: Array, floors: Array | float) -> tuple[Array, Array]:
    """Each feature's mean and scale. A change in a constant says more, the more samples agree."""
    mean = samples.mean(axis=0)
    small = np.where(floors, floors, _FINEST * np.where(mean, abs(mean), 1)) / len(samples) ** 0.5
    spread = np.where(np.ptp(samples, axis=0), np.maximum(samples.std(axis=0), floors), small)
    return mean, 1 / spread


def _squared_distances(a: Array, b: Array) -> Array:
    return np.maximum(np.square(a).sum(1)[:, None] - 2 * a @ b.T + np.square(b).sum(1), 0)


def _inliers(z: Array, outliers: float, rng: np.random.Generator) -> Array:
    """Which samples are not far from all but a few others. At most `outliers` of them are."""
    references = z[rng.permutation(len(z))[:_REFERENCES]]
    few = math.ceil(outliers * len(references)) + 1
    distances = np.partition(_squared_distances(z, references), few)[:, few]
    low, high, top = np.quantile(distances, [0.25, 0.75, 1 - outliers])
    return distances <= max(high + _FENCE * (high - low), top)


def _clusters(points: Array, wanted: int, rng: np.random.Generator) -> Array:
    """Each point's cluster by k-means++, where a cluster that is too small is given up."""
    centers = points[rng.integers(len(points), size=1)]
    while len(centers) < wanted and (far := _squared_distances(points, centers).min(1)).any():
        centers = np.vstack([centers, rng.choice(points, p=far / far.sum())])
    for _ in range(_ITERATIONS):
        distances = _squared_distances(points, centers)
        sizes = np.bincount(distances.argmin(1), minlength=len(centers))
        clusters = distances[:, sizes >= min(_LEAST_MEMBERS, sizes.max())].argmin(1)
        centers = np.stack([points[clusters == k].mean(0) for k in range(clusters.max() + 1)])
    return clusters


def _gaussians(points: Array, clusters: Array, ridge: float) -> tuple[Array, Array, Array]:
    """Each cluster's whitened center, its whitening matrix, and -2 log of its peak density.

    The densities are relative to that of one Gaussian for all, so that fits can be compared.
    """
    groups = [points[clusters == k] for k in range(clusters.max() + 1)]
    centers, sizes = np.stack([each.mean(0) for each in groups]), np.bincount(clusters)
    scatters = np.stack([(g - c).T @ (g - c) for g, c in zip(groups, centers, strict=True)])
    common, least = scatters.sum(0) / len(points), ridge * np.eye(points.shape[1])
    covariances = (scatters + _PRIOR_MEMBERS * common) / (sizes + _PRIOR_MEMBERS)[:, None, None]
    variances, axes = np.linalg.eigh(covariances + least)
    whitening = axes.swapaxes(1, 2) / np.sqrt(variances)[..., None]
    whole = np.linalg.slogdet(points.T @ points / len(points) + least)[1]
    costs = np.log(variances).sum(1) - whole - 2 * np.log(sizes / len(points))
    return whitening @ centers[..., None], whitening, costs

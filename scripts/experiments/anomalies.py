"""Detectors of anomalies, compared by their mean AUC on the training parts of labeled data.

Each class in turn is the normal one, or in the rows "all but one", the anomaly. A method learns
from three quarters of the normal samples, and must tell the rest from the anomalies. All but the
last see the features of `fit_detector`.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import covariance, ensemble, metrics, neighbors, neural_network, preprocessing, svm

import nplayers as nl
from nplayers.cli.errors import exit_status
from nplayers.datasets import Dataset, balanced_split
from nplayers.datasets.anomalies import are_normal, normal_part, with_normal
from nplayers.layers.anomalies import GaussianMixture
from nplayers.reports import table
from nplayers.training.detector import features_for

# Each problem's path, its reader's options, and its normal class if it has a natural one.
PROBLEMS: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "Fan": ("fan", {}, "normal"),
    "Gestures": ("gestures", {}, None),
    "Watch": ("signals/watch.csv", {"target": "exercise", "window": 100, "hop": 100}, None),
    "BasicMotions": ("signals/BasicMotions_TRAIN.ts", {}, None),
    "ECG5000": ("signals/ECG5000_TRAIN.tsv", {}, "1"),
    "Digits": ("digits", {}, None),
    "Speakers": ("digits", {"target": "speaker"}, None),
    "Penguins": ("tables/penguins.csv", {"target": "species"}, None),
    "Cars": ("tables/mpg.csv", {"target": "origin"}, None),
    "Credit": ("tables/german-credit.csv", {"target": "21"}, "1"),
}
EQUALIZED = ("Gestures", "Watch", "BasicMotions")
ALL_BUT_ONE = ("Gestures", "Digits")


def autoencoder(train: Any, test: Any) -> Any:
    """The squared error of a network with a bottleneck."""
    network = neural_network.MLPRegressor(hidden_layer_sizes=(64, 8, 64), random_state=0)
    return np.square(network.fit(train, train).predict(test) - test).sum(axis=1)


def mahalanobis(train: Any, test: Any) -> Any:
    """The distance from one Gaussian, with Ledoit and Wolf's shrinkage."""
    return covariance.LedoitWolf().fit(train).mahalanobis(test)


def nearest(train: Any, test: Any) -> Any:
    """The mean distance to three training samples."""
    return neighbors.NearestNeighbors(n_neighbors=3).fit(train).kneighbors(test)[0].mean(axis=1)


BASELINES: dict[str, Callable[[Any, Any], Any]] = {
    "One Gaussian": mahalanobis,
    "Nearest neighbors": nearest,
    "Autoencoder": autoencoder,
    "One-class SVM": lambda a, b: -svm.OneClassSVM(nu=0.1).fit(a).score_samples(b),
    "Isolation forest": lambda a, b: (
        -ensemble.IsolationForest(random_state=0).fit(a).score_samples(b)
    ),
}


def problems(folder: Path) -> Iterator[tuple[str, Dataset, list[list[str]]]]:
    """Each training set, with its choices of normal classes."""
    for name, (path, options, normal) in PROBLEMS.items():
        data = nl.datasets.load(nl.datasets.detect(folder / path), folder / path, **options)
        classes = [normal] if normal else [each for each in data.classes if each != "unknown"]
        singles = [[each] for each in classes]
        yield name, data, singles
        if name in ALL_BUT_ONE:
            others = [[each for each in data.classes if each != odd] for odd in classes[:3]]
            yield f"{name}, all but one", data, others
        if name in EQUALIZED:  # Every channel of every sample gets one mean and one strength.
            x = data.images - data.images.mean(axis=2, keepdims=True)
            yield f"{name}, equalized", data.with_samples(x / x.std(2, keepdims=True)), singles


def scores(data: Dataset, normal: list[str]) -> Iterator[tuple[str, float]]:
    """Each method's AUC."""
    data = with_normal(data, normal)
    train, held_out = balanced_split(normal_part(data), 0.25)
    others = np.random.default_rng(0).permutation(np.flatnonzero(~are_normal(data)))[:300]
    features, inputs = features_for(train), np.concatenate([held_out.images, data.take(others)])
    features.adapt(train.images)
    seen, unseen = features(train.images).numpy(), features(inputs).numpy()
    found = {"Mixture": GaussianMixture.fitted(seen, features.floors, 0.05, 0)(unseen).numpy()}
    scaler = preprocessing.StandardScaler().fit(seen)
    for name, method in BASELINES.items():
        found[name] = method(scaler.transform(seen), scaler.transform(unseen))
    if inputs.ndim == 3:
        spectra = nl.Spectrogram(min(inputs.shape[2] // 4, 64), center=False)
        logs = (np.log(spectra(x).numpy().mean(3) + 1e-9) for x in (train.images, inputs))
        found["One Gaussian of spectra"] = mahalanobis(*(x.reshape(len(x), -1) for x in logs))
    is_anomaly = np.arange(len(inputs)) >= len(held_out)
    return ((name, metrics.roc_auc_score(is_anomaly, each)) for name, each in found.items())


def main() -> None:
    """Print a row for each problem."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds fan, gestures, digits, signals and tables")
    warnings.simplefilter("ignore")
    methods, rows = ["Mixture", *BASELINES, "One Gaussian of spectra"], []
    for name, data, choices in problems(parser.parse_args().folder):
        results = [dict(scores(data, normal)) for normal in choices]
        means = {key: f"{np.mean([each[key] for each in results]):.3f}" for key in results[0]}
        rows.append([name, *(means.get(method, "") for method in methods)])
    print(table(["Data", *methods], rows))


if __name__ == "__main__":
    raise SystemExit(exit_status(main))

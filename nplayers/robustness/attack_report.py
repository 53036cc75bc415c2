"""Accuracy against an attack's strength, as tables, a plot and a sheet of adversarial images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np

from nplayers.artifact.info import as_logits
from nplayers.autograd.backend import Array, to_host
from nplayers.datasets import Data, Dataset
from nplayers.layers import Module
from nplayers.plotting import figure, label
from nplayers.reports import markdown, percent, table
from nplayers.training.evaluation import numbered_for, output_kind, outputs_of

from .attacks import Attack, describe_zero_gradient


@dataclass
class AttackCurve:
    """One model under one attack. The lists hold a fraction of the images for each ε.

    Attributes:
        images: The number of images attacked.
        accuracy: The share that the model still classifies correctly.
        zero_gradient: The share whose loss had a zero gradient, in the model that was attacked.
        stuck: The part of that share around which the model's outputs are constant, at every
            point tried, so that the attack has no direction.
    """

    epsilons: list[float]
    images: int
    accuracy: list[float] = field(default_factory=list)
    zero_gradient: list[float] = field(default_factory=list)
    stuck: list[float] = field(default_factory=list)


def attack_curves(
    models: Mapping[str, Module],
    data: Data,
    epsilons: Sequence[float],
    attack: str = "fgsm",
    *,
    source: Module | None = None,
    steps: int = 20,
    seed: int = 0,
    batch_size: int = 128,
    progress: bool = False,
) -> dict[str, AttackCurve]:
    """The accuracy of each named model at each ε, under "fgsm" or "pgd".

    Each model is attacked with its own gradients (white-box). With a `source`, the images are
    made once from that model's gradients and shown to them all (black-box, by transfer).
    `steps` and `seed` are PGD's.
    """
    from tqdm import tqdm

    if not models:
        raise ValueError("there are no models to attack")
    everyone = [*models.values(), *([] if source is None else [source])]
    dataset, *others = (numbered_for(model, data) for model in everyone)
    if not all(np.array_equal(other.labels, dataset.labels) for other in others):
        raise ValueError("the models have their classes in different orders: attack each alone")
    if not len(dataset):
        raise ValueError("there are no images to attack")
    attacks = [Attack.named(attack, epsilon, steps, seed) for epsilon in epsilons]
    curves = {name: AttackCurve([float(e) for e in epsilons], len(dataset)) for name in models}
    kinds = {name: output_kind(model, dataset) for name, model in models.items()}
    rounds = [(model, [name]) for name, model in models.items()]
    if source is not None:
        rounds = [(source, list(models))]

    total = len(rounds) * len(attacks) * len(dataset)
    with tqdm(desc=attack, total=total, unit="image", disable=None if progress else True) as bar:
        for attacked, targets in rounds:
            for strength in attacks:
                correct = dict.fromkeys(targets, 0)
                zero_gradient = stuck = 0
                for batch in strength.run(attacked, dataset, batch_size):
                    for name in targets:
                        predicted = predict(models[name], batch.images, kinds[name])
                        correct[name] += int((predicted == batch.labels).sum())
                    zero_gradient += int(batch.zero_gradient.sum())
                    stuck += int(batch.stuck.sum())
                    bar.update(len(batch.labels))
                for name in targets:
                    curves[name].accuracy.append(correct[name] / len(dataset))
                    curves[name].zero_gradient.append(zero_gradient / len(dataset))
                    curves[name].stuck.append(stuck / len(dataset))
    return curves


def predict(model: Module, images: Array, kind: str) -> np.ndarray:
    """The class that `model`, whose outputs are of this `kind`, gives each of a batch of images."""
    logits = as_logits(outputs_of(model, images).numpy(), kind, "classification")
    if np.isnan(logits).any():  # argmax takes a NaN for the largest logit.
        raise ValueError("the model's outputs are NaN, so it has no accuracy")
    return np.asarray(logits.argmax(axis=1))


Results: TypeAlias = Mapping[str, Mapping[str, AttackCurve]]
"""The models' curves, under each attack's title."""

_EXAMPLES = 8


def title(attack: str, steps: int, source: str | None) -> str:
    """What a report calls an attack."""
    name = f"PGD ({steps} steps)" if attack == "pgd" else "FGSM"
    return f"{name}, white-box" if source is None else f"{name}, transferred from {source}"


def accuracy_tables(results: Results) -> list[str]:
    """Paragraphs with a table for each attack, and a note on every zero gradient."""
    paragraphs = []
    for attack, curves in results.items():
        first = next(iter(curves.values()))
        header = ["Model", *(f"ε {epsilon:.3g}" for epsilon in first.epsilons), "Zero gradient"]
        rows = [
            [name, *map(percent, curve.accuracy), percent(max(curve.zero_gradient))]
            for name, curve in curves.items()
        ]
        heading = markdown(f"{attack}. Accuracy in % of {first.images:,} images:")
        paragraphs += [heading, table(header, rows)]
        paragraphs += [
            markdown(f"{name}: {describe_zero_gradient(max(c.zero_gradient), max(c.stuck))}.")
            for name, c in curves.items()
            if any(c.zero_gradient)
        ]
    return paragraphs


def plot_curves(path: Path, results: Results) -> None:
    """Accuracy against ε, with a panel for each attack. A model has one colour throughout."""
    names = list(dict.fromkeys(name for curves in results.values() for name in curves))
    columns = min(len(results), 2)
    rows = math.ceil(len(results) / columns)
    size = 1.8 + 4.2 * columns, 3.4 * rows
    with figure(path, nrows=rows, ncols=columns, squeeze=False, figsize=size) as (fig, grid):
        lines = {}
        for axes, (attack, curves) in zip(grid.flat, results.items(), strict=False):
            for name, curve in curves.items():
                accuracy = [100 * share for share in curve.accuracy]
                colour = f"C{names.index(name)}"
                (lines[name],) = axes.plot(curve.epsilons, accuracy, "o-", color=colour)
            images = next(iter(curves.values())).images
            axes.set(
                title=label(attack),
                xlabel="ε",
                ylabel=f"Accuracy (% of {images:,} images)",
                ylim=(-2, 102),
            )
        for unused in grid.flat[len(results) :]:
            unused.remove()
        fig.legend(lines.values(), list(map(label, lines)), loc="outside right upper")


def plot_examples(
    path: Path, heading: str, model: Module, data: Dataset, attacks: Sequence[Attack]
) -> None:
    """A few images under each of `attacks`, with what the model takes them for: red if wrong."""
    few = data.subset(slice(None, None, max(len(data) // _EXAMPLES, 1))).subset(slice(_EXAMPLES))
    kind = output_kind(model, few)
    size = 0.6 + 1.1 * max(len(few), 4), 0.4 + 1.25 * len(attacks)
    options = {"nrows": len(attacks), "ncols": len(few), "squeeze": False, "figsize": size}
    with figure(path, **options) as (fig, grid):
        for row, strength in zip(grid, attacks, strict=True):
            (batch,) = strength.run(model, few, _EXAMPLES)
            images, guesses = to_host(batch.images), predict(model, batch.images, kind)
            for axes, image, guess, truth in zip(row, images, guesses, few.labels, strict=True):
                pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(axis=0)
                axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
                text = data.classes[guess] if guess < len(data.classes) else str(guess)
                colour = "black" if guess == truth else "red"
                axes.set_title(label(text, 14), fontsize=9, color=colour)
                axes.set(xticks=[], yticks=[])
            row[0].set_ylabel(f"ε {strength.epsilon:.3g}")
        fig.suptitle(label(heading), fontsize="medium")

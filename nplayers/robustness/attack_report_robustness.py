"""Accuracy under attack as tables and a plot, and a sheet of adversarial images."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from nplayers.autograd.backend import to_host
from nplayers.datasets import Dataset
from nplayers.layers import Module
from nplayers.plotting import figure, label
from nplayers.reports import markdown, percent, table
from nplayers.training.checks import output_kind

from .attack_report import AttackCurve, predict
from .attacks import Attack, describe_zero_gradient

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

"""Accuracy against an attack's strength, as tables, a plot and a grid of adversarial images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nplayers.artifact import Program, load
from nplayers.artifact.info import as_logits
from nplayers.autograd.backend import Array, resolve_device, to_host
from nplayers.datasets import Data, Dataset
from nplayers.files import is_artifact
from nplayers.layers import Module
from nplayers.plotting import figure, label, optional_plots
from nplayers.reports import Report, markdown, name_files, percent, relative, table
from nplayers.scoring.held_out import Source, load_shared_data
from nplayers.training.checkpoint import Checkpoint, read_checkpoint
from nplayers.training.evaluation import numbered_for, output_kind, outputs_of
from nplayers.training.network import load_model

from .attacks import Attack, MaskedGradientError, describe_zero_gradient, engine_for, run_attacks


@dataclass
class AttackCurve:
    """One model under one attack. The lists hold a fraction of the images for each ε.

    Attributes:
        images: The number of images attacked.
        accuracy: The fraction that the model still classifies correctly.
        zero_gradient: The fraction whose loss had a zero gradient, in the model that was attacked.
        stuck: The part of that fraction around which the model's outputs are constant, at every
            point tried, so that the attack has no direction.
    """

    epsilons: list[float]
    images: int
    accuracy: list[float] = field(default_factory=list)
    zero_gradient: list[float] = field(default_factory=list)
    stuck: list[float] = field(default_factory=list)


def attack_curves(
    models: Mapping[str, Module | Program],
    data: Data,
    epsilons: Sequence[float],
    attack: str = "fgsm",
    *,
    source: Module | Program | None = None,
    steps: int = 20,
    seed: int = 0,
    batch_size: int = 128,
    progress: bool = False,
) -> dict[str, AttackCurve]:
    """The accuracy of each named model at each ε, under "fgsm" or "pgd".

    Each model is attacked with its own gradients (white-box). With a `source`, the images are
    made once from that model's gradients and shown to them all (black-box, by transfer). The
    `models` may then be programs, such as quantized ones, which have no gradients of their own.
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
            correct = {name: np.zeros(len(attacks), int) for name in targets}
            zero_gradient, stuck = np.zeros((2, len(attacks)), int)
            for strengths in run_attacks(attacks, attacked, dataset, batch_size):
                for place, batch in enumerate(strengths):
                    for name in targets:
                        predicted = predict(models[name], batch.images, kinds[name])
                        correct[name][place] += (predicted == batch.labels).sum()
                    zero_gradient[place] += int(batch.zero_gradient.sum())
                    stuck[place] += int(batch.stuck.sum())
                    bar.update(len(batch.labels))
            for name in targets:
                curves[name].accuracy = (correct[name] / len(dataset)).tolist()
                curves[name].zero_gradient = (zero_gradient / len(dataset)).tolist()
                curves[name].stuck = (stuck / len(dataset)).tolist()
    return curves


def predict(model: Module | Program, images: Array, kind: str) -> np.ndarray:
    """The class that `model`, whose outputs are of this `kind`, gives each of a batch of images."""
    with engine_for(model):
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
    """Accuracy against ε, with a panel for each attack. A model has one color throughout."""
    names = list(dict.fromkeys(name for curves in results.values() for name in curves))
    columns = min(len(results), 2)
    rows = math.ceil(len(results) / columns)
    size = 1.8 + 4.2 * columns, 3.4 * rows
    with figure(path, nrows=rows, ncols=columns, squeeze=False, figsize=size) as (fig, grid):
        lines = {}
        for axes, (attack, curves) in zip(grid.flat, results.items(), strict=False):
            for name, curve in curves.items():
                accuracy = [100 * fraction for fraction in curve.accuracy]
                color = f"C{names.index(name)}"
                (lines[name],) = axes.plot(curve.epsilons, accuracy, "o-", color=color)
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
                color = "black" if guess == truth else "red"
                axes.set_title(label(text, 14), fontsize=9, color=color)
                axes.set(xticks=[], yticks=[])
            row[0].set_ylabel(f"ε {strength.epsilon:.3g}")
        fig.suptitle(label(heading), fontsize="medium")


def report_attacks(
    paths: Sequence[Path],
    scored: Source,
    out: Path,
    *,
    epsilons: Sequence[float],
    attacks: Sequence[str] = ("fgsm", "pgd"),
    steps: int = 20,
    surrogate: Path | None = None,
    builders: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
    batch_size: int = 128,
    device: str = "cpu",
    progress: bool = False,
) -> None:
    """Attack the checkpoints in `paths`, and report on them as `nplayers attack` does.

    `surrogate` is a checkpoint whose adversarial images are also shown to the others, which may
    then be artifacts. `builders` are the "file.py:function" of models with layers of your own.
    """
    device = resolve_device(device)
    files = name_files(list(paths) + ([surrogate] if surrogate else []))
    sources = [name for name in files if surrogate and files[name].samefile(surrogate)]
    stored: dict[str, Checkpoint | Program] = {}
    models: dict[str, Module | Program] = {}
    for name, path in files.items():
        if not is_artifact(path):
            stored[name] = checkpoint = read_checkpoint(path)
            models[name] = _load(path, checkpoint, builders).to(device)
        elif sources and name not in sources:
            stored[name] = models[name] = load(path, device)
        else:
            raise ValueError(
                f"{path} is an artifact, which has no gradients to attack it with: attack its "
                "run's checkpoint.h5, or give that as --source"
            )
    targets = {n: models[n] for n in files if any(map(files[n].samefile, paths))}
    trainable = {name: each for name, each in targets.items() if isinstance(each, Module)}
    if sources == list(targets):
        raise ValueError("--source is the only model: give another to transfer the attack to")
    saved = Report(out, "attack", ["attack", "examples"], list(files.values()))
    saved.paths()
    scored, data = load_shared_data(scored, stored, files, limit)
    epsilons = sorted(set(epsilons))
    out.mkdir(parents=True, exist_ok=True)

    results: dict[str, dict[str, AttackCurve]] = {}
    records, masked = [], []
    # A model's own gradients are no black-box attack on it.
    rounds = [(None, [name]) for name in trainable]
    transfers = [(source, [name for name in targets if name != source]) for source in sources]
    for group in (rounds, transfers):
        for attack, (source, names) in product(dict.fromkeys(attacks), group):
            try:
                curves = attack_curves(
                    {name: targets[name] for name in names},
                    data,
                    epsilons,
                    attack,
                    source=None if source is None else models[source],
                    steps=steps,
                    seed=seed,
                    batch_size=batch_size,
                    progress=progress,
                )
            except MaskedGradientError as error:
                if source is not None or not sources:
                    raise ValueError(f"{source or names[0]}: {error}") from error
                masked += names
                continue
            results.setdefault(title(attack, steps, source), {}).update(curves)
            facts = {"attack": attack, "source": source}
            records += [{"model": name} | facts | asdict(c) for name, c in curves.items()]
    settings: dict[str, Any] = {
        "dataset": scored.dataset,
        "split": scored.split,
        "seed": seed,
        "steps": steps,
    }
    settings["files"] = {name: relative(path) for name, path in files.items()}
    paragraphs = [f"{scored.dataset}, {scored.split} split.", *accuracy_tables(results)]
    paragraphs += [
        markdown(f"{name} hides its gradient, so a white-box attack on it has no score.")
        for name in dict.fromkeys(masked)
    ]
    with saved.publishing(paragraphs, settings | {"curves": records}) as plots, optional_plots():
        plot_curves(plots[0], results)
        shown, attack = next((n for n in trainable if n not in masked), None), attacks[0]
        if shown is not None and len(data.sample_shape) == 3:
            strengths = [Attack.named(attack, e, steps, seed) for e in epsilons]
            heading = f"{shown}: {title(attack, steps, None)}"
            plot_examples(plots[1], heading, trainable[shown], data, strengths)


def _load(path: Path, checkpoint: Checkpoint, given: Sequence[str]) -> Module:
    """A checkpoint's model. The file only chooses among the --model code that the user named."""
    trained_with = str(checkpoint.settings.get("model"))
    if trained_with in given:
        return load_model(path, trained_with)
    try:
        return load_model(path)
    except ValueError:  # It has the user's own layers.
        if len(given) != 1:
            raise
        return load_model(path, given[0])

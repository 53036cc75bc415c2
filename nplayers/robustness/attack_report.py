"""Accuracy under attack, against the attack's strength."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nplayers.artifact.outputs import as_logits
from nplayers.autograd.backend import Array
from nplayers.datasets import Data
from nplayers.layers import Module
from nplayers.training.checks import output_kind
from nplayers.training.evaluation import numbered_for
from nplayers.training.inference import outputs_of

from .attacks import Attack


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

"""Training settings that suit a network."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The defaults of `nplayers train` for a model.

    Attributes:
        optimizer: "adam", "adamw", "adam-tune", "sgd", "rmsprop" or "muon".
        schedule: "constant", "linear", "cosine", "one-cycle" or "plateau"; `lr` is its peak.
        normalize: Whether the model starts with a `Normalize` by the training set's statistics.
        crop: The largest random shift of an image, in pixels.
        flip: Whether images are mirrored at random.
        min_steps: The fewest steps of a run: a small data set gets more epochs.
        label_smoothing: The share of each label that cross-entropy spreads over all classes.
        clip_grad_norm: The largest norm of a step's gradients.
        reflect, alternate: Whether shifts fill with a mirror image, and flips alternate by epoch.
        optimizer_options, scales, full_batches: As in `fit`.
        keep: For masked layers, the share of weights that the second round of training keeps.
    """

    epochs: int = 10
    batch_size: int = 64
    optimizer: str = "adam"
    lr: float = 0.001
    schedule: str = "constant"
    weight_decay: float = 0.0
    normalize: bool = True
    crop: int = 0
    flip: bool = False
    keep: float | None = None
    min_steps: int = 0
    label_smoothing: float = 0.0
    clip_grad_norm: float | None = None
    reflect: bool = False
    alternate: bool = False
    optimizer_options: dict[str, Any] | None = field(default=None, hash=False)
    scales: list[float] | None = field(default=None, hash=False)
    full_batches: bool = False

"""`Recipe`: the settings of training that suit a network."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from nplayers.options import Option


@dataclass(frozen=True)
class Recipe:
    """The defaults of `nplayers train` for a preset. `fit` describes most of them at length."""

    epochs: Annotated[
        int,
        Option(
            "count", "passes over the data in all, also on resuming", "N", free=True, group="common"
        ),
    ] = 10
    batch_size: Annotated[
        int | None, Option("count", "samples per step, over all processes", "N", in_sweep=False)
    ] = 64
    optimizer: Annotated[str, Option("text", "what updates the weights", in_sweep=False)] = "adam"
    lr: Annotated[
        float, Option("float", "the learning rate, or a schedule's highest", in_sweep=False)
    ] = 0.001
    schedule: Annotated[str, Option("text", "of the learning rate")] = "constant"
    weight_decay: Annotated[float, Option("float", "as the optimizer applies it", "X")] = 0.0
    normalize: Annotated[
        bool, Option("switch", "standardize each input channel", for_fit=False)
    ] = True
    crop: Annotated[
        int,
        Option("int", "random crop: shift images by up to this", "PIXELS", group="augmentation"),
    ] = 0
    flip: Annotated[
        bool,
        Option(
            "switch",
            "random horizontal flip (a recipe has it only for published photographs)",
            group="augmentation",
        ),
    ] = False
    keep: Annotated[
        float | None,
        Option(
            "float",
            "for masked layers: train, keep this fraction of the weights, rewind and train again",
            "FRACTION",
        ),
    ] = None
    min_steps: Annotated[
        int, Option("int", "add epochs to reach this many steps", "N", free=True)
    ] = 0
    label_smoothing: Annotated[
        float, Option("float", "for cross-entropy", "FRACTION", for_fit=False)
    ] = 0.0
    clip_grad_norm: Annotated[float | None, Option("float", "the largest gradient norm", "X")] = (
        None
    )
    reflect: Annotated[
        bool, Option("switch", "--crop pads by reflection, not with 0", group="augmentation")
    ] = False
    alternate: Annotated[
        bool,
        Option("switch", "--flip alternates by epoch, instead of at random", group="augmentation"),
    ] = False
    optimizer_options: Annotated[
        dict[str, Any] | None,
        Option(
            "pairs",
            "another argument of the optimizer, such as ns_steps=5; may be repeated",
            flag="--optimizer-option",
            in_sweep=False,
        ),
    ] = field(default=None, hash=False)
    scales: Annotated[
        list[float] | None,
        Option(
            "floats",
            "progressive resizing: the images' scale in equal parts of the run, such as 0.75 1",
            "X",
            group="augmentation",
        ),
    ] = field(default=None, hash=False)
    full_batches: Annotated[bool, Option("switch", "merge an epoch's short last batch")] = False
    rotate: Annotated[
        float, Option("float", "random rotation by up to this", "DEGREES", group="augmentation")
    ] = 0.0
    zoom: Annotated[
        float, Option("float", "random zoom by up to this", "FRACTION", group="augmentation")
    ] = 0.0
    elastic: Annotated[
        float,
        Option("float", "elastic distortion's standard deviation", "PIXELS", group="augmentation"),
    ] = 0.0

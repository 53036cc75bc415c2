"""The settings that suit a network, and how an option of a run is declared."""

from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, Literal, TypeAlias

Kind: TypeAlias = Literal[
    "text",
    "int",
    "count",  # 1 or more
    "float",
    "floats",
    "switch",  # --NAME or --no-NAME
    "present",  # --NAME alone
    "file",  # --NAME alone, or with a file
    "pairs",  # KEY=VALUE, repeated
    "columns",
    "size",  # N or HxW
    "validation",
]


@dataclass(frozen=True)
class Option:
    """An option's declaration, from which its flag and its check on resuming follow.

    Attributes:
        kind: How its value is written on a command line.
        group: The heading that `--help` lists it under.
        flag: Its flag, where that is not its name with dashes.
        for_fit: Whether `fit` takes it under the same name.
        free: Whether a resumed run may change it.
        in_sweep: Whether `nplayers sweep` has its flag.
        inherited: For a reader's option: whether it holds again when the model is scored.
        of_file: For a reader's option: whether it describes the file, so that no model supplies it.
    """

    kind: Kind
    help: str
    metavar: str | None = None
    _: KW_ONLY
    choices: tuple[Any, ...] | None = None
    group: str = "training"
    flag: str | None = None
    for_fit: bool = True
    free: bool = False
    in_sweep: bool = True
    inherited: bool = False
    of_file: bool = False

    def flag_for(self, name: str) -> str:
        """The flag of the option `name`."""
        return self.flag or f"--{name.replace('_', '-')}"

    def words(self, name: str, value: Any) -> list[str]:
        """The part of a command line that gives the option `name` this value."""
        flag = self.flag_for(name)
        if value is None or (value is False and self.kind != "switch"):
            return []
        if isinstance(value, bool):
            return [flag if value else f"--no-{flag[2:]}"]
        if self.kind == "pairs":
            return [word for key, each in value.items() for word in (flag, f"{key}={each!r}")]
        if self.kind == "columns":  # A column's name may begin with a dash.
            return [f"{flag}={column}" for column in value]
        if self.kind == "floats":
            return [flag, *map(str, value)]
        return [flag, "x".join(map(str, value)) if isinstance(value, list) else str(value)]


def options_of(declaring: type) -> dict[str, Option]:
    """The `Option` of each field of a dataclass that is annotated with one."""
    notes = {each.name: getattr(each.type, "__metadata__", ()) for each in fields(declaring)}
    return {name: note[0] for name, note in notes.items() if note}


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

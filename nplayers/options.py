"""How an option is declared, and the options of the data readers."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, TypeAlias

from nplayers.datasets.images.preprocessing import INTERPOLATIONS
from nplayers.datasets.targets import TASKS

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


# The readers' options, which `Settings.data_options` hands to `datasets.load`.
DATA_OPTIONS = {
    "image_size": Option("size", "resize images to N×N or H×W", "N|HxW", group="images"),
    "channels": Option("int", "make images grayscale or color", choices=(1, 3), group="images"),
    "resize": Option(
        "text",
        "how to change an image's aspect ratio",
        choices=("crop", "pad", "stretch"),
        group="images",
    ),
    "interpolation": Option(
        "text",
        "for resizing (default: bilinear, or as pretrained weights expect)",
        choices=INTERPOLATIONS,
        group="images",
    ),
    "crop_fraction": Option(
        "float",
        "keep this much of an image's shorter side (default: 1, or as pretrained weights expect)",
        "FRACTION",
        group="images",
    ),
    "white": Option(
        "float",
        "the value of white in 16- and 32-bit images",
        "VALUE",
        group="images",
        inherited=True,
    ),
    "labels": Option(
        "text",
        "fine or coarse for CIFAR-100; folders labels your files by folder, despite a table",
        choices=("fine", "coarse", "folders"),
        group="data",
        inherited=True,
    ),
    "test_size": Option(
        "float",
        "the fraction to hold out for testing, if your data has no splits (default: 0.2)",
        "FRACTION",
        group="data",
        inherited=True,
    ),
    "skip_unreadable": Option(
        "present", "leave out and count unreadable images and sounds", group="data", of_file=True
    ),
    "task": Option(
        "text",
        f"{', '.join(TASKS)} or anomaly (default: what the data says)",
        "TASK",
        choices=(*TASKS, "anomaly"),
        group="common",
    ),
    "normal": Option(
        "columns",
        "for --task anomaly, the classes to learn from (default: the data has no labels)",
        "CLASS",
        group="anomalies",
    ),
    "target": Option("columns", "the columns to predict", group="common"),
    "ignore": Option("columns", "the columns that are not inputs", group="tables"),
    "include": Option("columns", "columns that are inputs, whatever their names", group="tables"),
    "categorical": Option("columns", "columns whose numbers are categories", group="tables"),
    "split_by": Option(
        "text",
        "split by this column of groups or times, or at random (default: by the columns' names)",
        "COLUMN",
        group="data",
        inherited=True,
    ),
    "window": Option(
        "count", "cut a recording into samples of this length", "STEPS", group="recordings"
    ),
    "hop": Option("count", "the steps from one window to the next", "STEPS", group="recordings"),
    "sample_rate": Option(
        "count",
        "resample sound to this (default: the files' lowest, up to 16000)",
        "HZ",
        group="recordings",
    ),
    "duration": Option(
        "float",
        "the length of a sound sample (default: that of most clips, or 1)",
        "SECONDS",
        group="recordings",
    ),
    "encoding": Option(
        "text",
        "the text encoding, such as cp1252 (default: UTF-8)",
        "NAME",
        group="tables",
        of_file=True,
    ),
    "sheet": Option("text", "the worksheet of an .xlsx file", "NAME", group="tables", of_file=True),
    "decimal": Option(
        "text", "the decimal mark", "MARK", choices=(".", ","), group="tables", of_file=True
    ),
}

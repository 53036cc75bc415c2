"""How a table becomes samples: the one path for training and for prediction."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..dataset import Trained
from .columns import choose_features, choose_targets, warn_of_leaks
from .labels import TargetReader, clean_label
from .rows import Dialect, holds_numbers, is_numeral
from .sheet import TARGET_NAMES, Sheet, open_sheet
from .signals import Signal, has_ucr_name, read_ts, read_ucr, stacked, windows

# A value this many times its column's range outside that range is in another unit, or misread.
_MAX_RANGES_OUTSIDE = 5
# Fewer numbers than this may add up to the next by chance.
_MIN_SUMMED = 3


@dataclass
class Schema:
    """What an artifact stores of its table. The first file that is read settles what is open.

    Attributes:
        columns: The features, or a recording's channels. None for signals, one to a line.
        targets: The columns to predict.
        length: The steps of a signal.
        window, hop: The rows in a window over a recording, and from one window to the next.
        file: The name of the training file.
        decimal: Its decimal mark.
        ranges: Each column's least and greatest value in it.
    """

    columns: list[str] | None = None
    targets: list[str] = field(default_factory=list)
    task: str | None = None
    length: int | None = None
    window: int | None = None
    hop: int | None = None
    file: str | None = None
    decimal: str | None = None
    ranges: list[list[float]] | None = None

    @classmethod
    def stored_in(cls, preprocessing: Mapping[str, Any] | None) -> Self:
        """The schema in a model's preprocessing; an open one if it has none."""
        stored = (preprocessing or {}).get("table", {})
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def preprocessing(self) -> dict[str, Any]:
        """As JSON-ready data, for a data set and its artifact."""
        return {"table": asdict(self)}

    def open(self, path: Path, dialect: Dialect) -> AbstractContextManager[Sheet]:
        """The sheet in a file, whose header is known by this schema's names."""
        # A target given by its number is not a name, though a year is.
        names = [name for name in self.targets if not name.isdecimal() or len(name) > 3]
        targets = names or list(TARGET_NAMES)
        return open_sheet(path, dialect, targets + (self.columns or []), None, self.decimal)

    def set_window(self, window: int | None, hop: int | None) -> None:
        """Take a user's choices in place of the stored ones."""
        for name, steps in (("window", window), ("hop", hop)):
            if steps is not None and not (isinstance(steps, int | np.integer) and steps > 0):
                raise ValueError(f"the {name} is a whole number of rows, 1 or more, not {steps!r}")
        if window := window or self.window:
            self.window, self.hop = int(window), int(hop or self.hop or max(1, window // 2))
        elif hop:
            raise ValueError("--hop is the distance between windows, so it needs --window")

    def warn_of_range(self, path: Path, rows: NDArray[np.float32]) -> None:
        """Name each column with values far outside those of the training file."""
        if self.columns is None or self.ranges is None:
            return
        for name, (low, high), values in zip(self.columns, self.ranges, rows.T, strict=True):
            margin = _MAX_RANGES_OUTSIDE * ((high - low) or max(abs(high), 1))
            if (far := np.abs(values - np.clip(values, low, high)) > np.float64(margin)).any():
                warnings.warn(
                    f"{path}: {far.sum():,} of {len(far):,} values of {name!r}, such as "
                    f"{values[far][0]:g}, are far from the {low:g} to {high:g} of training. Are "
                    "the unit and the decimal mark the same?",
                    stacklevel=2,
                )


def read_columns(
    sheet: Sheet, features: list[int], chosen: list[int], targets: TargetReader | None
) -> NDArray[np.float32]:
    """The values of the `features`, by row. The `chosen` columns are added to `targets`."""
    numeric = features + chosen * (targets is not None and targets.task == "regression")
    parts = []
    for block in sheet.blocks():
        by_row = zip(*(block.columns[column] for column in numeric), strict=True)
        sheet.numerals.observe(itertools.chain.from_iterable(by_row))
        values = np.empty((len(block.rows), len(features)), np.float32)
        for index, column in enumerate(features):
            place = sheet.place(block, column)
            values[:, index] = sheet.numerals.read(block.columns[column], place)
        parts.append(values)
        if targets is not None:
            targets.add_block(sheet, block, chosen)
    rows = np.concatenate(parts)
    sums = rows[:-1].sum(axis=0, dtype=np.float64)
    if np.count_nonzero(rows, axis=0).max() > _MIN_SUMMED and np.allclose(rows[-1], sums, 1e-4, 0):
        warnings.warn(
            f"{sheet.path}: the last row is the sum of the others. If it holds totals, delete it",
            stacklevel=2,
        )
    return rows


def read_labelled(
    path: Path, schema: Schema, dialect: Dialect, ignore: Sequence[str], targets: TargetReader
) -> tuple[NDArray[np.float32] | list[Signal], list[str]]:
    """A file's rows or its signals, and notes on it. Its targets are added to `targets`."""
    if path.suffix.lower() == ".ts":
        _refuse_columns(path, schema, ignore)
        return read_ts(path, dialect.encoding, targets), []
    with schema.open(path, dialect) as sheet:
        if schema.columns is None and not (schema.window or ignore) and _is_ucr(sheet, schema):
            note = "there is no header: column 1 is the target, and the rest of a row a signal"
            is_customary = path.suffix.lower() == ".tsv" or has_ucr_name(path)
            if not (is_customary or schema.targets or schema.length):
                warnings.warn(f"{path.name}: {note}. --target N names another", stacklevel=2)
            return read_ucr(sheet, True, targets), [*sheet.notes, note]
        everything = range(len(sheet.names))
        chosen = choose_targets(sheet, schema.targets, everything)
        schema.targets = [sheet.names[column] for column in chosen]
        if schema.columns is None:
            taken = {*chosen, *sheet.find_all(ignore)}
            features = choose_features(sheet, taken, is_recording=bool(schema.window))
            if len(chosen) == 1:
                warn_of_leaks(sheet, features, chosen[0])
            schema.columns = [sheet.names[column] for column in features]
        features = [sheet.find(name) for name in schema.columns]
        if both := [sheet.names[column] for column in chosen if column in features]:
            raise ValueError(f"{both[0]!r} is one of the model's inputs, so it is no --target")
        rows = read_columns(sheet, features, chosen, targets)
        schema.warn_of_range(path, rows)
        if schema.ranges is None:
            schema.ranges = np.stack([rows.min(axis=0), rows.max(axis=0)], axis=1).tolist()
            schema.decimal = sheet.numerals.decimal
        return rows, [*sheet.notes, f"target: {', '.join(schema.targets[:20])}"]


def _refuse_columns(path: Path, schema: Schema, ignore: Sequence[str]) -> None:
    if schema.targets or schema.window or ignore:
        raise ValueError(
            f"{path} holds whole signals with their labels: --target, --ignore and --window are "
            "for tables with columns"
        )


def _is_ucr(sheet: Sheet, schema: Schema) -> bool:
    """Whether the rows are a label and then values, with no header."""
    if sheet.has_header or [sheet.find(name) for name in schema.targets] not in ([], [0]):
        return False
    columns = [sheet.first_cells(column) for column in range(1, len(sheet.names))]
    return bool(columns) and all(holds_numbers(cells) for cells in columns if cells)


def table_samples(path: Path, model: Trained, dialect: Dialect) -> tuple[NDArray[Any], range]:
    """A table as a batch for `model`, and the row of data, from 0, at which each sample starts."""
    schema, shape = Schema.stored_in(model.preprocessing), tuple(model.input_shape)
    content = _read_unlabelled(path, schema, dialect, shape, model.classes or [])
    if isinstance(content, list) or (schema.columns is None and len(shape) == 2):
        samples = stacked(list(content), shape[-1], str(path))
    elif schema.window is None or schema.hop is None:
        samples = content
    elif len(content) < schema.window:
        samples = stacked([content.T], schema.window, str(path))
    else:
        samples = windows(content, schema.window, schema.hop)
    if samples.shape[1:] != shape:
        raise ValueError(
            f"{path} gives samples of shape {samples.shape[1:]}, and the model takes {shape}"
        )
    hop = 1 if isinstance(content, list) else schema.hop or 1
    return samples, range(0, len(samples) * hop, hop)


def _read_unlabelled(
    path: Path, schema: Schema, dialect: Dialect, shape: Sequence[int], classes: Sequence[str]
) -> NDArray[np.float32] | list[Signal]:
    """A file's rows or its signals, for a model with this input and these classes."""
    if path.suffix.lower() == ".ts":
        return read_ts(path, dialect.encoding, None)
    with schema.open(path, dialect) as sheet:
        everything = range(len(sheet.names))
        if schema.columns is None and len(shape) == 2 and not sheet.has_header:
            return read_ucr(sheet, _starts_with_labels(sheet, shape[1], classes), None)
        if schema.columns is None:
            labels = [column for name in TARGET_NAMES for column in sheet.matches(name)]
            features = choose_features(sheet, labels, is_recording=True)
            _warn_of_order(path, "the model does not know its columns' names")
        elif not sheet.has_header and len(everything) == len(schema.columns):
            features = list(everything)
            if not schema.columns[0].startswith("column "):
                _warn_of_order(path, f"it has no header ({', '.join(schema.columns[:20])})")
        else:
            features = [sheet.find(name) for name in schema.columns]
        rows = read_columns(sheet, features, [], None)
    schema.warn_of_range(path, rows)
    return rows


def _warn_of_order(path: Path, reason: str) -> None:
    warnings.warn(f"the columns of {path} are taken in their order, since {reason}", stacklevel=2)


def _starts_with_labels(sheet: Sheet, length: int, classes: Sequence[str]) -> bool:
    """Whether signals for a model of `length` steps still have their labels in front."""
    first = sheet.first_cells(0)
    if not all(map(is_numeral, first)):
        return True
    steps = {sum(cell.lower() not in ("", "nan") for cell in cells) for _, cells in sheet.head}
    are_classes = set(classes).issuperset(map(clean_label, first))
    is_ucr = has_ucr_name(sheet.path)
    if steps == {length} and not (are_classes and is_ucr):
        return False
    if is_ucr or (are_classes and steps == {length + 1}):
        return True
    labelled = are_classes or max(steps) == length + 1
    warnings.warn(
        f"{sheet.path}: the model takes {length:,} steps, and the first column is "
        + ("left out as labels" if labelled else "taken for the first of them, not for labels"),
        stacklevel=2,
    )
    return labelled

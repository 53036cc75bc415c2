"""One file's samples and targets. The first that is read settles the schema."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .columns import choose_features, choose_targets, warn_of_leaks
from .labels import TargetReader
from .numerals import holds_numbers
from .rows import Dialect
from .schema import Schema, read_columns
from .sheet import Sheet
from .signals import Signal, has_ucr_name, read_ts, read_ucr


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

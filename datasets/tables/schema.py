"""How a table becomes samples: the one path for training and for prediction."""

import itertools
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .labels import TargetReader
from .rows import Dialect
from .sheet import TARGET_NAMES, Sheet, open_sheet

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

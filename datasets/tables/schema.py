"""How a table becomes samples: the one path for training and for prediction."""

import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..dataset import Dataset
from ..paths import spelling
from .cells import Column
from .columns import Roles
from .rows import Dialect
from .sheet import TARGET_NAMES, Sheet, Table, open_sheet

MAX_CATEGORIES = 1000
"""The most names that a column keeps. It bounds the size of a model and of its C header."""
# A name on one row cannot be learnt, and would ship a part of that row.
_MIN_ROWS_PER_CATEGORY = 2

# Values this many times beyond those of training are in another unit, or misread.
_MAX_FACTOR = 5
# Fewer values than this may all be outliers.
_MIN_FAR_VALUES = 3
# The part of a column's spread that rounding to float32 may blur.
_MAX_ROUNDING = 0.02

Categories: TypeAlias = list[list[str] | None]


class Inputs(NamedTuple):
    """A table's rows. A categorical column holds places in its list of `categories`."""

    values: NDArray[np.float32]
    categories: Categories


@dataclass
class Schema:
    """What an artifact stores of its table. The first file that is read settles what is open.

    Attributes:
        columns: The inputs, or a recording's channels. None for signals, one to a line.
        categories: For each, None or its names. None for a model that takes no gaps or text.
        targets: The columns to predict.
        length: The steps of a signal.
        window, hop: The rows in a window over a recording, and from one window to the next.
        shortest: The steps of the shortest signal or recording that was padded to a sample.
        interval: The usual time from one row of a recording to the next, in its clock's unit.
        sources: The columns that the user named as saying whose a recording's rows are.
        file: The name of the training file.
        width: Its number of columns, if it has no header.
        decimal: Its decimal mark.
        ranges: Each column's least and greatest value in it.
        units: For each column, the text that followed its numbers, if any did.
        smallest: For each column, a size that nearly all values but zero exceed.
    """

    columns: list[str] | None = None
    categories: Categories | None = None
    targets: list[str] = field(default_factory=list)
    task: str | None = None
    length: int | None = None
    window: int | None = None
    hop: int | None = None
    shortest: int | None = None
    interval: float | None = None
    sources: list[str] = field(default_factory=list)
    file: str | None = None
    width: int | None = None
    decimal: str | None = None
    ranges: list[list[float]] | None = None
    units: list[str] | None = None
    smallest: list[float] | None = None

    @classmethod
    def stored_in(cls, preprocessing: Mapping[str, Any] | None) -> Self:
        """The schema in a model's preprocessing; an open one if it has none."""
        stored = (preprocessing or {}).get("table", {})
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def preprocessing(self) -> dict[str, Any]:
        """As JSON-ready data, for a data set and its artifact."""
        unused = ["categories", "width", "units", "smallest"] * (self.categories is None)
        unused += [name for name in ("shortest", "interval", "sources") if not getattr(self, name)]
        return {"table": {key: value for key, value in asdict(self).items() if key not in unused}}

    def open(self, path: Path, dialect: Dialect) -> AbstractContextManager[Sheet]:
        """The sheet in a file, whose header is known by this schema's names."""
        expected = [*(self.targets or TARGET_NAMES), *(self.columns or ())]
        return open_sheet(path, dialect, expected, None, self.decimal)

    def numeric(self, inputs: Sequence[int]) -> list[int]:
        """Those of a table's `inputs` that hold numbers."""
        return [
            c for i, c in enumerate(inputs) if not self.categories or self.categories[i] is None
        ]

    def settle(self, table: Table, roles: Roles) -> Inputs:
        """Take the columns of the first training table, and give its rows."""
        if not roles.inputs:
            raise ValueError(
                f"{table.source} has no column to learn from ({'; '.join(roles.notes)}): --include "
                "makes one an input. For a table of files' labels, give its folder as --data"
            )
        self.columns = [table.names[index] for index in roles.inputs]
        self.categories = [[] if index in roles.categorical else None for index in roles.inputs]
        self.width = None if table.has_header else len(table.names)
        units = [
            "" if i in roles.categorical else table.columns[i].usual_unit() for i in roles.inputs
        ]
        self.units = units if any(units) else None
        inputs = self.read(table, [table.find(name) for name in self.columns])
        self.measure(inputs)
        return inputs

    def measure(self, inputs: Inputs) -> None:
        """Record the sizes of the training values, by which to know those in another unit."""
        self.ranges, self.smallest = [], []
        for values, names in zip(inputs.values.T, inputs.categories, strict=True):
            known = values[values == values] if names is None else values[:0]
            self.ranges.append([float(known.min()), float(known.max())] if len(known) else [0, 0])
            sizes = np.abs(known[known != 0])
            self.smallest.append(float(f"{np.quantile(sizes, 0.01):.0e}") if len(sizes) else 0)

    def read(self, table: Table, inputs: Sequence[int], check: bool = True) -> Inputs:
        """The rows of a table's `inputs`, which stand for this schema's columns.

        With `check`, numbers are refused that float32 would blur, or that are in another unit.
        """
        categories: Categories = list(self.categories or [None] * len(inputs))
        for place, index in enumerate(inputs):
            if (known := categories[place]) is None:
                values = self._numbers(table.columns[index], place, check)
            else:
                cells, codes = table.columns[index].categories(known)
                names = categories[place] = sorted(set(cells) - {""})
                values = _places(cells, names)[codes]
            if not place:
                rows = np.empty((len(values), len(inputs)), np.float32)
            rows[:, place] = values
        return Inputs(rows, categories)

    def _numbers(self, column: Column, place: int, check: bool) -> NDArray[np.float64]:
        gaps, is_training = self.categories is not None or bool(self.window), self.ranges is None
        advice = ". Correct it, or give the column to --categorical or --ignore" * is_training
        if self.units and self.units[place]:
            column = replace(column, unit=self.units[place])
            column.numerals.observe([column.blocks()])
        try:
            values = column.numbers(gaps, advice * gaps)
        except ValueError:
            if not gaps or (days := column.days(only_order=False)) is None:
                raise
            values = days
        if check and self.ranges is not None:
            self._check_unit(column, values[values == values], place)
        elif check and self.categories is not None:
            check_precision(column, values)
        # Equal rows are found by their bytes, which differ for -0 and among NaNs.
        return np.where(values == values, values + 0.0, np.nan) if self.categories else values

    def _check_unit(self, column: Column, values: NDArray[np.float64], place: int) -> None:
        """Refuse a column whose values are all unlike those of training, and warn of outliers."""
        low, high = (self.ranges or [])[place]
        margin = _MAX_FACTOR * ((high - low) or max(abs(high), 1))
        far = np.abs(values - np.clip(values, low, high)) > margin
        source = column.numerals.source
        question = f"from the {low:g} to {high:g} of training. Are the unit and the decimal mark"
        if self.smallest is not None and low < high:
            sizes = np.abs(values)
            is_small = sizes * _MAX_FACTOR < self.smallest[place]
            unlike = (far | is_small | (sizes > _MAX_FACTOR * max(-low, high)))[values != 0]
            if len(unlike) >= _MIN_FAR_VALUES and unlike.mean() >= 0.9:
                raise ValueError(
                    f"{source}: the values of {column.name!r}, such as {values[values != 0][0]:g}, "
                    f"are far {question} (--decimal) the same? Convert them, or train on such rows"
                )
        if far.any():
            warnings.warn(
                f"{source}: {far.sum():,} of {len(far):,} values of {column.name!r}, such as "
                f"{values[far][0]:g}, are far {question} the same?",
                stacklevel=2,
            )


def check_precision(column: Column, values: NDArray[np.float64]) -> None:
    """Refuse numbers that differ only in digits that float32 lacks."""
    distinct = np.unique(values[values == values])
    if len(distinct) < 2:
        return
    low, middle, high = np.quantile(distinct, [0.25, 0.5, 0.75])
    if np.median(np.abs(distinct - distinct.astype(np.float32))) > _MAX_ROUNDING * (high - low):
        offset = round(middle, -math.ceil(math.log10(high - low)) - 1)
        raise ValueError(
            f"{column.numerals.source}: the values of {column.name!r} differ by about "
            f"{high - low:.2g} around {middle:.10g}, which float32 cannot tell apart: subtract "
            f"{offset:.15g} from them, or leave the column out with --ignore"
        )


def _places(cells: Sequence[str], names: Sequence[str]) -> NDArray[np.float64]:
    """Where each cell is among `names`, if only in another letter case, or else NaN."""
    exact = {name: place for place, name in enumerate(names)}
    alike = {spelling(name): place for name, place in exact.items()}
    places = (exact[c] if c in exact else alike.get(spelling(c), np.nan) for c in cells)
    return np.fromiter(places, np.float64)


def recoded(inputs: Inputs, categories: Categories | None) -> NDArray[np.float32]:
    """The rows with their places in other lists of names. A name that those lack becomes NaN."""
    if categories in (None, inputs.categories):
        return inputs.values
    rows = inputs.values.copy()
    for column, old, new in zip(rows.T, inputs.categories, categories or (), strict=True):
        if old is not None and new is not None:
            known = column == column
            column[known] = _places(old, new)[column[known].astype(np.intp)]
    return rows


def learnable_categories(train: Dataset) -> Categories:
    """The commonest names of each column among the training rows, in alphabetical order."""
    own = Schema.stored_in(train.preprocessing).categories or []
    if not any(own):
        return own
    kept: Categories = []
    for values, names in zip(train.images.T, own, strict=True):
        codes = values[values == values].astype(np.intp) if names else np.zeros(0, np.intp)
        counts = Counter(dict(zip(names or (), np.bincount(codes).tolist(), strict=False)))
        common = counts.most_common(MAX_CATEGORIES)
        frequent = sorted(name for name, count in common if count >= _MIN_ROWS_PER_CATEGORY)
        kept.append(None if names is None else frequent)
    return kept


def with_categories(dataset: Dataset, categories: Categories | None) -> Dataset:
    """`dataset` as a model with these lists of names takes it."""
    schema = Schema.stored_in(dataset.preprocessing)
    if not categories or schema.categories is None or categories == schema.categories:
        return dataset
    dataset = dataset.with_samples(recoded(Inputs(dataset.images, schema.categories), categories))
    schema.categories = categories
    dataset.preprocessing = schema.preprocessing()
    return dataset


def find_inputs(sheet: Sheet, schema: Schema, columns: Collection[str]) -> list[int]:
    """Where a model's columns are: by name, or with no header, by the number of columns."""
    if sheet.has_header:
        return [sheet.find(name) for name in columns]
    for width in sheet.widths():
        if width == schema.width:
            break
        if width == len(columns):
            if not all(name.startswith("column ") for name in columns):
                warn_of_order(sheet.path, f"it has no header ({', '.join(list(columns)[:20])})")
            sheet.widen(width)
            return list(range(width))
    if schema.width is not None:
        last = [f"column {schema.width - place}" for place in range(len(schema.targets))]
        lacks_targets = set(last) == set(schema.targets)
        if {schema.width, schema.width - len(last) * lacks_targets}.isdisjoint(sheet.widths()):
            raise ValueError(
                f"{sheet.path} has {len(sheet.names)} columns and no header, so it is not clear "
                f"which they are: give all {schema.width} of the training file, with anything for "
                f"the target, or only the {len(columns)} inputs ({', '.join(list(columns)[:20])})"
            )
        sheet.widen(sheet.widths()[0])
    return [sheet.find(name) for name in columns]


def warn_of_order(path: Path, reason: str) -> None:
    """Say that columns are not matched by name."""
    warnings.warn(f"the columns of {path} are taken in their order, since {reason}", stacklevel=2)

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

from ..dataset import Dataset, Trained
from ..paths import spelling
from .cells import Column
from .columns import Choices, Roles, choose_roles
from .rows import Dialect
from .sheet import TARGET_NAMES, Sheet, Table, open_sheet
from .signals import Signal, read_ts, read_ucr, stacked, starts_with_labels, windows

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
        unused = ("categories", "width", "units", "smallest") if self.categories is None else ()
        return {"table": {key: value for key, value in asdict(self).items() if key not in unused}}

    def open(self, path: Path, dialect: Dialect) -> AbstractContextManager[Sheet]:
        """The sheet in a file, whose header is known by this schema's names."""
        expected = [*(self.targets or TARGET_NAMES), *(self.columns or ())]
        return open_sheet(path, dialect, expected, None, self.decimal)

    def set_window(self, window: int | None, hop: int | None) -> None:
        """Take a user's choices in place of the stored ones."""
        for name, steps in (("window", window), ("hop", hop)):
            if steps is not None and not (isinstance(steps, int | np.integer) and steps > 0):
                raise ValueError(f"the {name} is a whole number of rows, 1 or more, not {steps!r}")
        if window := window or self.window:
            self.window, self.hop = int(window), int(hop or self.hop or max(1, window // 2))
        elif hop:
            raise ValueError("--hop is the distance between windows, so it needs --window")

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
                "makes one an input. For a table of images' labels, give its folder as --data"
            )
        if self.window and roles.categorical:
            raise ValueError("a recording's channels are numbers: --window takes no categories")
        self.columns = [table.names[index] for index in roles.inputs]
        self.categories = [[] if index in roles.categorical else None for index in roles.inputs]
        self.width = None if table.has_header else len(table.names)
        units = [
            "" if i in roles.categorical else table.columns[i].usual_unit() for i in roles.inputs
        ]
        self.units = units if any(units) else None
        inputs = self.read(table, [table.find(name) for name in self.columns])
        self.ranges, self.smallest = [], []
        for values, names in zip(inputs.values.T, inputs.categories, strict=True):
            known = values[values == values] if names is None else values[:0]
            self.ranges.append([float(known.min()), float(known.max())] if len(known) else [0, 0])
            sizes = np.abs(known[known != 0])
            self.smallest.append(float(f"{np.quantile(sizes, 0.01):.0e}") if len(sizes) else 0)
        return inputs

    def read(self, table: Table, inputs: Sequence[int]) -> Inputs:
        """The rows of a table's `inputs`, which stand for this schema's columns."""
        categories: Categories = list(self.categories or [None] * len(inputs))
        for place, index in enumerate(inputs):
            if (known := categories[place]) is None:
                values = self._numbers(table.columns[index], place)
            else:
                cells, codes = table.columns[index].categories(known)
                names = categories[place] = sorted(set(cells) - {""})
                values = _places(cells, names)[codes]
            if not place:
                rows = np.empty((len(values), len(inputs)), np.float32)
            rows[:, place] = values
        return Inputs(rows, categories)

    def _numbers(self, column: Column, place: int) -> NDArray[np.float64]:
        gaps, is_training = self.categories is not None and not self.window, self.ranges is None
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
        if self.ranges is not None:
            self._check_unit(column, values[values == values], place)
        elif self.categories is not None:
            check_precision(column, values)
        # Equal rows are found by their bytes, which differ for -0 and among NaNs.
        return np.where(values == values, values + 0.0, np.nan) if gaps else values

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
        if schema.columns is None and len(shape) == 2 and not sheet.has_header:
            return read_ucr(sheet, starts_with_labels(sheet, shape[1], classes), None)
        inputs = None if schema.columns is None else _find_inputs(sheet, schema, schema.columns)
        sheet.read()
    if inputs is None:
        inputs = _unnamed_inputs(sheet, math.prod(shape))
    sheet.settle_decimal(schema.numeric(inputs))
    for row in sheet.unit_rows:
        warnings.warn(f"{path}: row {row} holds no number, and is taken for units", stacklevel=2)
    return recoded(schema.read(sheet, inputs), schema.categories)


def _unnamed_inputs(sheet: Sheet, count: int) -> list[int]:
    """The inputs of a model that was trained on arrays."""
    labels = [column for name in TARGET_NAMES for column in sheet.matches(name)]
    _warn_of_order(sheet.path, "the model does not know its columns' names")
    inputs = [column for column in range(len(sheet.names)) if column not in labels]
    if len(inputs) <= count:
        return inputs
    sheet.settle_decimal(inputs)
    return choose_roles(sheet, [], labels, Choices(split_by="random"), is_recording=True).inputs


def _find_inputs(sheet: Sheet, schema: Schema, columns: Collection[str]) -> list[int]:
    """Where a model's columns are: by name, or with no header, by the number of columns."""
    if sheet.has_header:
        return [sheet.find(name) for name in columns]
    for width in sheet.widths():
        if width == schema.width:
            break
        if width == len(columns):
            if not all(name.startswith("column ") for name in columns):
                _warn_of_order(sheet.path, f"it has no header ({', '.join(list(columns)[:20])})")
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


def _warn_of_order(path: Path, reason: str) -> None:
    warnings.warn(f"the columns of {path} are taken in their order, since {reason}", stacklevel=2)

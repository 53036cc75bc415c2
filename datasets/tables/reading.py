"""The data set `table`: from its files to its splits."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..archives import is_archive, unpack
from ..dataset import Dataset, MissingSplit, Trained
from ..paths import SPLITS, TABLE_SUFFIXES, Root, as_names, existing, find_files, split_in_name
from ..splits import BY_POSITION, balanced_split, plan_split
from ..targets import Targets
from .columns import (
    Choices,
    Division,
    choose_roles,
    choose_targets,
    division,
    split_column,
    stated_splits,
)
from .labels import TargetReader
from .rows import Dialect
from .schema import Inputs, Schema, check_precision, learnable_categories, recoded, with_categories
from .sheet import TARGET_NAMES, Sheet
from .signals import (
    Signal,
    first_ts_steps,
    is_plainly_ucr,
    read_ts,
    read_ucr,
    stacked,
)

FILES = "a .csv, .tsv, .ts, .arff or .xlsx file"


def table_splits(
    root: Root,
    *,
    like: Trained | None = None,
    task: str | None = None,
    target: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    split_by: str | None = None,
    test_size: float = 0.2,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Callable[[str], Dataset]:
    """Reads each split of a table, or of signals that are one to a line."""
    given = table_file(existing(root, FILES))
    schema, split_by = schema_like(like, target, task, split_by)
    choices = Choices(ignore, include, categorical, split_by)
    dialect = Dialect(encoding, decimal, sheet)
    known = like.classes if like and like.classes else None

    @functools.cache
    def parse(*files: tuple[str, Path]) -> dict[str, Dataset]:
        reader = _Reader(replace(schema), dialect, choices, known, schema.columns is not None)
        parts = reader.read(dict(files))
        is_split_anew = len(parts) > 1 and split_by not in (None, BY_POSITION)
        return {"train": _joined(list(parts.values()))} if is_split_anew else parts

    @functools.cache
    def divide(dataset: Dataset) -> dict[str, Dataset]:
        return dict(zip(("train", "test"), balanced_split(dataset, test_size), strict=True))

    def read(split: str) -> Dataset:
        files = split_files(given, schema, like is not None, split == "all")
        parts = parse(*files.items())
        plan = plan_split(given, parts, split, test_size)
        if plan.is_divided:
            parts = divide(parts["train"])
        dataset = _joined(list(parts.values()) if split == "all" else [parts[split]])
        if not len(dataset):
            raise MissingSplit(f"{given} has too few rows for a {split} split")
        if len(files) == 1 or plan.is_divided or split == "all":
            dataset.name = plan.name
        train = dataset if split == "all" else parts.get("train", dataset)
        return with_categories(dataset, schema.categories or learnable_categories(train))

    return read


def schema_like(
    like: Trained | None, target: str | Sequence[str], task: str | None, split_by: str | None
) -> tuple[Schema, str | None]:
    """The schema of `like`, if any, with the user's target and task; and how to split for it."""
    schema = Schema.stored_in(like.preprocessing if like else None)
    schema.targets, schema.task = as_names(target) or schema.targets, task or schema.task
    if schema.columns is not None and schema.categories is None:
        split_by = split_by or BY_POSITION  # as the release that wrote such a schema split
    return schema, split_by


def signal_steps(root: Root, options: Mapping[str, Any]) -> int:
    """About how long the signals are that `table_splits` would give, or 0 if it gives rows.

    Only the first lines are read.
    """
    path = table_file(existing(root, FILES))
    schema = Schema(targets=as_names(options.get("target") or ()))
    dialect = Dialect(*map(options.get, ("encoding", "decimal", "sheet")))
    if path.suffix.lower() == ".ts":
        return first_ts_steps(path, dialect.encoding)
    named = {key: options.get(key) for key in ("ignore", "include", "categorical", "split_by")}
    choices = Choices(**{key: value for key, value in named.items() if value})
    with schema.open(path, dialect) as sheet:
        return (len(sheet.names) - 1) * _holds_signals(sheet, schema, choices)


def _holds_signals(sheet: Sheet, schema: Schema, choices: Choices, is_known: bool = False) -> bool:
    """Whether each row is a label and then a signal. With `is_known`, another file's were."""
    if sheet.has_header or schema.columns or choices.names_columns:
        return False
    named = [sheet.find(name) for name in schema.targets]
    return named in ([], [0]) and (is_known or is_plainly_ucr(sheet, bool(named)))


def table_file(given: Path) -> Path:
    """`given` itself, or the training table in a folder or an archive."""
    if given.suffix.lower() in (".npz", ".npy"):
        raise ValueError(f"{given} holds arrays: read it with --dataset npz")
    if given.is_file() and is_archive(given):
        folder = unpack(given)
    elif given.is_dir():
        folder = given
    else:
        return given
    paths = [Path(path) for path in find_files(folder, TABLE_SUFFIXES)]
    training = [path for path in paths if split_in_name(path.stem).split == "train"]
    # The archives hold one set in several formats.
    for suffix in TABLE_SUFFIXES:
        if len(found := [path for path in training or paths if path.suffix.lower() == suffix]) == 1:
            return found[0]
        if found:
            break
    names = ", ".join(path.name for path in paths[:10])
    raise ValueError(f"give one table: {given} holds {names or 'none'}")


def split_files(given: Path, schema: Schema, is_trained: bool, wants_all: bool) -> dict[str, Path]:
    """The file of each split: those whose names differ from `given` only by the split's."""
    own = split_in_name(given.stem)
    if own.split is None or (wants_all and own.split != "train"):
        return {"train": given}
    found = {}
    for path in [*sorted(given.parent.iterdir()), given]:
        other = split_in_name(path.stem)
        alike = other.rest == own.rest and path.suffix.lower() == given.suffix.lower()
        if alike and other.split and not path.name.startswith((".", "~$")):
            found[other.split] = path
    if "train" not in found:
        # Such a name may be chance, as in blood_test.csv: then the model was trained on this file.
        return {own.split if is_trained and given.name != schema.file else "train": given}
    return {part: found[part] for part in SPLITS if part in found}


@dataclass
class _Content:
    """A file's rows or its signals, how they are to be split, and each row's stated split."""

    path: Path
    samples: Inputs | list[Signal]
    division: Division
    splits: NDArray[np.str_] | None = None

    def __len__(self) -> int:
        return len(self.samples if isinstance(self.samples, list) else self.samples.values)


@dataclass
class _Reader:
    """Parses the files of one data set, so that they share columns, classes and a length."""

    schema: Schema
    dialect: Dialect
    choices: Choices
    classes: Sequence[str] | None
    is_trained: bool
    notes: list[str] = field(default_factory=list)

    def read(self, files: dict[str, Path]) -> dict[str, Dataset]:
        """The data of each split that the files hold, training first."""
        schema, contents = self.schema, dict[str, _Content]()
        reader = TargetReader(schema.task, self.classes)
        for part, path in files.items():
            if (content := self._parse(path, reader, is_first=not contents)) is None:
                warnings.warn(f"{path} has no targets, so it is not the {part} split", stacklevel=2)
            else:
                contents[part] = content
        self._unite(list(contents.values()))
        targets, present = reader.finish()
        schema.task, schema.file = targets.task, schema.file or next(iter(files.values())).name
        if len(contents) > 1:
            self.notes.append(", ".join(f"{part} is {c.path.name}" for part, c in contents.items()))
        if absent := int((~present).sum()):
            self.notes.append(f"left out: {absent:,} row{'s' * (absent > 1)} with no target")
        parts, start = {}, 0
        for part, content in contents.items():
            rows = slice(start, start := start + len(content))
            dataset = self._dataset(content, targets._replace(labels=targets.labels[rows]))
            if content.splits is None or len(contents) > 1:
                parts[part] = dataset if present[rows].all() else dataset.subset(present[rows])
            else:
                splits = np.where(content.splits == "", "train", content.splits)
                masks = {name: present & (splits == name) for name in SPLITS}
                parts = {name: dataset.subset(mask) for name, mask in masks.items() if mask.any()}
        return parts

    def _parse(self, path: Path, targets: TargetReader, is_first: bool) -> _Content | None:
        """A file's content, or None for one without targets. Its own are added to `targets`."""
        schema, choices = self.schema, self.choices
        if path.suffix.lower() == ".ts":
            if schema.targets or choices.names_columns:
                raise ValueError(
                    f"{path} holds whole signals with their labels: --target, --ignore "
                    "and the like are for tables with columns"
                )
            signals = read_ts(path, self.dialect.encoding, targets)
            return _Content(path, signals, Division(choices.split_by))
        with schema.open(path, self.dialect) as sheet:
            if _holds_signals(sheet, schema, choices, schema.length is not None or not is_first):
                note = "no header: column 1 is the target, and the rest of a row a signal"
                self.notes += [*sheet.notes, note]
                return _Content(path, read_ucr(sheet, True, targets), Division(choices.split_by))
            if schema.task == "anomaly" and not schema.targets:
                chosen = _label_column(sheet, choices)
            elif not is_first and lacks_targets(sheet, schema):
                return None
            else:
                chosen = choose_targets(sheet, schema.targets, range(len(sheet.names)))
            sheet.read()
        return self._table(sheet, chosen, targets)

    def _table(self, sheet: Sheet, chosen: list[int], targets: TargetReader) -> _Content:
        schema, choices, is_new = self.schema, self.choices, self.schema.columns is None
        asked = choices.split_column
        if self.is_trained and asked and sheet.has_header and not sheet.matches(asked):
            choices = replace(choices, split_by="random")  # new rows need not name their groups
        is_by_position = choices.split_by == BY_POSITION
        schema.targets = [sheet.names[column] for column in chosen]
        if is_new:
            inputs = None
            others = {*chosen, *sheet.find_all([*choices.ignore, *choices.categorical])}
            numeric = [column for column in range(len(sheet.names)) if column not in others]
        else:
            inputs = [sheet.find(name) for name in schema.columns or ()]
            numeric = schema.numeric(inputs)
        numeric += chosen * (targets.task == "regression")
        sheet.settle_decimal(numeric)
        if not is_by_position:
            sheet.leave_out_sums(numeric)
        stated = None if is_by_position else split_column(sheet)
        if stated in chosen or stated in (inputs or sheet.find_all(choices.include)):
            stated = None
        roles = choose_roles(sheet, chosen, [stated], choices, inputs=inputs)
        rows = schema.settle(sheet, roles) if inputs is None else schema.read(sheet, inputs)
        if chosen:
            targets.add([sheet.columns[column] for column in chosen])
        else:
            targets.add_unlabeled(len(rows.values))
        if is_new:
            schema.decimal = sheet.numerals.decimal
            for column in chosen * (targets.task == "regression"):
                check_precision(sheet.columns[column], sheet.columns[column].values())
        target = ", ".join(schema.targets[:20]) or "none"
        self.notes += [*roles.notes, f"target: {target}", *sheet.notes]
        content = _Content(sheet.path, rows, division(sheet, roles, choices))
        if stated is not None and choices.split_by is None:
            self.notes.append(f"splits: {sheet.names[stated]}")
            content.splits = stated_splits(sheet.columns[stated])
        return content

    def _unite(self, contents: list[_Content]) -> None:
        """Give the files' signals one length, or their rows one list of names for each column."""
        signals = [each.samples for each in contents if isinstance(each.samples, list)]
        tables = [each.samples for each in contents if isinstance(each.samples, Inputs)]
        if len({each[0].shape[:-1] for each in signals}) + bool(tables) > 1:
            names = " and ".join(each.path.name for each in contents)
            raise ValueError(f"{names} differ in their number of channels, or in having a header")
        if signals:
            longest = max(signal.shape[-1] for each in signals for signal in each)
            if self.schema.length is None:
                self.schema.length = longest
                self.schema.shortest = min(signal.shape[-1] for each in signals for signal in each)
        elif self.schema.categories is not None:
            self.schema.categories = [
                None if lists[0] is None else sorted(set().union(*lists))
                for lists in zip(*(table.categories for table in tables), strict=True)
            ]

    def _dataset(self, content: _Content, targets: Targets) -> Dataset:
        schema, name = self.schema, content.path.name
        if isinstance(content.samples, list):
            samples = stacked(content.samples, schema.length or 0, name)
        else:
            samples = recoded(content.samples, schema.categories)
        dataset = Dataset(
            samples, targets.labels, targets.names, name, schema.preprocessing(), task=targets.task
        )
        dataset.split_by, dataset.groups, dataset.times = content.division
        dataset.notes = self.notes
        return dataset


def _label_column(sheet: Sheet, choices: Choices) -> list[int]:
    """For a detector, the column whose name says that it has labels, unless the user says not."""
    found = [column for name in TARGET_NAMES if name != "y" for column in sheet.matches(name)]
    named = sheet.find_all([*choices.ignore, *choices.include, *choices.categorical])
    return [column for column in found if column not in named][:1]


def lacks_targets(sheet: Sheet, schema: Schema) -> bool:
    """Whether a file has the training table's columns but for the targets, as a contest's has."""
    if not sheet.has_header:
        return schema.width is not None and sheet.widths()[0] == schema.width - len(schema.targets)
    is_named = schema.columns is not None and any(map(sheet.matches, schema.columns))
    return is_named and not any(map(sheet.matches, schema.targets))


def _joined(parts: list[Dataset]) -> Dataset:
    if len(parts) == 1:
        return copy.copy(parts[0])
    joined = parts[0].with_samples(np.concatenate([part.images for part in parts]))
    for name in ("labels", "groups", "times"):
        arrays = [getattr(part, name) for part in parts]
        setattr(joined, name, None if any(a is None for a in arrays) else np.concatenate(arrays))
    return joined

"""The data set `table`: from its files to its splits."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..archives import unpack
from ..dataset import Dataset, MissingSplit, Targets, Trained
from ..paths import SPLITS, TABLE_SUFFIXES, as_names, find_files, split_in_name
from ..published.download import Root, existing
from ..splits import balanced_split, plan_split
from .columns import choose_targets
from .labels import TargetReader
from .rows import Dialect
from .schema import Schema, read_labelled
from .signals import Signal, stacked, window_targets, windows


def table_file(given: Path) -> Path:
    """`given` itself, or the training table in a folder or an archive."""
    if given.suffix.lower() in (".npz", ".npy"):
        raise ValueError(f"{given} holds arrays: read it with --dataset npz")
    if given.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz")):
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


def split_files(
    given: Path, schema: Schema, dialect: Dialect, is_trained: bool, wants_all: bool
) -> dict[str, Path]:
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
    for part, path in list(found.items()):
        if (
            part != "train"
            and path != given
            and _lacks_targets(path, found["train"], schema, dialect)
        ):
            warnings.warn(f"{path} has no targets, so it is not the {part} split", stacklevel=2)
            del found[part]
    return {part: found[part] for part in SPLITS if part in found}


def _lacks_targets(path: Path, training: Path, schema: Schema, dialect: Dialect) -> bool:
    """Whether a file has the training table's columns but for the targets, as a contest's has."""
    if path.suffix.lower() == ".ts":
        return False
    with schema.open(training, dialect) as whole, schema.open(path, dialect) as sheet:
        if not whole.has_header:
            return False
        chosen = choose_targets(whole, schema.targets, range(len(whole.names)))
        return sheet.has_header and not any(sheet.matches(whole.names[i]) for i in chosen)


def table_splits(
    root: Root,
    *,
    like: Trained | None = None,
    task: str | None = None,
    target: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    window: int | None = None,
    hop: int | None = None,
    test_size: float = 0.2,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Callable[[str], Dataset]:
    """Reads each split of a sheet, of signals, or of a recording that is cut into windows."""
    given = table_file(existing(root, "a .csv, .tsv, .ts or .xlsx file"))
    dialect = Dialect(encoding, decimal, sheet)
    schema = Schema.stored_in(like.preprocessing if like else None)
    schema.targets, schema.task = as_names(target) or schema.targets, task or schema.task
    schema.set_window(window, hop)

    @functools.cache
    def find(wants_all: bool) -> dict[str, Path]:
        return split_files(given, schema, dialect, like is not None, wants_all)

    @functools.cache
    def parse(*files: tuple[str, Path]) -> Callable[[str], Dataset]:
        return _parse(dict(files), copy.copy(schema), dialect, as_names(ignore))

    def read(split: str) -> Dataset:
        files = find(split == "all")
        plan = plan_split(given, files, split, test_size)
        if like is not None:  # which has settled the classes and the length
            files = {part: files[part] for part in plan.parts}
        parts = [*map(parse(*files.items()), plan.parts)]
        dataset = copy.copy(parts[0]) if len(parts) == 1 else _joined(parts)
        if len(files) == 1 or len(parts) > 1:
            dataset.name = plan.name
        if plan.is_divided:
            dataset = balanced_split(dataset, test_size)[split == "test"]
        if not len(dataset):
            raise MissingSplit(f"{given} has too few rows for a {split} split")
        return dataset

    return read


def _parse(
    files: dict[str, Path], schema: Schema, dialect: Dialect, ignore: list[str]
) -> Callable[[str], Dataset]:
    """Gives the data of each file. All are parsed, so that they share classes and a length."""
    reader, contents, notes = TargetReader(schema.task), {}, []
    for part, path in files.items():
        contents[part], remarks = read_labelled(path, schema, dialect, ignore, reader)
        notes += remarks
    # Signals may differ in length, so only their channels are compared.
    kinds = {each[0].shape[:-1] if isinstance(each, list) else None for each in contents.values()}
    if len(kinds) > 1:
        names = " and ".join(path.name for path in files.values())
        raise ValueError(f"{names} differ in their number of channels, or in having a header")
    if len(files) > 1:
        notes.append(", ".join(f"{part} is {path.name}" for part, path in files.items()))
    targets = reader.finish()
    schema.task, schema.file = targets.task, schema.file or next(iter(files.values())).name
    if schema.columns is None and schema.length is None:
        schema.length = max(signal.shape[-1] for each in contents.values() for signal in each)
    ends = np.cumsum([len(each) for each in contents.values()])
    labels = dict(zip(files, np.split(targets.labels, ends[:-1]), strict=True))

    @functools.cache
    def dataset_of(part: str) -> Dataset:
        own = targets._replace(labels=labels[part])
        dataset = _as_dataset(contents[part], own, schema, files[part])
        dataset.notes = notes + dataset.notes
        return dataset

    return dataset_of


def _as_dataset(
    content: NDArray[np.float32] | list[Signal], targets: Targets, schema: Schema, path: Path
) -> Dataset:
    labels, spans, notes = targets.labels, None, []
    if isinstance(content, list):
        samples = stacked(content, schema.length or 0, path.name)
    elif schema.window is None or schema.hop is None:
        samples = content
    else:
        if len(content) < schema.window:
            raise ValueError(
                f"{path} has {len(content)} rows, too few for --window {schema.window}"
            )
        samples = windows(content, schema.window, schema.hop)
        labels = window_targets(labels, targets.task, schema.window, schema.hop)
        spans = np.add.outer(schema.hop * np.arange(len(samples)), [0, schema.window])
        notes = [f"windows of {schema.window} rows, one every {schema.hop}, split by time"]
    dataset = Dataset(
        samples, labels, targets.names, path.name, schema.preprocessing(), task=targets.task
    )
    dataset.spans, dataset.notes = spans, notes
    return dataset


def _joined(parts: list[Dataset]) -> Dataset:
    first = parts[0]
    samples = np.concatenate([part.images for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    joined = Dataset(samples, labels, first.classes, "", first.preprocessing, task=first.task)
    joined.notes = first.notes
    if first.spans is not None:
        spans = [part.spans for part in parts if part.spans is not None]
        starts = np.cumsum([0, *(each.max() for each in spans[:-1])])
        joined.spans = np.concatenate([s + start for s, start in zip(spans, starts, strict=True)])
    return joined

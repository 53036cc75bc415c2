"""Pictures in one folder a class or with a table of labels, with or without splits."""

import contextlib
import hashlib
import itertools
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .archives import unpack
from .dataset import Dataset, MissingSplit
from .decoding import Listing, decoded_dataset
from .images import Framing, UnreadableImage, open_image
from .label_tables import Labelled, contradicts_folders, find_tables, is_called_labels, read_labels
from .layout import class_folders, is_wrapper, question, split_folders, wrappers
from .sources import Root, existing
from .splits import SPLITS, Plan, plan_split
from .tables.rows import Dialect
from .tables.sheet import spelling
from .targets import Targets
from .text import as_names, read_lines
from .walking import image_files

# Pictures of one size up to the first keep it. Any others are brought to the presets' usual size.
_MAX_KEPT_SIDE = 128
_DEFAULT_SIDE = 32
# Pictures of each class whose size is looked at.
_SIZED = 8
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".dcm", ".mha", ".mhd", ".nrrd")


class _Selection(NamedTuple):
    """The pictures of a split, which `listing` numbers by their place in `targets`."""

    listing: Listing
    targets: Targets
    plan: Plan
    examples: list[str]
    notes: list[str]


def read_folder(
    root: Root,
    split: str,
    *,
    framing: Framing,
    task: str | None = None,
    target: str | Sequence[str] = (),
    test_size: float = 0.2,
    skip_unreadable: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Dataset:
    """A split of an image folder, or of an archive of one.

    Classes are numbered over all splits together: by sorted name, or by line in `classes.txt`.
    """
    given = existing(root, "a folder of pictures, one subfolder a class")
    chain = wrappers(unpack(given) if given.is_file() else given.resolve())
    top = chain[-1]
    if (top / "val" / "val_annotations.txt").exists() and (top / "wnids.txt").exists():
        raise ValueError(f"{top} is laid out as Tiny ImageNet: load it as tiny-imagenet")
    layout = class_folders(top)
    dialect = Dialect(encoding, decimal, sheet)
    if found := _from_tables(chain, layout, as_names(target), task, dialect):
        chosen = _select_rows(given, *found, split, test_size)
    elif layout and not target and not _awaits_table(top, layout):
        question(top, layout)
        chosen = _select_folders(given, top, layout, split, test_size)
    else:
        raise ValueError(_why_unlabelled(given, top, bool(target)))
    if not any(chosen.listing()):
        raise MissingSplit(f"{given} has too few pictures for a {split} split")
    preprocessing = framing.preprocessing((3, *_natural_size(chosen.examples)))
    subject = f"{top} {split} {test_size}"
    dataset = decoded_dataset(
        chosen.listing, subject, chosen.targets, chosen.plan.name, preprocessing, skip_unreadable
    )
    dataset.notes = chosen.notes
    return dataset


def _from_tables(
    chain: list[Path],
    layout: dict[str, list[Path]],
    target: list[str],
    task: str | None,
    dialect: Dialect,
) -> tuple[Path, Labelled] | None:
    """The labels of a table, and its folder. Class folders give way to one that is called so."""
    has_classes = len({folder.name for folders in layout.values() for folder in folders}) > 1
    for top in chain:
        tables = find_tables(top)
        if has_classes and not target:
            tables = [table for table in tables if contradicts_folders(table, top, dialect)]
            if tables and not any(map(is_called_labels, tables)):
                warnings.warn(
                    f"the classes are the folders' names, although {tables[0]} lists the pictures: "
                    "--target COLUMN takes the labels from there",
                    stacklevel=2,
                )
                continue
        if labelled := read_labels(top, tables, target, task, dialect):
            return top, labelled
    return None


def _awaits_table(top: Path, layout: dict[str, list[Path]]) -> bool:
    """Whether the only class would be images/, beside a table that was meant to label it."""
    folders = [folder for each in layout.values() for folder in each]
    return all(map(is_wrapper, folders)) and bool(find_tables(top))


def _why_unlabelled(given: Path, top: Path, wants_table: bool) -> str:
    if volume := next(image_files(top, _VOLUME_SUFFIXES), None):
        return (
            f"{given} holds volumes, such as {volume}, which are not read: save them as arrays of "
            "shape (N, C, D, H, W) for --dataset npz"
        )
    tables = find_tables(top)
    if tables and not any(image_files(top)):
        return f"{given} has no pictures: for {tables[0].name}, use --dataset table"
    table = f"no row of {tables[0]} names a picture there" if tables else "no table of labels"
    if wants_table:
        return f"--target names a column of a table, but in {given}: {table}"
    if split_folders(top):
        return f"the splits of {given} have no class folders, such as train/cats/, and {table}"
    return f"{given} has no class folders with pictures, such as cats/1.jpg, and {table}"


def _select_rows(
    given: Path, top: Path, labelled: Labelled, split: str, test_size: float
) -> _Selection:
    paths, splits, targets, notes = labelled
    listed = read_lines(top / "classes.txt") if (top / "classes.txt").is_file() else []
    if targets.task == "classification" and sorted(listed) == sorted(targets.names):
        numbers = np.array([listed.index(name) for name in targets.names], np.int64)
        targets = Targets(numbers[targets.labels], listed, targets.task)
    present = [part for part in SPLITS if part in splits]
    plan = plan_split(given, present, split, test_size)
    groups: dict[int, list[int]] = {}
    for row in range(len(paths)):
        group = int(targets.labels[row]) if targets.task == "classification" else 0
        groups.setdefault(group, []).append(row)
    rows = [row for row, part in enumerate(splits) if part in plan.parts]
    if plan.divided:
        rows = []
        for members in groups.values():
            is_held_out = _held_out((paths[row] for row in members), top, test_size)
            rows += [row for row in members if is_held_out(paths[row]) == (split == "test")]
        rows.sort()
    examples = [paths[row] for members in groups.values() for row in members[:_SIZED]]
    return _Selection(lambda: ((paths[row], row) for row in rows), targets, plan, examples, notes)


def _select_folders(
    given: Path, top: Path, layout: dict[str, list[Path]], split: str, test_size: float
) -> _Selection:
    names = _class_names(layout)
    classes = _classes(top, set(names.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    plan = plan_split(given, layout, split, test_size)

    def listing() -> Iterator[tuple[str, int]]:
        for folder in (folder for part in plan.parts for folder in layout[part]):
            files = image_files(folder)
            if plan.divided:
                is_held_out = _held_out(image_files(folder), folder, test_size)
                files = (filter if split == "test" else itertools.filterfalse)(is_held_out, files)
            yield from ((path, numbers[names[folder.name]]) for path in files)

    first = next(iter(layout.values()))
    examples = [path for folder in first for path in itertools.islice(image_files(folder), _SIZED)]
    targets = Targets(np.arange(len(classes)), classes, "classification")
    numbered = all(name.isdecimal() for name in classes)
    notes = ["each number is a class: --task regression would predict it as a quantity"] * numbered
    return _Selection(listing, targets, plan, examples, notes)


def _class_names(layout: dict[str, list[Path]]) -> dict[str, str]:
    """The class of each folder's name. One that the first split spells otherwise is that class."""
    texts = {folder.name: _as_text(folder) for folders in layout.values() for folder in folders}
    first = {texts[folder.name] for folder in next(iter(layout.values()))}
    by_spelling = {spelling(name): name for name in sorted(first)}
    names = {
        folder: text if text in first else by_spelling.setdefault(spelling(text), text)
        for folder, text in texts.items()
    }
    if respelt := [folder for folder, name in names.items() if name != texts[folder]]:
        warnings.warn(
            "folders whose names differ between splits only by letter case are one class, such as "
            f"{texts[respelt[0]]!r} and {names[respelt[0]]!r}",
            stacklevel=2,
        )
    return names


def _as_text(folder: Path) -> str:
    try:
        return os.fsencode(folder.name).decode()
    except UnicodeDecodeError:
        shown = os.fsencode(folder).decode(errors="backslashreplace")
        raise ValueError(f"the name of the class folder {shown} is not UTF-8: rename it") from None


def _classes(top: Path, found: set[str]) -> list[str]:
    path = top / "classes.txt"
    if not path.is_file():
        classes = sorted(found)
        if all(map(str.isdecimal, classes)) and classes != sorted(classes, key=int):
            warnings.warn(
                f"folders named by numbers are sorted as text ({', '.join(classes[:4])}, …), so "
                "an output's index is not its class's name: a classes.txt sets another order",
                stacklevel=2,
            )
        return classes
    # macOS stores an accent as a character of its own, and editors do not.
    composed = {unicodedata.normalize("NFC", name): name for name in found}
    classes = [composed.get(unicodedata.normalize("NFC", name), name) for name in read_lines(path)]
    if missing := sorted(found - set(classes)):
        raise ValueError(f"{path} must list each class on a line, and lacks {missing[0]!r}")
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(f"{path} lists {repeated[0]!r} more than once")
    if unused := [name for name in classes if name not in found]:
        warnings.warn(f"{path} lists classes with no pictures, such as {unused[0]!r}", stacklevel=2)
    return classes


def _held_out(paths: Iterable[str], folder: Path, test_size: float) -> Callable[[str], bool]:
    """Tells which of a class's pictures are for testing.

    Files are ranked by a hash of their names, so the split is the same on every machine, and a new
    file moves at most one other across.
    """

    def rank(path: str) -> int:
        name = path.removeprefix(str(folder)).replace(os.sep, "/")
        return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8])

    ranks = np.sort(np.fromiter(map(rank, paths), np.uint64))
    first_kept = int(ranks[min(max(1, round(test_size * len(ranks))), len(ranks) - 1)])
    return lambda path: rank(path) < first_kept


def _natural_size(examples: list[str]) -> tuple[int, int]:
    """The height and width that the examples share, if they are small."""
    sizes = set()
    for path in examples:
        with contextlib.suppress(UnreadableImage), open_image(path) as image:
            sizes.add((image.height, image.width))
    if len(sizes) == 1 and max(size := sizes.pop()) <= _MAX_KEPT_SIDE:
        return size
    return _DEFAULT_SIDE, _DEFAULT_SIDE

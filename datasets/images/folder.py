"""Images in a folder per class or with a table of labels, with or without splits."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..dataset import Dataset, MissingSplit
from ..folders.folder import Folder, home_of, plan_of
from ..folders.labels import Labeled, find_tables
from ..folders.layout import IMAGES, Layout, classes_by_folder, ordered_classes, split_folders
from ..paths import SPLITS, Root, as_names, existing, find_files, image_files
from ..splits import BY_POSITION, Plan, balanced_split, held_out_by_name
from ..statistics import hashes_of
from ..tables.columns import Choices, Division
from ..tables.rows import Dialect
from ..targets import Targets
from .decoding import Listing, decoded_dataset
from .preprocessing import Framing, UnreadableImage, upright_size

# Images of one size up to the first keep it. Others get the presets' usual shorter side.
_MAX_KEPT_SIDE = 128
_DEFAULT_SIDE = 32
# Sizes that were cropped a little still share their proportions.
_PROPORTION_TOLERANCE = 1.02
# Images of each class whose size is looked at first.
_MEASURED_PER_CLASS = 8
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".dcm", ".mha", ".mhd", ".nrrd")


class _Selection(NamedTuple):
    """The images of a split, which `listing` numbers by their place in `targets`."""

    listing: Listing
    targets: Targets
    plan: Plan
    division: Division
    examples: list[str]
    notes: list[str]


def folder_splits(
    root: Root,
    *,
    framing: Framing,
    task: str | None = None,
    target: str | Sequence[str] = (),
    labels: str | None = None,
    test_size: float = 0.2,
    split_by: str | None = None,
    skip_unreadable: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Callable[[str], Dataset]:
    """Reads each split of an image folder, or of an archive of one.

    Classes are numbered over all splits together: by sorted name, or by line in `classes.txt`.
    With `labels="folders"` they are the folders' names, whatever a table or those names suggest.
    """
    given = existing(root, "a folder of images, one subfolder per class")
    folder = Folder(home_of(given, encoding), IMAGES)
    top, layout, dialect = folder.top, folder.layout, Dialect(encoding, decimal, sheet)
    if (top / "val" / "val_annotations.txt").exists() and (top / "wnids.txt").exists():
        raise ValueError(f"{top} is laid out as Tiny ImageNet: load it as tiny-imagenet")
    if labeled := folder.table_labels(as_names(target), labels, task, dialect, split_by):
        select = functools.partial(_select_rows, given, labeled, split_by)
    elif Choices(split_by=split_by).split_column:
        raise ValueError(f"--split-by names a column of a table of labels, and {given} has none")
    elif layout and not target and not folder.is_meant_for_table():
        folder.check_classes(labels)
        select = functools.partial(_select_folders, given, top, layout, split_by)
    else:
        raise ValueError(_why_unlabeled(given, top, bool(target)))

    @functools.cache
    def natural_size() -> tuple[int, int]:
        everything = select("all", test_size)
        return _natural_size(everything.examples, (path for path, _ in everything.listing()))

    @functools.cache
    def decode(parts: tuple[str, ...], split: str) -> Dataset:
        listing, targets, plan, division, _, notes = select(split, test_size)
        if not any(listing()):
            raise MissingSplit(f"{given} has too few images for a {split} split")
        size = natural_size() if framing.image_size is None else ()
        preprocessing = framing.preprocessing((3, *size))
        dataset = decoded_dataset(
            listing, f"{top} {parts}", targets, plan.name, preprocessing, skip_unreadable
        )
        skipped = set(dataset.skipped)
        # Files are drawn by their names, so that the split does not depend on the image size.
        names = (path.removeprefix(str(top)) for path, _ in listing() if path not in skipped)
        dataset.keys = hashes_of(os.fsencode(name.replace(os.sep, "/")) for name in names)
        rows = np.fromiter((row for path, row in listing() if path not in skipped), np.intp)
        dataset.split_by, dataset.groups, dataset.times = division.subset(rows)
        dataset.notes = notes
        return dataset

    @functools.cache
    def divide(dataset: Dataset) -> tuple[Dataset, Dataset]:
        kept = len(np.unique(dataset.labels)) if dataset.task == "classification" else 1
        return balanced_split(dataset, test_size if len(dataset) > kept else 0)

    def read(split: str) -> Dataset:
        plan = select(split, test_size).plan
        if not plan.is_divided:
            dataset = decode(tuple(plan.parts), split)
        elif split_by == BY_POSITION:
            dataset = decode((split, str(test_size)), split)
        else:
            dataset = divide(decode(tuple(plan.parts), "train"))[split == "test"]
        if not len(dataset):
            raise MissingSplit(f"{given} has too few images for a {split} split")
        dataset = copy.copy(dataset)
        dataset.name = plan.name
        return dataset

    return read


def _why_unlabeled(given: Path, top: Path, wants_table: bool) -> str:
    if volume := next(find_files(top, _VOLUME_SUFFIXES), None):
        return (
            f"{given} holds volumes, such as {volume}, which are not read: save them as arrays of "
            "shape (N, C, D, H, W) for --dataset npz"
        )
    tables = find_tables(top, IMAGES)
    if tables and not any(image_files(top)):
        return f"{given} has no images: for {tables[0].name}, use --dataset table"
    table = f"no row of {tables[0]} names an image and a label" if tables else "no table of labels"
    if wants_table:
        return f"--target names a column of a table, but in {given}: {table}"
    if split_folders(top):
        return f"the splits of {given} have no class folders, such as train/cats/, and {table}"
    return f"{given} has no class folders with images, such as cats/1.jpg, and {table}"


def _select_rows(
    given: Path, labeled: Labeled, split_by: str | None, split: str, test_size: float
) -> _Selection:
    top, paths, splits, targets, division, notes = labeled
    present = [part for part in SPLITS if part in splits]
    plan = plan_of(given, present, split_by, split, test_size)
    groups: dict[int, list[int]] = {}
    for row in range(len(paths)):
        group = int(targets.labels[row]) if targets.task == "classification" else 0
        groups.setdefault(group, []).append(row)
    rows = [row for row, part in enumerate(splits) if part in plan.parts]
    if plan.is_divided and split_by == BY_POSITION:
        rows = []
        for members in groups.values():
            is_held_out = held_out_by_name((paths[row] for row in members), top, test_size)
            rows += [row for row in members if is_held_out(paths[row]) == (split == "test")]
        rows.sort()
    examples = [paths[row] for members in groups.values() for row in members[:_MEASURED_PER_CLASS]]
    return _Selection(
        lambda: ((paths[row], row) for row in rows), targets, plan, division, examples, notes
    )


def _select_folders(
    given: Path, top: Path, layout: Layout, split_by: str | None, split: str, test_size: float
) -> _Selection:
    names = classes_by_folder(layout)
    classes = ordered_classes(top, set(names.values()), IMAGES)
    numbers = {name: number for number, name in enumerate(classes)}
    plan = plan_of(given, layout, split_by, split, test_size)

    def listing() -> Iterator[tuple[str, int]]:
        for folder, home in (pair for part in plan.parts for pair in layout[part].items()):
            files = image_files(home)
            if plan.is_divided and split_by == BY_POSITION:
                is_held_out = held_out_by_name(image_files(home), home, test_size)
                files = (filter if split == "test" else itertools.filterfalse)(is_held_out, files)
            yield from ((path, numbers[names[folder.name]]) for path in files)

    first = next(iter(layout.values())).values()
    examples = [
        p for each in first for p in itertools.islice(image_files(each), _MEASURED_PER_CLASS)
    ]
    targets = Targets(np.arange(len(classes)), classes, "classification")
    numbered = all(name.isdecimal() for name in classes)
    notes = ["each number is a class: --task regression would predict its value"] * numbered
    return _Selection(listing, targets, plan, Division(split_by), examples, notes)


def in_proportion(size: Sequence[int], shorter: int, longest: int) -> tuple[int, int]:
    """`size` scaled to a `shorter` side, or less where the other would be over `longest`."""
    scale = min(shorter / min(size), longest / max(size))
    height, width = (max(1, round(side * scale)) for side in size)
    return height, width


def _natural_size(examples: list[str], paths: Iterable[str]) -> tuple[int, int]:
    """The size that small `examples` share, or else the usual one in the proportions of all."""
    sizes, square = set(_sizes(examples)), (_DEFAULT_SIDE, _DEFAULT_SIDE)
    largest = max(sizes, default=square)
    if len(sizes) == 1 and max(largest) <= _MAX_KEPT_SIDE:
        return largest
    size = in_proportion(largest, _DEFAULT_SIDE, max(*largest, _MAX_KEPT_SIDE))
    if size == square or not all(_share_proportions(largest, other) for other in _sizes(paths)):
        return square
    return size


def _share_proportions(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether two sizes may be one shape, with each side rounded by up to a pixel."""
    return all(
        (a[0] - 1) * (b[1] - 1) <= a[1] * b[0] or a[0] * b[1] <= _PROPORTION_TOLERANCE * a[1] * b[0]
        for a, b in ((one, other), (other, one))
    )


def _sizes(paths: Iterable[str]) -> Iterator[tuple[int, int]]:
    for path in paths:
        with contextlib.suppress(UnreadableImage):
            yield upright_size(path)

"""Tiny ImageNet (Stanford CS231N, from ImageNet)."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..dataset import Dataset, MissingSplit
from ..images.decoding import decoded_dataset
from ..images.preprocessing import Framing
from ..paths import Root, image_files, read_lines
from ..splits import check_split
from ..targets import Targets
from .download import PublishedSet, Remote, locate

TINY_IMAGENET = PublishedSet(
    "tiny-imagenet",
    folders=("tiny-imagenet-200",),
    markers=("wnids.txt",),
    archives=(
        Remote(
            "tiny-imagenet-200.zip",
            ("http://cs231n.stanford.edu/", "https://zenodo.org/records/10720917/files/"),
            "md5:90528d7ca1a48142e341f4ef8d21d0de",
            max_bytes=300_000_000,
        ),
    ),
)


def read_tiny_imagenet(
    root: Root, split: str, *, framing: Framing, skip_unreadable: bool = False
) -> Dataset:
    """100,000 training or 10,000 validation images of 3×64×64, in 200 classes by sorted id.

    The official test images have no labels, so "test" is "val", as in published results.
    """
    check_split(TINY_IMAGENET.name, split, "train", "val", "test")
    top = locate(TINY_IMAGENET, root).resolve()
    ids = sorted(set(read_lines(top / "wnids.txt")))
    # A heading would shift the numbers of the classes after it.
    if odd := [w for w in ids if not (re.fullmatch(r"n\d+", w) or (top / "train" / w).is_dir())]:
        raise ValueError(f"{top / 'wnids.txt'}: {odd[0]!r} is not a class id")
    numbers = {wnid: number for number, wnid in enumerate(ids)}
    folder = top / ("train" if split == "train" else "val")
    annotations = folder / "val_annotations.txt"
    annotated = {name: cell.split(" ")[0] for name, cell in _pairs(annotations).items()}

    def listing() -> Iterator[tuple[str, int]]:
        for path in image_files(folder):
            *above, name = Path(path.removeprefix(str(folder))).parts
            wnid = next((part for part in above if part in numbers), annotated.get(name))
            if wnid not in numbers:
                raise ValueError(
                    f"{path} has no class: neither its folder nor {annotations.name} "
                    "gives an id that is in wnids.txt"
                )
            yield path, numbers[wnid]

    if not folder.is_dir() or not any(listing()):
        raise MissingSplit(f"there are no images in {folder}")
    classes, preprocessing = _names(top / "words.txt", ids), framing.preprocessing((3, 64, 64))
    targets = Targets(np.arange(len(classes)), classes, "classification")
    return decoded_dataset(
        listing, str(folder), targets, "tiny-imagenet", preprocessing, skip_unreadable
    )


def _pairs(path: Path) -> dict[str, str]:
    """The second column of a tab-separated file by its first. Empty if there is no such file."""
    pairs = {}
    for line in read_lines(path) if path.exists() else []:
        row = next(csv.reader([line], delimiter="\t")) if "\t" in line else line.split(maxsplit=1)
        if len(row) < 2:
            raise ValueError(f"{path}: expected columns between tabs, not {line!r}")
        pairs[row[0].strip()] = row[1].strip()
    return pairs


def _names(words: Path, ids: list[str]) -> list[str]:
    """The first synonym of each id, with the id beside it if two classes would share a name."""
    synonyms = _pairs(words)
    if words.exists() and (unnamed := [wnid for wnid in ids if wnid not in synonyms]):
        warnings.warn(f"{words} has no name for {unnamed[0]}, so the id is used", stacklevel=2)
    names = [synonyms.get(wnid, wnid).split(",")[0].strip() for wnid in ids]
    uses = Counter(names)
    return [
        name if uses[name] == 1 else f"{name} ({wnid})"
        for name, wnid in zip(names, ids, strict=True)
    ]

"""Names as people write them: of splits, files, columns and classes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
"""The split that each usual name of a folder or an array stands for."""

_WORD = re.compile(
    r"(?i:(?:train|valid|val|test)(?=set|data|images|labels))|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+"
    r"|[^\W\d_A-Za-z]+"
)


class SplitName(NamedTuple):
    """The split that a name speaks of, if any, and its other words."""

    split: str | None
    rest: tuple[str, ...]


def words(name: str) -> list[str]:
    """The words of a name such as seg_train or trainLabels, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def split_in_name(name: str) -> SplitName:
    """Find a split's name among the words of a file's or a folder's. The last one counts."""
    found = words(name)
    for place in reversed(range(len(found))):
        if found[place] in SPLIT_NAMES:
            return SplitName(SPLIT_NAMES[found[place]], (*found[:place], *found[place + 1 :]))
    return SplitName(None, tuple(found))


def spelling(name: str) -> str:
    """What is left of a name without letter case, stray spaces and a full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def as_names(names: str | Sequence[str]) -> list[str]:
    """One column's name or several, as a list."""
    return [str(names)] if isinstance(names, str | int) else [str(name) for name in names]

"""The recordings in a folder, and the labels that its layout or their names give them."""

import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from ..archives import is_archive
from ..classes import NORMAL
from ..folders.folder import Folder, home_of
from ..folders.labels import LABEL_WORDS, Labeled
from ..folders.layout import Media, classes_by_folder, ordered_classes, split_folders
from ..paths import SPLIT_NAMES, find_files, split_in_name, words
from ..tables.cells import usual_spellings
from ..tables.columns import Division
from ..tables.reading import table_file
from ..targets import Targets
from .windows import can_split, name_in

PEOPLE = {"subject", "patient", "participant", "person", "user", "customer", "speaker"}
"""Of all that may set recordings apart, these are what a new recording differs in most."""

# In a path: subject01, user_3, or the hash of a speaker as Speech Commands has it.
_PERSON = re.compile(
    rf"(?i)(?<![a-z])({'|'.join(sorted(PEOPLE))}|subj?)[-_ ]?0*(\d+)|\b([0-9a-f]+)_nohash_"
)
_MIN_PEOPLE = 3
_WRAPPERS = ("recordings", "audio", "wav", "wavs", "sounds", "clips", "csv", "data", "dataset")
# Formats that are not read are listed too, so that none is lost in silence.
SOUNDS = Media(
    (".wav", ".wave", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma"),
    "recording",
    _WRAPPERS,
)
UNREAD = (
    ".mat", ".json", ".cbor", ".h5", ".hdf5", ".parquet", ".edf", ".tdms", ".bin", ".dat", ".xls",
)  # fmt: skip
"""Formats in which people keep recordings, and which are not read."""
_SHEETS = (".csv", ".tsv", ".xlsx")
# Files whose names are made of these words describe the recordings.
_ABOUT = {
    *(*LABEL_WORDS, *SPLIT_NAMES, "ground", "metadata", "meta", "index", "manifest", "list"),
    *("readme", "license", "licence", "notes", "info"),
}
_FILE_NAME = re.compile(rb"[^\s,;]{1,80}\.(?:csv|tsv|txt|xlsx)\b", re.IGNORECASE)
_NUMBER = re.compile(rb"[-+]?[\d.]+(e[-+]?\d+)?")
_PEEKED_BYTES = 1024
# With more names than this that each occur once, the names are no classes.
_MAX_LONE_NAMES = 100


def log_folder(given: Path, encoding: str | None, has_target: bool) -> Folder | None:
    """The folder of sensor logs at `given`. None if that is one table, or the splits of one."""
    if given.is_file() and not is_archive(given):
        return None
    home = home_of(given, encoding)
    folder = Folder(home, log_files(home))
    paths = list(folder.media.files(home))
    # The archives of time series name their tables so, and have a whole signal on each line.
    if all(Path(path).stem.endswith(("_TRAIN", "_TEST")) for path in paths):
        return None
    try:
        table = table_file(home)
    except ValueError:
        return folder
    # Beside bus.csv and car.csv, train.csv is a class.
    classes = sum(split_in_name(Path(path).stem).split is None for path in paths)
    is_one_of_many = str(table) in paths and (
        folder.has_classes or (classes > 1 and not has_target)
    )
    return folder if is_one_of_many or folder.has_table() else None


def log_files(home: Path) -> Media:
    """The tables under `home` that are recordings, and not about them.

    A few text files among many of another format are notes, unless they start as those do.
    """
    heads = {path: _head(path) for path in find_files(home, (*_SHEETS, ".txt"))}
    named = {path for path in heads if _ABOUT.issuperset(words(Path(path).stem) or ["-"])}
    # A class may be called index or train. Its file starts as those of other classes do.
    forms = {path: _NUMBER.sub(b"0", head.partition(b"\n")[0]) for path, head in heads.items()}
    usual = {forms[path] for path in heads if path not in named}
    splits = Counter(Path(path).name for path in named if Path(path).stem.lower() in SPLIT_NAMES)
    others = {path for path in named if forms[path] not in usual and splits[Path(path).name] < 2}
    others |= {path for path, head in heads.items() if len(set(_FILE_NAME.findall(head))) > 2}
    texts = {path for path in heads.keys() - others if path.lower().endswith(".txt")}
    if 3 * len(texts) < len(heads) - len(others):
        of_sheets = {forms[path] for path in heads.keys() - others - texts}
        others |= {path for path in texts if forms[path] not in of_sheets}
    return Media((*_SHEETS, ".txt"), "recording", _WRAPPERS, frozenset(others))


def refuse_unread(found: Labeled) -> None:
    """Stop at a recording in another format, which would be lost, unless a copy of it is read.

    A JSON or HDF5 file with no number in its name holds settings or a model.
    """
    read = {each for path in map(Path, found.paths) for each in (path, path.with_suffix(""))}
    has_own = any(path.parent == found.top for path in read)
    for path in map(Path, find_files(found.top, UNREAD)):
        is_about = path.suffix.lower() in (".json", ".h5") and not re.search(r"\d", path.stem)
        is_copy = not read.isdisjoint([path, path.with_suffix("")])
        is_beside = path.parent == found.top and not has_own
        if not (is_about or is_beside or is_copy):
            raise ValueError(
                f"{path} is among the recordings, and its format is not read: save it as CSV, or "
                "move it out of the folder"
            )


def _head(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(_PEEKED_BYTES)


def unlabeled(folder: Folder, split_by: str | None) -> Labeled:
    """All recordings, each in the split that its folder or its name states, and in one class."""
    paths = list(folder.media.files(folder.top))
    if not paths:
        raise ValueError(f"{folder.top} holds no {folder.media.suffixes[0]} files")
    homes = {home: split for split, home in split_folders(folder.top).items()}
    homes |= {home: split for split, each in folder.layout.items() for home in each.values()}
    splits = [next((homes[p] for p in Path(path).parents if p in homes), "train") for path in paths]
    named = [split_in_name(Path(path).stem).split for path in paths]
    if set(splits) == {"train"} and all(named) and "train" in named:
        splits = list(map(str, named))
    found = in_one_class(folder.top, paths, splits)
    people = [_PERSON.search(name_in(folder.top, path)) for path in paths]
    known = [each for each in people if each]
    if 2 * len(known) <= len(paths) or len({each[2] or each[3] for each in known}) < _MIN_PEOPLE:
        return found
    # A file that names nobody, such as one of background noise, is a group of its own.
    groups = [
        each[2] or each[3] if each else name_in(folder.top, path)
        for each, path in zip(people, paths, strict=True)
    ]
    word = (known[0][1] or "speaker").lower()
    word = word if word in PEOPLE else "subject"
    if split_by not in (None, word):
        return found
    note = f"groups, which stay whole: {word}, from the files' paths"
    return found._replace(division=Division(word, np.array(groups)), notes=[note])


def in_one_class(top: Path, paths: list[str], splits: list[str]) -> Labeled:
    """These files, as recordings without labels."""
    targets = Targets(np.zeros(len(paths), np.int64), [NORMAL], "classification")
    return Labeled(top, paths, splits, targets, Division(), [])


def labeled_by_layout(
    folder: Folder, labels: str | None, split_by: str | None, is_optional: bool
) -> Labeled:
    """The recordings with their folders' names as classes, or else with the start of their own."""
    top, paths, splits, _, division, notes = found = unlabeled(folder, split_by)
    homes = {home: name for each in folder.layout.values() for name, home in each.items()}
    owners = [next((p for p in Path(path).parents if p in homes), None) for path in paths]
    stems = [Path(path).stem for path in paths]
    # A detector's files may be named for days or machines. If only some say normal, they are not.
    needs_id = is_optional and len({NORMAL in words(stem) for stem in stems}) == 1
    if folder.has_classes:
        names = _labels_below_people(paths, owners, needs_id)
    else:
        names = _labels_in_names(stems, needs_id)
    are_classes = folder.has_classes or not any(map(folder.media.is_wrapper, homes.values()))
    if homes and (labels or (are_classes and len(set(names or ())) < 2)):
        folder.check_classes(labels)
        classes = classes_by_folder(folder.layout)
        rows = [row for row, home in enumerate(owners) if home]
        paths, splits = [paths[row] for row in rows], [splits[row] for row in rows]
        names = [classes[homes[home].name] for home in owners if home]
        division = division.subset(rows)
    elif names is not None:
        notes = [*notes, "labels from the files' names"]
    elif is_optional:
        return found
    else:
        raise ValueError(
            f"the recordings in {top} have no labels: put them in a folder per class, name them "
            f"LABEL.ID{Path(paths[0]).suffix}, or give a table or a column of labels with "
            "--target. If all are normal, add --task anomaly"
        )
    ordered = ordered_classes(top, set(names), folder.media)
    numbers = {name: number for number, name in enumerate(ordered)}
    targets = Targets(np.array([numbers[name] for name in names]), ordered, "classification")
    if division.groups is not None and not can_split(division.groups, targets.labels, targets.task):
        division, notes = Division(), notes[1:]
    return Labeled(top, paths, splits, targets, division, notes)


def _labels_below_people(
    paths: list[str], homes: list[Path | None], needs_id: bool
) -> list[str] | None:
    """The classes in paths such as subject1/walk.csv, if the people have some in common."""
    if not all(home and _PERSON.fullmatch(home.name) for home in homes):
        return None
    below = (Path(path).relative_to(str(home)) for path, home in zip(paths, homes, strict=True))
    names = _labels_in_names([Path(each.parts[0]).stem for each in below], needs_id)
    return names if names and len(set(names)) < len(set(zip(names, homes, strict=True))) else None


def _labels_in_names(stems: list[str], needs_id: bool) -> list[str] | None:
    """The class in each name such as wave.csv, wave.3f9a.csv or wave_01.csv, if all have one."""
    stems = [os.fsencode(stem).decode(errors="backslashreplace") for stem in stems]
    stems = [_PERSON.sub("", stem).strip("-_ ") for stem in stems]
    if all(split_in_name(stem).split for stem in stems):
        stems = [re.sub(rf"(?i)[-_ .]?({'|'.join(SPLIT_NAMES)})(?![a-z])", "", s) for s in stems]
    names = [stem.partition(".")[0].strip("-_ ") for stem in stems]
    if not (all("." in stem for stem in stems) and len(set(names)) < len(names)):
        if needs_id:
            return None
        bare = [re.sub(r"[-_ (]*\d+\)?$", "", name) for name in names]
        counts = Counter(bare)
        if len(counts) > 1 and min(counts.values()) > 1:
            names = bare
        elif len(counts) < len(set(names)) and not all(x.lower() == "class" for x in counts):
            return None  # The numbers may count recordings, or tell classes apart.
        if any(re.match(r"\d+[-_ ]", name) for name in names) or len(counts) > _MAX_LONE_NAMES:
            return None
    usual = usual_spellings(Counter(names))
    return [usual[name] for name in names] if all(names) else None

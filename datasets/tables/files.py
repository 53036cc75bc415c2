"""Which files of a table are its splits."""

import warnings
from pathlib import Path

from ..archives import unpack
from ..names import SPLITS, split_in_name
from ..paths import TABLE_SUFFIXES, find_files
from .columns import choose_targets
from .rows import Dialect
from .schema import Schema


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

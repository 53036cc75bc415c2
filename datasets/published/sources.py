"""Finding a published data set: where the user says, in the cache, or else by download."""

import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from nplayers.files import cache_folder

from ..archives import DamagedArchive, unpack
from ..paths import find_files, subfolders
from .download import Remote, download

Root: TypeAlias = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Source:
    """Where a data set's files are to be found.

    Attributes:
        name: The set's name, and that of its folder in the cache.
        folders: What its folder is usually called.
        markers: Patterns of file names. A folder holds the set if one of them matches.
        archives: Archives that each hold the whole set. The first is the one to download.
        files: The files to download, for a set that is not published as an archive.
    """

    name: str
    folders: tuple[str, ...]
    markers: tuple[str, ...]
    archives: tuple[Remote, ...] = ()
    files: tuple[Remote, ...] = ()


def locate(source: Source, root: Root) -> Path:
    """The folder with the files of `source`, given that folder, its parent or an archive.

    Where `root` is None, new or empty, the set comes from the cache, or is downloaded into it.
    """
    if root is None:
        return _from_cache(source)
    root = Path(root).expanduser()
    if root.is_file():
        return _in_archive(source, root)
    if found := _in_folder(source, root) or _in_archive_under(source, root):
        return found
    if root.suffix in (".gz", ".tgz", ".tar", ".zip") and not root.exists():
        raise FileNotFoundError(f"there is no archive {root}")
    if not is_vacant(root, [remote.name for remote in source.archives]):
        raise ValueError(
            f"{root} holds other files than {source.name}. To read those, name their kind with "
            f"--dataset folder, table or npz. To download {source.name}, leave out --data"
        )
    absent = f"{source.name} is not in {root} ({'no data' if root.exists() else 'no such folder'})"
    hint = "For images of your own, give their folder with --dataset folder"
    try:
        found = _from_cache(source)
    except OSError as error:
        raise OSError(f"{absent}, and {error}. {hint}") from error
    warnings.warn(f"{absent}: using {found}. {hint}", stacklevel=2)
    return found


def is_vacant(root: Path, but_for: Collection[str] = ()) -> bool:
    """Whether `root` is new, or a folder with nothing visible in it but runs and these files."""
    if not root.is_dir():
        return not root.exists()
    files = find_files(root, ("",), recursive=False)
    return not subfolders(root) and all(Path(file).name in but_for for file in files)


def lies_under(source: Source, root: Path) -> Path | None:
    """The set's folder or archive, if `root` is that folder or the parent of either."""
    archives = (root / remote.name for remote in source.archives)
    return _in_folder(source, root) or next(filter(Path.is_file, archives), None)


def existing(root: Root, expected: str) -> Path:
    """The path of a user's own data, which no download can stand in for."""
    if root is None:
        raise ValueError(f"say where the data is (root, or --data): {expected}")
    path = Path(root).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    return path


def _from_cache(source: Source) -> Path:
    home = cache_folder() / source.name
    for remote in source.files:
        download(remote, home)
    if found := _in_folder(source, home):
        return found
    present = [remote for remote in source.archives if (home / remote.name).is_file()]
    return _in_archive(source, download((present or source.archives)[0], home))


def _in_folder(source: Source, root: Path) -> Path | None:
    for folder in (*(root / name for name in source.folders), root):
        if any(path.is_file() for marker in source.markers for path in folder.glob(marker)):
            return folder
    return None


def _in_archive(source: Source, archive: Path) -> Path:
    unpacked = unpack(archive)
    for folder in (unpacked, *sorted(unpacked.iterdir())):
        if found := _in_folder(source, folder):
            return found
    raise ValueError(f"{archive} does not hold {source.name}: it has no {source.markers[0]}")


def _in_archive_under(source: Source, root: Path) -> Path | None:
    for remote in source.archives:
        if (root / remote.name).is_file():
            try:
                return _in_archive(source, root / remote.name)
            except DamagedArchive as error:
                warnings.warn(f"{error}. It fails the checksum and is ignored", stacklevel=2)
    return None

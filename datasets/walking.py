"""Finding the pictures in a folder, without what operating systems and notebooks leave there."""

import os
from collections.abc import Iterator
from pathlib import Path

from .images import SUFFIXES

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# A folder with one of these files was written by a command, and its pictures are plots.
_OUTPUTS = (
    "checkpoint.h5", ".model.h5.lock", "study.db", "evaluation.json", "robustness.json",
    "attack.json",
)  # fmt: skip


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in `folder` that no run has written, sorted."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if _is_data_folder(entry)]
    return [folder / name for name in sorted(names)]


def image_files(
    folder: str | os.PathLike[str], suffixes: tuple[str, ...] = SUFFIXES, recursive: bool = True
) -> Iterator[str]:
    """The paths of the visible image files at any depth under `folder`, in a fixed order."""
    # Each folder comes with those above it, so that a link to one of them is not followed.
    pending: list[tuple[str, tuple[str, ...]]] = [(os.fspath(folder), ())]
    while pending:
        current, above = pending.pop()
        real = os.path.realpath(current)
        if real in above:
            continue
        files, folders = [], []
        with os.scandir(current) as entries:
            for entry in entries:
                if not _visible(entry.name):
                    continue
                if _is_data_folder(entry):
                    folders.append(entry.path)
                elif not entry.is_dir() and entry.name.lower().endswith(suffixes):
                    files.append(entry.name)
        # Only names are held: a folder may have very many.
        yield from (os.path.join(current, name) for name in sorted(files))  # noqa: PTH118
        if recursive:
            pending += [(path, (*above, real)) for path in sorted(folders, reverse=True)]


def _is_data_folder(entry: os.DirEntry[str]) -> bool:
    if not (entry.is_dir() and _visible(entry.name)):
        return False
    folder = Path(entry.path)
    is_run = (folder / "curves.png").exists() and (folder / "metrics.json").exists()
    return not (is_run or any((folder / name).exists() for name in _OUTPUTS))


def _visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in _CLUTTER

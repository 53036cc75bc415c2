"""Finding the data in a folder, without what operating systems and notebooks leave there."""

import os
from collections.abc import Iterator
from pathlib import Path

# Phones' formats are listed even where Pillow cannot read them, so that none is lost in silence.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif",
)  # fmt: skip
TABLE_SUFFIXES = (".ts", ".tsv", ".csv", ".xlsx", ".txt")
"""What the data set `table` reads, the most telling format first."""

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# A folder with one of these files was written by a command, and its pictures are plots.
_RUN_FILES = (
    "checkpoint.h5", ".model.h5.lock", "study.db", "evaluation.json", "robustness.json",
    "attack.json",
)  # fmt: skip


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in `folder` that no run has written, sorted."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if _is_data_folder(entry)]
    return [folder / name for name in sorted(names)]


def image_files(folder: str | os.PathLike[str], recursive: bool = True) -> Iterator[str]:
    """The paths of the visible pictures under `folder`, in a fixed order."""
    return find_files(folder, IMAGE_SUFFIXES, recursive)


def find_files(
    folder: str | os.PathLike[str], suffixes: tuple[str, ...], recursive: bool = True
) -> Iterator[str]:
    """The paths of the visible files with these suffixes, in any letter case, in a fixed order."""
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
                if not _is_visible(entry.name):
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
    if not (entry.is_dir() and _is_visible(entry.name)):
        return False
    folder = Path(entry.path)
    is_run = (folder / "curves.png").exists() and (folder / "metrics.json").exists()
    return not (is_run or any((folder / name).exists() for name in _RUN_FILES))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in _CLUTTER

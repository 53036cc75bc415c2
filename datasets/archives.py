"""Unpacking tar and zip archives into the cache, and nowhere else."""

import contextlib
import errno
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from .cache import cached
from .walking import TABLE_SUFFIXES

MAX_BYTES = 8 << 30
MAX_MEMBERS = 1_000_000
_UTF8_FLAG = 0x800


class DamagedArchive(ValueError):
    """A file is not a whole tar or zip archive."""


def unpack(archive: Path) -> Path:
    """A folder in the cache with the ordinary files of `archive`. Links are left out."""
    if archive.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"{archive} is a table: read it with --dataset table")
    if archive.suffix.lower() == ".npy":
        raise ValueError(
            f"{archive} is one array, without labels: give --dataset npz a folder with x.npy and "
            "y.npy"
        )
    with _as_damage(archive):
        version = _version(archive)
    return cached("unpacked", str(archive.resolve()), version, lambda to: _extract(archive, to))


def _version(archive: Path) -> str:
    """What changes with the content, which a copy's size and modification time need not."""
    import tarfile
    import zipfile

    if tarfile.is_tarfile(archive):
        status = archive.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    with zipfile.ZipFile(archive) as zip_file:
        members = zip_file.infolist()
    unmarked = (m.filename for m in members if not m.flag_bits & _UTF8_FLAG)
    if doubtful := next((name for name in unmarked if not name.isascii()), None):
        warnings.warn(
            f"{archive} does not state the encoding of its names, so {doubtful!r} may be garbled: "
            "unpack it yourself and give the folder",
            stacklevel=2,
        )
    return ascii([(member.filename, member.file_size, member.CRC) for member in members])


def _extract(archive: Path, folder: Path) -> None:
    import tarfile

    from tqdm import tqdm

    with _as_damage(archive):
        members = _tar_members(archive) if tarfile.is_tarfile(archive) else _zip_members(archive)
        for name, source in tqdm(members, archive.name, unit=" files", disable=None, delay=1):
            # Read as a Windows path, a name splits at either slash and shows its drive.
            member = PureWindowsPath(name)
            if member.anchor or ".." in member.parts:
                raise ValueError(f"{archive} is refused: its member {name!r} points outside it")
            target = folder.joinpath(*member.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with source, target.open("wb") as file:
                shutil.copyfileobj(source, file)


@contextlib.contextmanager
def _as_damage(archive: Path) -> Iterator[None]:
    import lzma
    import tarfile
    import zipfile
    import zlib

    damage = tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError
    try:
        yield
    except (*damage, NotImplementedError, UnicodeDecodeError, OSError) as error:
        # A bad stream has no number, and a bad offset is an invalid seek. A full disk is no damage.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DamagedArchive(
            f"{archive} is not a whole tar or zip archive: it may be an error page, or a download "
            "that was cut short"
        ) from error


def _tar_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    import tarfile

    with tarfile.open(archive) as tar:
        size = 0
        for count, member in enumerate(tar, 1):
            size += member.size
            _check_size(archive, size, count)
            if member.isfile() and (source := tar.extractfile(member)):
                yield member.name, source
        # A compressed stream is compared with its own checksum only when it is read to its end.
        if tar.fileobj is not None:
            tar.fileobj.read(1 << 20)


def _zip_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    import stat
    import zipfile

    with zipfile.ZipFile(archive) as zip_file:
        members = zip_file.infolist()
        _check_size(archive, sum(member.file_size for member in members), len(members))
        for member in members:
            if member.is_dir() or stat.S_ISLNK(member.external_attr >> 16):
                continue
            try:
                source = zip_file.open(member)
            except RuntimeError as error:  # a password, or a compression that Python lacks
                raise ValueError(
                    f"{archive} is encrypted or compressed in an unusual way: "
                    "unpack it yourself and give the folder"
                ) from error
            yield member.filename, source


def _check_size(archive: Path, size: int, count: int) -> None:
    if size > MAX_BYTES or count > MAX_MEMBERS:
        raise ValueError(
            f"{archive} holds more than {MAX_BYTES >> 30} GiB or {MAX_MEMBERS:,} files: "
            "if you trust it, unpack it yourself and give the folder"
        )

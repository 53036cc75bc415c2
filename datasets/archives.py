"""The cache of unpacked and decoded data, and unpacking tar and zip archives into it."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, TYPE_CHECKING

from nplayers.files import cache_folder, clear_drafts, draft, locked, replace
from nplayers.progress import tracked

from .paths import TABLE_SUFFIXES


def cached(kind: str, subject: str, version: str, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled, now or in an earlier run, for this version of `subject`.

    It appears whole or not at all, and replaces those of other versions.
    """
    home = cache_folder() / kind / _short_hash(subject)
    entry = home / _short_hash(version)
    clear_drafts(home.parent, "draft-*")
    if entry.is_dir():
        return entry
    with filling(home):
        if not entry.is_dir():
            shutil.rmtree(home, ignore_errors=True)
            with draft(home.parent, "draft-") as folder:
                (new := folder / entry.name).mkdir()
                fill(new)
                home.mkdir(exist_ok=True)
                replace(new, entry)
    return entry


@contextlib.contextmanager
def filling(path: Path) -> Iterator[None]:
    """Be the only process, among the ranks of a job say, that writes `path` in the cache."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(path))
        except OSError as error:
            raise OSError(
                f"cannot write to {path.parent} ({error.strerror}): "
                "set NPLAYERS_CACHE to a folder that can be written"
            ) from error
        yield


def file_state(path: str) -> tuple[int, int, int]:
    """A file's size, and the times that change with its content."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would take longer than the call)
    except OSError:  # a broken link, which is reported when it is read
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]


if TYPE_CHECKING:
    from zipfile import ZipInfo

MAX_BYTES = 8 << 30
MAX_MEMBERS = 1_000_000
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
_UTF8_FLAG = 0x800
_ZIP_ENCODING = "cp437"
# On Windows such a name is refused or changed, or means a drive, a hidden stream or a device.
_NOT_FOR_WINDOWS = re.compile(
    r'(?i)[\0-\x1f<>:"|?*]|[. ]$|^(con|prn|aux|nul|(com|lpt)[1-9]) *(\.|$)'
)


class DamagedArchive(ValueError):
    """A file is not a whole tar or zip archive."""


def is_archive(path: Path) -> bool:
    """Whether a file is named as an archive, or is a tar file."""
    import tarfile

    return path.name.lower().endswith(_ARCHIVES) or (path.is_file() and tarfile.is_tarfile(path))


def unpack(archive: Path, encoding: str | None = _ZIP_ENCODING) -> Path:
    """A folder in the cache with the ordinary files of `archive`. Links are left out.

    `encoding` is that of a zip's names that are not UTF-8. With None, such a folder is refused.
    """
    if archive.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"{archive} is a table: read it with --dataset table")
    if archive.suffix.lower() == ".npy":
        raise ValueError(
            f"{archive} is one array, without labels: give --dataset npz a folder with x.npy and "
            "y.npy"
        )
    with _as_damage(archive):
        version = _version(archive, encoding)
    subject = str(archive.resolve()) + ("" if encoding in (None, _ZIP_ENCODING) else f" {encoding}")
    return cached("unpacked", subject, version, lambda to: _extract(archive, encoding, to))


def _version(archive: Path, encoding: str | None) -> str:
    """What changes with the content, which a copy's size and modification time need not."""
    import tarfile
    import zipfile

    if tarfile.is_tarfile(archive):
        status = archive.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    with zipfile.ZipFile(archive) as zip_file:
        members = zip_file.infolist()
    return ascii([(_name(archive, m, encoding), m.file_size, m.CRC) for m in members])


def _name(archive: Path, member: "ZipInfo", encoding: str | None) -> str:
    """A member's name. macOS and Linux write UTF-8 without saying so, and Windows a code page."""
    if member.flag_bits & _UTF8_FLAG:
        return member.filename
    try:
        stored = member.filename.encode(_ZIP_ENCODING)
    except UnicodeEncodeError:  # Python has taken the name from a field for Unicode.
        return member.filename
    with contextlib.suppress(UnicodeDecodeError):
        return stored.decode()
    if encoding is not None or stored.rpartition(b"/")[0].isascii():
        with contextlib.suppress(UnicodeDecodeError, LookupError):
            return stored.decode(encoding or _ZIP_ENCODING)
    raise ValueError(
        f"{archive} does not state the encoding of the name {member.filename!r}: give --encoding, "
        "such as cp850, cp866 or gbk, or unpack it yourself and give the folder"
    )


def _extract(archive: Path, encoding: str | None, folder: Path) -> None:
    import tarfile

    with _as_damage(archive):
        is_tar = tarfile.is_tarfile(archive)
        members = _tar_members(archive) if is_tar else _zip_members(archive, encoding)
        written = set()
        for name, source in tracked(members, "unpacking", "files"):
            # Read as a Windows path, a name splits at either slash and shows its drive.
            member = PureWindowsPath(name)
            if member.anchor or ".." in member.parts:
                raise ValueError(f"{archive} is refused: its member {name!r} points outside it")
            if sys.platform == "win32" and any(map(_NOT_FOR_WINDOWS.search, member.parts)):
                raise ValueError(
                    f"{archive} holds {name!r}, a name that Windows does not allow: unpack it with "
                    "a program that renames such files, and give the folder"
                )
            target = folder.joinpath(*member.parts)
            if member.parts not in written and target.is_file():
                raise ValueError(
                    f"{archive} holds {name!r} and the same name in another letter case, which "
                    "this file system cannot tell apart: rename one of them"
                )
            written.add(member.parts)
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


def _zip_members(archive: Path, encoding: str | None) -> Iterator[tuple[str, IO[bytes]]]:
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
            yield _name(archive, member, encoding), source


def _check_size(archive: Path, size: int, count: int) -> None:
    if size > MAX_BYTES or count > MAX_MEMBERS:
        raise ValueError(
            f"{archive} holds more than {MAX_BYTES >> 30} GiB or {MAX_MEMBERS:,} files: "
            "if you trust it, unpack it yourself and give the folder"
        )

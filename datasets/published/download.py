"""Finding a published data set where the user says, in the cache, or by a checked download."""

import hashlib
import os
import sys
import time
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nplayers.files import cache_folder, replace

from ..archives import DamagedArchive, filling, unpack
from ..paths import Root, find_files, subfolders

_BLOCK = 1 << 16
_TIMEOUT_SECONDS = 30
# Connections to one address, for as long as each gets further than the last or the server is busy.
_ATTEMPTS = 5
# A server that asks for a longer pause is left for the next mirror.
_LONGEST_PAUSE_SECONDS = 60


class _Busy(OSError):
    """An answer that passes. `seconds` is the pause that the server asks for, if it does."""

    seconds: float | None = None


@dataclass(frozen=True)
class Remote:
    """A published file.

    Attributes:
        name: The file's name.
        mirrors: Addresses to which the name is appended, in order of preference.
        checksum: "sha256:HEX" or "md5:HEX".
        max_bytes: Its size, or a bound on it. A server that sends more is cut off.
    """

    name: str
    mirrors: tuple[str, ...]
    checksum: str
    max_bytes: int

    def matches(self, path: Path) -> bool:
        """Whether `path` has this file's checksum."""
        algorithm, expected = self.checksum.split(":")
        with path.open("rb") as file:
            digest = hashlib.file_digest(
                file, lambda: hashlib.new(algorithm, usedforsecurity=False)
            )
        return digest.hexdigest() == expected


def download(remote: Remote, folder: Path) -> Path:
    """The path of `remote` in `folder`, fetched unless it is there with the right checksum.

    The file gets its name only once it is checked. With `$NPLAYERS_OFFLINE` set nothing is fetched.
    """
    path = folder / remote.name
    if path.is_file() and remote.matches(path):
        return path
    with filling(path):
        if path.is_file():
            if remote.matches(path):  # another process has just fetched it
                return path
            warnings.warn(f"{path} fails its checksum: downloading it again", stacklevel=2)
        problems = []
        if os.environ.get("NPLAYERS_OFFLINE", "") not in ("", "0"):
            problems.append("NPLAYERS_OFFLINE is set")
        else:
            for mirror in remote.mirrors:
                print(f"downloading {mirror}{remote.name} into {folder}", file=sys.stderr)
                try:
                    _fetch(remote, mirror + remote.name, path)
                except OSError as error:
                    problems.append(f"{mirror}: {error}")
                else:
                    return path
    raise OSError(
        f"could not download {remote.name} ({'; '.join(problems)}). Try again, or fetch "
        f"{remote.mirrors[0]}{remote.name} some other way and put it in {folder}"
    )


def _fetch(remote: Remote, url: str, path: Path) -> None:
    from http.client import HTTPException

    partial = path.with_name(path.name + ".part")
    partial.touch()
    for attempt in range(1, _ATTEMPTS + 1):
        before = partial.stat().st_size
        try:
            _continue(url, partial, remote)
            break
        except (OSError, HTTPException) as error:
            after = partial.stat().st_size
            if isinstance(error, _Busy) and attempt < _ATTEMPTS:
                pause = 2 ** (attempt - 1) if error.seconds is None else error.seconds
                if pause <= _LONGEST_PAUSE_SECONDS:
                    print(f"{error}: trying again in {pause:.0f} s", file=sys.stderr)
                    time.sleep(pause)
                    continue
            if after <= before or attempt == _ATTEMPTS:
                kept = f"; the next try resumes from byte {after:,}" if after else ""
                raise OSError(f"{getattr(error, 'reason', error)}{kept}") from error
    if not remote.matches(partial):
        size = partial.stat().st_size
        partial.unlink()
        raise OSError(
            f"the {size:,} bytes received fail the checksum and were discarded; "
            "they may have been an error page"
        )
    replace(partial, path)


def _continue(url: str, partial: Path, remote: Remote) -> None:
    """Append to `partial` what it lacks, or start it again if the server cannot resume."""
    from http import HTTPStatus
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    from tqdm import tqdm

    done = partial.stat().st_size
    headers = {"User-Agent": "nplayers"} | ({"Range": f"bytes={done}-"} if done else {})
    try:
        response = urlopen(Request(url, headers=headers), timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to fetch, and the checksum will tell whether that is right
        message = f"HTTP {error.code} {error.reason}"
        if error.code != HTTPStatus.TOO_MANY_REQUESTS and error.code < 500:
            raise OSError(message) from error
        busy = _Busy(message)
        busy.seconds = _seconds_until(error.headers.get("Retry-After", ""))
        raise busy from error
    with response:
        if response.headers.get_content_type() == "text/html" and done:
            raise OSError("the server sent a web page")  # which must not replace what is saved
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            done = 0
        total = None if response.length is None else done + response.length
        bar = tqdm(
            desc=remote.name, initial=done, total=total, unit="B", unit_scale=True, disable=None
        )
        with bar, partial.open("ab" if done else "wb") as file:
            while block := response.read1(_BLOCK):
                done += len(block)
                if max(done, total or 0) > remote.max_bytes:
                    file.truncate(0)
                    raise OSError(f"the server sends more than {remote.max_bytes:,} bytes")
                file.write(block)
                bar.update(len(block))
    if total is not None and done < total:
        raise OSError(f"the download was cut short of its {total:,} bytes, so fails the checksum")


def _seconds_until(retry_after: str) -> float | None:
    """That header's value, which is a number of seconds or a date."""
    from email.utils import parsedate_to_datetime

    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class PublishedSet:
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


def locate(source: PublishedSet, root: Root) -> Path:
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


def lies_under(source: PublishedSet, root: Path) -> Path | None:
    """The set's folder or archive, if `root` is that folder or the parent of either."""
    archives = (root / remote.name for remote in source.archives)
    return _in_folder(source, root) or next(filter(Path.is_file, archives), None)


def _from_cache(source: PublishedSet) -> Path:
    home = cache_folder() / source.name
    for remote in source.files:
        download(remote, home)
    if found := _in_folder(source, home):
        return found
    present = [remote for remote in source.archives if (home / remote.name).is_file()]
    return _in_archive(source, download((present or source.archives)[0], home))


def _in_folder(source: PublishedSet, root: Path) -> Path | None:
    for folder in (*(root / name for name in source.folders), root):
        if any(path.is_file() for marker in source.markers for path in folder.glob(marker)):
            return folder
    return None


def _in_archive(source: PublishedSet, archive: Path) -> Path:
    unpacked = unpack(archive)
    for folder in (unpacked, *sorted(unpacked.iterdir())):
        if found := _in_folder(source, folder):
            return found
    raise ValueError(f"{archive} does not hold {source.name}: it has no {source.markers[0]}")


def _in_archive_under(source: PublishedSet, root: Path) -> Path | None:
    for remote in source.archives:
        if (root / remote.name).is_file():
            try:
                return _in_archive(source, root / remote.name)
            except DamagedArchive as error:
                warnings.warn(f"{error}. It fails the checksum and is ignored", stacklevel=2)
    return None

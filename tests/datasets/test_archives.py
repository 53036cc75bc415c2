import gzip
import io
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from nplayers.datasets import archives
from nplayers.datasets.archives import unpack


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(params=["a.zip", "a.tar.gz"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_an_archive_is_unpacked_again_only_when_it_changes(path):
    first = unpack(write_archive(path, {"./set/a.txt": b"one"}))
    (first / "mark").touch()
    assert (unpack(path) / "mark").exists()
    assert (first / "set/a.txt").read_bytes() == b"one"
    assert (unpack(write_archive(path, {"set/b.txt": b"two!"})) / "set/b.txt").exists()
    assert not first.exists()


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{}/escaped"])
def test_a_member_that_points_outside_is_refused(path, name, tmp_path, cache):
    write_archive(path, {"fine": b"", name.format(tmp_path): b"x"})
    with pytest.raises(ValueError, match="points outside"):
        unpack(path)
    assert not [*tmp_path.rglob("*escaped"), *cache.rglob("*escaped"), *cache.rglob("fine")]


@pytest.mark.parametrize("name", ["a/C:b", "10:30.csv", "a?.png", "a./b", "a/NUL.png", "com1"])
def test_windows_refuses_the_names_that_it_would_misread(path, name, monkeypatch):
    monkeypatch.setattr(archives, "sys", SimpleNamespace(platform="win32"))
    assert (unpack(write_archive(path, {"./a b/null.é": b""})) / "a b/null.é").exists()
    with pytest.raises(ValueError, match="Windows does not allow"):
        unpack(write_archive(path, {name: b""}))


def test_no_member_is_lost_to_one_in_another_letter_case(path):
    write_archive(path, {"a.png": b"small", "A.png": b"capital"})
    if path.with_name(path.name.upper()).exists():  # As on Windows and macOS.
        with pytest.raises(ValueError, match="another letter case"):
            unpack(path)
    else:
        assert (unpack(path) / "a.png").read_bytes() == b"small"


def test_nothing_is_written_through_a_link(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/escaped"))
    assert not (unpack(tmp_path / "a.tar") / "link").is_symlink()
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("damage", ["page", "cut", "flipped bit"])
def test_a_damaged_archive_is_refused(path, damage, rng):
    content = bytearray(write_archive(path, {"a": rng.bytes(50_000)}).read_bytes())
    content[25_000] ^= damage == "flipped bit"
    path.write_bytes({"page": b"<html>", "cut": content[:30_000]}.get(damage, content))
    with pytest.raises(ValueError, match="not a whole tar or zip"):
        unpack(path)


def test_a_tar_that_declares_a_terabyte_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("huge")
    member.size = 1 << 40
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(ValueError, match="more than 8 GiB"):
        unpack(tmp_path / "a.tar.gz")


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 2500), ("MAX_MEMBERS", 2)])
def test_limits_count_all_members(path, limit, value, monkeypatch):
    monkeypatch.setattr(archives, limit, value)
    with pytest.raises(ValueError, match="holds more than"):
        unpack(write_archive(path, dict.fromkeys("abc", bytes(1000))))

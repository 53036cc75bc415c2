import dataclasses
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from nplayers.datasets.published.download import download

CONTENT = bytes(range(256)) * 400
HALF = f"bytes={len(CONTENT) // 2}-"
UNAVAILABLE = (503, "3600")


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", (taken := []).append)
    return taken


@pytest.fixture
def remote(server):
    return server.publish("set.tar.gz", CONTENT)


def test_a_file_is_fetched_once(server, remote, tmp_path):
    with ThreadPoolExecutor(3) as threads:
        paths = list(threads.map(download, [remote] * 3, [tmp_path] * 3))
    assert [path.read_bytes() for path in paths] == [CONTENT] * 3
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("faults", "requests"),
    [
        (["redirect"], [("/set.tar.gz", None), ("/moved/set.tar.gz", None)]),
        (["cut"], [("/set.tar.gz", None), ("/set.tar.gz", HALF)]),
        (["cut", "no ranges"], [("/set.tar.gz", None), ("/set.tar.gz", HALF)]),
        (
            ["cut", "redirect"],
            [("/set.tar.gz", None), ("/set.tar.gz", HALF), ("/moved/set.tar.gz", HALF)],
        ),
    ],
)
def test_troubles_that_pass_by_themselves(server, remote, tmp_path, faults, requests):
    server.faults = list(faults)
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert server.requests == requests


def test_a_busy_server_is_asked_again_when_it_says(server, remote, tmp_path, pauses):
    soon = formatdate(time.time() + 50, usegmt=True)
    server.faults = [(429, "7"), (502,), (503, soon), (500, "later")]
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert pauses == [7, 2, pytest.approx(35, abs=15), 8]


@pytest.mark.parametrize(("status", "waited"), [(503, [1, 2, 4, 8]), (403, []), (404, [])])
def test_a_lasting_refusal_is_reported(server, remote, tmp_path, pauses, status, waited):
    server.faults = [(status,)] * 9
    with pytest.raises(OSError, match=f"HTTP {status}"):
        download(remote, tmp_path)
    assert (pauses, len(server.requests)) == (waited, len(waited) + 1)


def test_an_error_page_fails_the_checksum_and_the_next_try_recovers(server, remote, tmp_path):
    server.faults = ["page"]
    with pytest.raises(OSError, match="fail the checksum"):
        download(remote, tmp_path)
    assert not (tmp_path / remote.name).exists()
    assert download(remote, tmp_path).read_bytes() == CONTENT


@pytest.mark.parametrize("outage", [UNAVAILABLE, "page"])
def test_a_download_cut_short_resumes_at_the_next_try(server, remote, tmp_path, outage):
    server.faults = ["cut", outage]
    with pytest.raises(OSError, match="resumes from byte 51,200"):
        download(remote, tmp_path)
    assert not (tmp_path / remote.name).exists()
    assert download(remote, tmp_path).read_bytes() == CONTENT
    assert server.requests[-1][1] == HALF


@pytest.mark.parametrize("content", [b"<html>404</html>", CONTENT[:1000]], ids=["page", "cut"])
def test_a_bad_file_under_the_archives_name_is_replaced(remote, tmp_path, content):
    (tmp_path / remote.name).write_bytes(content)
    with pytest.warns(UserWarning, match="fails its checksum"):
        assert download(remote, tmp_path).read_bytes() == CONTENT


def test_a_part_that_was_complete_is_checked_and_kept(remote, tmp_path):
    (tmp_path / "set.tar.gz.part").write_bytes(CONTENT)
    assert download(remote, tmp_path).read_bytes() == CONTENT


def test_the_next_mirror_is_tried(server, remote, tmp_path):
    server.faults = [UNAVAILABLE]
    mirrored = dataclasses.replace(remote, mirrors=(server.url, server.url + "mirror/"))
    assert download(mirrored, tmp_path).read_bytes() == CONTENT
    assert server.requests[-1][0] == "/mirror/set.tar.gz"


def test_a_server_that_sends_too_much_is_cut_off(remote, tmp_path):
    with pytest.raises(OSError, match="more than 1,000 bytes"):
        download(dataclasses.replace(remote, max_bytes=1000), tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 0


def test_without_a_network_the_message_says_which_file_to_put_where(remote, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/"
        with pytest.raises(OSError) as error:
            download(dataclasses.replace(remote, mirrors=(url,)), tmp_path)
    assert f"fetch {url}set.tar.gz some other way and put it in {tmp_path}" in str(error.value)


def test_offline_nothing_is_asked_for(server, remote, tmp_path, monkeypatch):
    monkeypatch.setenv("NPLAYERS_OFFLINE", "1")
    with pytest.raises(OSError, match="NPLAYERS_OFFLINE"):
        download(remote, tmp_path)
    assert server.requests == []

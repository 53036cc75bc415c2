"""Every test has a cache of its own, and can download only from its own server on loopback."""

import hashlib
import http.server
import threading

import pytest

from nplayers.datasets.published.download import Remote


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NPLAYERS_CACHE", str(folder))
    monkeypatch.setenv("NPLAYERS_OFFLINE", "1")
    return folder


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, misbehaving for one request as each of `server.faults` says."""

    def do_GET(self):
        server, wanted = self.server, self.headers["Range"]
        server.requests.append((self.path, wanted))
        fault = server.faults.pop(0) if server.faults else None
        name = self.path.rpartition("/")[2]
        if fault == "redirect":
            return self.answer(302, b"", {"Location": f"/moved/{name}"})
        if fault == "page":
            return self.answer(200, b"<html>Down for repairs</html>", {"Content-Type": "text/html"})
        if isinstance(fault, tuple):
            return self.answer(fault[0], b"", {"Retry-After": fault[1]} if fault[1:] else {})
        if name not in server.files:
            return self.answer(404, b"")
        content, status, headers = server.files[name], 200, {}
        if wanted and fault != "no ranges":
            start = int(wanted.removeprefix("bytes=").removesuffix("-"))
            if start >= len(content):
                return self.answer(416, b"")
            headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
            content, status = content[start:], 206
        return self.answer(status, content, headers, cut=fault == "cut")

    def answer(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


class Server(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.faults, self.requests = {}, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def publish(self, name, content):
        self.files[name] = content
        checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
        return Remote(name, (self.url,), checksum, len(content))


@pytest.fixture
def server(cache, monkeypatch):
    monkeypatch.delenv("NPLAYERS_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as running:
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield running
        running.shutdown()
        thread.join()


@pytest.fixture
def write(tmp_path):
    def write(text, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write

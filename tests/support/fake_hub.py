"""The `hub` fixture: a Hub on loopback, for the real client in this process and its children."""

import hashlib
import http.server
import json
import re
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|commits)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class _Fault:
    pattern: str
    status: int
    times: float


class Hub:
    """Serves model repositories from memory.

    Attributes:
        url: What HF_ENDPOINT holds.
        cache: The client's cache, empty at first.
        downloaded: `org/name/path` of each file that was sent whole.
        ranges: `(org/name/path, start, stop)` of each part that was sent.
        honours_ranges: Set it to False for a server that answers a range with the whole file.
    """

    def __init__(self, cache, handler=None):
        self.cache = cache
        self.downloaded, self.ranges = [], []
        self.honours_ranges = True
        self._commits, self._faults, self._logs = {}, [], {}
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler or _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def add(self, repository, folder, revision="main"):
        """Commits the folder as it is now, moves `revision` there, and returns the commit."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(f"{repository} {len(self._commits)}".encode()).hexdigest()
        self._commits[repository, revision] = self._commits[repository, commit] = commit, files
        date = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        entry = {"id": commit, "date": date, "authors": [], "title": "", "message": ""}
        self._logs.setdefault((repository, revision), []).insert(0, entry)
        return commit

    def fail(self, pattern="", status=503, times=float("inf")):
        """Fails requests in which the regex finds a match, such as `GET /api/models/org/name`."""
        self._faults.append(_Fault(pattern, status, times))

    def recover(self):
        self._faults.clear()

    def stop(self):
        """Closes the port."""
        self._server.shutdown()
        self._server.server_close()

    def answer(self, method, path, span):
        """The status, headers and body for a request."""
        for fault in self._faults:
            if fault.times and re.search(fault.pattern, f"{method} {path}"):
                fault.times -= 1
                return fault.status, {}, b""
        if found := _API.fullmatch(path):
            repository, view, revision, name = found.groups("")
        elif found := _FILE.fullmatch(path):
            view, (repository, revision, name) = "file", found.groups()
        else:
            return 404, {}, b""
        revision, name = unquote(revision or "main"), unquote(name)
        if (repository, revision) not in self._commits:
            is_known = any(repository == known for known, _ in self._commits)
            return 404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}, b""
        commit, files = self._commits[repository, revision]
        headers = {"X-Repo-Commit": commit}
        log = self._logs.get((repository, revision), [])
        if view == "commits":
            return 200, headers, json.dumps(log).encode()
        if view == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(content), "oid": _etag(content)}
                for path, content in files.items()
                if not name or path.startswith(f"{name}/")
            ]
            if tree:
                return 200, headers, json.dumps(tree).encode()
        elif view != "file":
            siblings = [{"rfilename": path} for path in files]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            info |= {"lastModified": log[0]["date"]} if log else {}
            return 200, headers, json.dumps(info).encode()
        elif name in files:
            return self._file(method, f"{repository}/{name}", files[name], headers, span)
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""

    def _file(self, method, label, content, headers, span):
        headers["ETag"] = f'"{_etag(content)}"'
        if method == "HEAD":
            return 200, headers, content
        if not (span and self.honours_ranges):
            self.downloaded.append(label)
            return 200, headers, content
        first, last = span.removeprefix("bytes=").split("-")
        start, stop = int(first), min(int(last or len(content)) + 1, len(content))
        self.ranges.append((label, start, stop))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return 206, headers, content[start:stop]


def _etag(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        status, headers, body = self.server.hub.answer(self.command, path, self.headers["Range"])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    yield from serving(Hub, tmp_path_factory, monkeypatch)


def serving(kind, tmp_path_factory, monkeypatch):
    from huggingface_hub import constants, hf_api

    caches = tmp_path_factory.mktemp("hub")
    hub = kind(caches / "hub")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setenv("XDG_CACHE_HOME", str(caches))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    # This process has read the environment already.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    yield hub
    hub.stop()

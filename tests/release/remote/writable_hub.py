"""A Hub on loopback that takes commits: written from huggingface_hub's source. It has no Xet."""

import base64
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

from fake_hub import Hub

TOKEN = "hf_writes4Tests"

_API = re.compile(r"/api/models/([^/]+/[^/]+)/([\w-]+)(?:/([^/]+))?")
_LARGE = (".safetensors", ".parquet")


class WritableHub(Hub):
    """`after(method, path)` runs once a request has had its effect. True cuts the connection."""

    def __init__(self, cache):
        super().__init__(cache, _Handler)
        self.private, self.refs, self.blobs, self.writes = {}, {}, {}, []
        self.history = []  # The repository, ref and files of each commit or tag.
        self.after = lambda method, path: False
        self.ignored = ()
        self.unknown_licences = ()
        self.lock = threading.Lock()

    def files(self, repository, revision="main"):
        return self._commits[repository, revision][1]

    def commit(self, repository, files, branch="main"):
        commit = hashlib.sha1(f"{len(self.history)}".encode()).hexdigest()
        self._commits[repository, commit] = commit, files
        self._set(repository, "branches", branch, commit)
        return commit

    def _set(self, repository, kind, name, revision):
        commit, files = self._commits[repository, name] = self._commits[repository, revision]
        self.refs.setdefault(repository, {"branches": {}, "tags": {}})[kind][name] = commit
        self.history.append((repository, name, files))

    def respond(self, method, path, headers, body):
        for fault in self._faults:
            if fault.times and re.search(fault.pattern, f"{method} {path}"):
                fault.times -= 1
                return fault.status, {}, {"error": "Planted."}
        if method == "PUT":
            assert hashlib.sha256(body).hexdigest() == path.removeprefix("/blobs/")
            self.blobs[path.removeprefix("/blobs/")] = body
            return 200, {}, {}
        if headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {}, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/validate-yaml":
            card = json.loads(body)["content"]
            unknown = [each for each in self.unknown_licences if f"license: {each}\n" in card]
            errors = [{"message": '"license" must be one of [apache-2.0, mit]'} for _ in unknown]
            return 400 if errors else 200, {}, {"errors": errors, "warnings": []}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            return 200, {}, {"objects": list(map(self._batch, json.loads(body)["objects"]))}
        if (name := path.removeprefix("/api/models/")) in self.refs:
            info = json.loads(self.answer(method, path, None)[2])
            return 200, {}, info | {"private": self.private.get(name, True)}
        found = _API.fullmatch(path)
        if not found or found[2] == "revision":
            return self.answer(method, path, headers["Range"])
        repository, view, revision = found[1], found[2].replace("-", "_"), unquote(found[3] or "")
        if repository not in self.refs:
            return 404, {"X-Error-Code": "RepoNotFound"}, {}
        is_new = (view, method) == ("branch", "POST")
        if revision and not is_new and (repository, revision) not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        answer = getattr(self, f"_on_{view}")(repository, revision, body)
        return answer if isinstance(answer, tuple) else (200, {}, answer)

    def _create(self, asked):
        repository = f"{asked['organization']}/{asked['name']}"
        answer = {"url": f"{self.url}/{repository}"}
        if repository in self.refs:
            return 409, {}, answer | {"error": "You already created this model repo"}
        self.private[repository] = asked.get("visibility") == "private"
        self.commit(repository, {".gitattributes": b"*.safetensors filter=lfs"})
        return 200, {}, answer

    def _batch(self, blob):
        upload = {"upload": {"href": f"{self.url}/blobs/{blob['oid']}?signature=s3cret"}}
        return blob if blob["oid"] in self.blobs else blob | {"actions": upload}

    def _on_refs(self, repository, *_):
        return {"converts": []} | {
            kind: [{"name": n, "ref": n, "targetCommit": commit} for n, commit in refs.items()]
            for kind, refs in self.refs[repository].items()
        }

    def _on_tree(self, repository, revision, _):
        return [_entry(*each) for each in self.files(repository, revision).items()]

    def _on_paths_info(self, repository, revision, body):
        asked = [unquote(each.partition("=")[2]) for each in body.decode().split("&")]
        return [each for each in self._on_tree(repository, revision, b"") if each["path"] in asked]

    def _on_branch(self, repository, name, body):
        if not body:
            del self.refs[repository]["branches"][name], self._commits[repository, name]
        elif name in self.refs[repository]["branches"]:
            return 409, {}, {"error": "Reference already exists"}
        else:
            self._set(repository, "branches", name, json.loads(body)["startingPoint"])
        return {}

    def _on_tag(self, repository, revision, body):
        if (name := json.loads(body)["tag"]) in self.refs[repository]["tags"]:
            return 409, {}, {"error": "Tag reference exists already"}
        self._set(repository, "tags", name, revision)
        return {}

    def _on_preupload(self, repository, revision, body):
        paths = [each["path"] for each in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(_LARGE) else "regular" for path in paths}
        files = [
            {"path": p, "uploadMode": modes[p], "shouldIgnore": p in self.ignored} for p in paths
        ]
        return {"files": files}

    def _on_commit(self, repository, branch, body):
        head, files = self._commits[repository, branch]
        files = dict(files)
        for line in map(json.loads, body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", head) != head:
                return 412, {}, {"error": "A commit has happened since. Please refresh."}
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.blobs[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        commit = self.commit(repository, files, branch)
        return {"commitOid": commit, "commitUrl": f"{self.url}/{repository}/commit/{commit}"}


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content)}
    if path.endswith(_LARGE):
        digest = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
        content = f"oid sha256:{digest}".encode()
    return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with hub.lock:
            hub.writes += [path] * (self.command not in ("GET", "HEAD"))
            status, headers, body = hub.respond(self.command, path, self.headers, sent)
            if hub.after(self.command, path):
                return
        if not isinstance(body, bytes):
            headers, body = (
                headers | {"Content-Type": "application/json"},
                json.dumps(body).encode(),
            )
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass

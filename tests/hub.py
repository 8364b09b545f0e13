"""A stand-in for the Hugging Face Hub's dataset API, which listens on the loopback interface."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

NAME = "lab/pick"
TOKEN = "dummy-token"


@contextmanager
def serving(server):
    """Run a server in a thread."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def point_client_at(url, monkeypatch):
    """Make huggingface_hub talk to this server alone."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)


class Hub(ThreadingHTTPServer):
    """Serves the one dataset `NAME`. `served` lists the files downloaded since the last `push`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.served = {}, None, []
        self.refs = {}
        """The commit of each tag or pull request."""
        self.failures = []
        """The status codes with which to answer the next requests. None lets one through."""
        self.private, self.large_files, self.lock = False, {}, threading.Lock()

    def push(self, folder):
        """Make the folder's files the newest commit of the main branch, and return its hash."""
        self.served.clear()
        files = (file for file in folder.rglob("*") if file.is_file())
        return self.commit({f.relative_to(folder).as_posix(): f.read_bytes() for f in files})

    def commit(self, files):
        files = files | {".gitattributes": b"*.mp4 filter=lfs"}
        digests = sorted((name, sha1(content)) for name, content in files.items())
        self.commits[commit := sha1(repr([self.main, digests]).encode())] = files
        self.main = commit
        return commit

    def data_served(self):
        """Return the names of the downloaded files, except for metadata and Git's own files."""
        return sorted(name for name in self.served if not re.search(r"meta/|^\.git", name))


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Answers requests for the dataset's revisions, file lists and files, and takes commits."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.failures and (status := hub.failures.pop(0)):
            return self.answer({}, status)
        pattern = rf"(?:/api)?/datasets/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, path)
        if not (match and hub.main) or (hub.private and not self.has_token()):
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        what, revision, name = (part and unquote(part) for part in match.groups())
        commit = hub.main if revision in (None, "main") else hub.refs.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self.answer({}, 404, {"X-Error-Code": "RevisionNotFound"})
        below = [n for n in files if not name or f"{n}/".startswith(f"{name}/")]
        if not below:
            return self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})
        if what == "resolve":
            hub.served += [name] * (self.command == "GET")
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.answer(files[name][int(span[1]) : int(span[2]) + 1], 206)
            return self.answer(
                files[name], 200, {"ETag": sha1(files[name]), "X-Repo-Commit": commit}
            )
        if what == "tree":
            listed = ({"path": n, "size": len(files[n]), "oid": sha1(files[n])} for n in below)
            return self.answer([{"type": "file"} | file for file in listed])
        return self.answer({"id": NAME, "sha": commit, "private": hub.private})

    do_HEAD = do_GET

    def do_PUT(self):
        """Take a large file, if it has the SHA-256 that it was announced with."""
        content, announced = self.body(), self.path.rpartition("/")[2]
        if hashlib.sha256(content).hexdigest() != announced:
            return self.answer({"error": "The checksum differs."}, 400)
        self.server.large_files[announced] = content
        return self.answer({})

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.body()
        if not self.has_token():
            return self.answer({"error": "Invalid credentials in Authorization header"}, 401)
        if path == f"/api/datasets/{NAME}/commit/main":
            with hub.lock:
                return self.take_commit(*map(json.loads, body.splitlines()))
        request = json.loads(body)
        if path == "/api/repos/create":
            with hub.lock:
                if is_new := not hub.main:
                    hub.private = request.get("private") or request.get("visibility") == "private"
                    hub.commit({})
            return self.answer({"url": f"{hub.url}/datasets/{NAME}"}, 200 if is_new else 409)
        if path == f"/api/datasets/{NAME}/preupload/main":
            modes = {f["path"]: f["path"].endswith(".safetensors") for f in request["files"]}
            files = [
                {
                    "path": name,
                    "uploadMode": "lfs" if is_large else "regular",
                    "shouldIgnore": False,
                }
                for name, is_large in modes.items()
            ]
            return self.answer({"files": files})
        if path == f"/datasets/{NAME}.git/info/lfs/objects/batch":
            for file in request["objects"]:
                if file["oid"] not in hub.large_files:
                    href = f"http://{self.headers['Host']}/large/{file['oid']}"
                    file["actions"] = {"upload": {"href": href}}
            return self.answer({"objects": request["objects"]})
        return self.answer({}, 200 if path == "/api/validate-yaml" else 404)

    def take_commit(self, header, *operations):
        hub = self.server
        if header["value"].get("parentCommit", hub.main) != hub.main:
            return self.answer({"error": "A commit has happened since."}, 412)
        files = dict(hub.commits[hub.main])
        for kind, file in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "deletedFile":
                del files[file["path"]]
            elif kind == "lfsFile":
                files[file["path"]] = hub.large_files[file["oid"]]
            else:
                files[file["path"]] = base64.b64decode(file["content"])
        if (
            len(operations) > 100
            or max(Counter(n.rpartition("/")[0] for n in files).values()) > 10_000
        ):
            return self.answer({"error": "Too many files."}, 400)
        commit = hub.commit(files)
        url = f"http://{self.headers['Host']}/datasets/{NAME}/commit/{commit}"
        return self.answer({"commitOid": commit, "commitUrl": url})

    def has_token(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

"""A stand-in for the Hugging Face Hub's dataset API, which listens on the loopback interface."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support import tree

NAME = "lab/pick"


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

    def push(self, folder):
        """Make the folder's files the newest commit of the main branch, and return its hash."""
        files = tree(folder) | {".gitattributes": b"*.mp4 filter=lfs"}
        self.main = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[self.main] = files
        self.served.clear()
        return self.main

    def data_served(self):
        """Return the names of the downloaded files, except for metadata and Git's own files."""
        return sorted(name for name in self.served if not re.search(r"meta/|^\.git", name))


class Handler(BaseHTTPRequestHandler):
    """Answers requests for the dataset's revisions, file lists and files."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.failures and (status := hub.failures.pop(0)):
            return self.answer(b"{}", status, {})
        pattern = rf"(?:/api)?/datasets/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(pattern, path)):
            return self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        what, revision, name = (part and unquote(part) for part in match.groups())
        commit = hub.main if revision in (None, "main") else hub.refs.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self.answer(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if what == "resolve":
            hub.served += [name] * (self.command == "GET")
            return self.answer(files[name], 200, {"ETag": digests[name], "X-Repo-Commit": commit})
        listed = [
            {"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files
        ]
        answer = listed if what == "tree" else {"id": NAME, "sha": commit}
        return self.answer(json.dumps(answer).encode(), 200, {})

    do_HEAD = do_GET

    def answer(self, content, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

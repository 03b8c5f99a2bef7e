"""A server on the loopback address that answers huggingface_hub as the Hub does, for one repository."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

REPO = "owner/name"
HANG = "hang"
"""A fault: the server accepts the request and never answers."""


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.listings, self.downloads, self.tokens = [], [], set()
        self.fault = lambda path: None
        """Given a request's path, returns None, HANG, or a status and headers to answer with."""
        self.stopped = threading.Event()

    def push(self, folder, others=(), branch="main"):
        """Commit a folder's files, and files of junk with the names `others`. Returns the names of the former."""
        files = {f.relative_to(folder).as_posix(): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}
        self.refs[branch] = commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files | dict.fromkeys(others, b"junk")
        return set(files)

    @property
    def downloaded(self):
        return {name for _, name in self.downloads}

    def fail(self, *answers, where="/api/"):
        """Give these answers to the next requests whose path has `where` in it."""
        remaining = iter(answers)
        self.fault = lambda path: next(remaining, None) if where in path else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.tokens.add(self.headers["Authorization"])
        if (fault := hub.fault(self.path)) == HANG:
            return hub.stopped.wait()
        if fault:
            return self.answer(*fault)
        match = re.match(rf"(?:/api/models)?/{REPO}(?:/(revision|resolve|tree)/([^/?]+)/?([^?]*))?(?:\?|$)", self.path)
        if not match:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = (unquote(part or "") for part in match.groups())
        if (files := hub.commits.get(commit := hub.refs.get(revision or "main", revision))) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": _hash(data)} for path, data in files.items()
            ]
            return self.answer(200, {}, json.dumps(tree).encode())
        if kind != "resolve":
            hub.listings.append(revision)
            info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append((commit, name))
        return self.answer(
            200, {"X-Repo-Commit": commit, "ETag": f'"{_hash(name.encode() + files[name])}"'}, files[name]
        )

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()

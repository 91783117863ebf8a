"""A stand-in for the Hub on loopback. It serves folders as repositories, and fails when a test asks it to."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

from huggingface_hub import constants
from huggingface_hub.utils import _http

from mlxspec._machine import cache_folder

API = re.compile(r"/api/models/([^/]+/[^/?]+)(?:/(revision|tree)/([^/?]+))?")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def blob_id(data):
    return hashlib.sha1(data).hexdigest()


def etag(name, data):
    """The Hub keeps weights in large-file storage, where a file is known by its SHA-256."""
    return hashlib.sha256(data).hexdigest() if name.endswith(".safetensors") else blob_id(data)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}  # This maps "owner/name" or "owner/name@revision" to a folder.
        self.sent = Counter()  # This counts each repository's bytes of weights.
        self.file_bytes = 0  # This counts the bytes of all files.
        self.requests = 0
        self.downloads = []  # This has the revision and the file of each GET.
        self.ranges = True
        self.status = None  # If it is set, every request gets this status.
        self.broken_files = {}  # These files get a status of their own.
        # Each GET of weights takes the first: a status, "cut" to hang up halfway, or "stall" to wait there.
        self.faults = []
        self.counting = threading.Lock()

    def commit(self, folder):
        """Any change to a folder is a new commit."""
        return blob_id(json.dumps({name: blob_id(data) for name, data in contents(folder).items()}).encode())

    def find(self, repo, revision):
        for name, folder in self.repos.items():
            known_repo, _, known_revision = name.partition("@")
            if known_repo == repo and revision in (known_revision or "main", self.commit(folder)):
                return folder
        return None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.status:
            return self.answer(hub.status, X_Error_Message="Invalid credentials in Authorization header")
        if api := API.match(self.path):
            repo, route, revision = api.groups()
        elif file := FILE.match(self.path):
            repo, revision, name = file.groups()
        else:
            return self.answer(404)
        if repo not in hub.repos:
            return self.answer(401, X_Error_Code="RepoNotFound")
        folder = hub.find(repo, unquote(revision or "main"))
        if folder is None:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if api:
            return self.describe(repo, folder, route)
        return self.send_file(repo, folder, revision, unquote(name))

    do_HEAD = do_GET

    def describe(self, repo, folder, route):
        files = contents(folder)
        if route == "tree":
            reply = [{"type": "file", "path": name, "size": len(x), "oid": blob_id(x)} for name, x in files.items()]
        else:
            reply = {"id": repo, "sha": self.server.commit(folder), "siblings": [{"rfilename": name} for name in files]}
        self.answer(200, json.dumps(reply).encode())

    def send_file(self, repo, folder, revision, name):
        hub = self.server
        commit = hub.commit(folder)
        if name in hub.broken_files:
            return self.answer(hub.broken_files[name])
        if not (folder / name).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        data = (folder / name).read_bytes()
        span = re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if hub.ranges else None
        body = data[int(span[1]) : int(span[2]) + 1] if span else data
        headers = {"ETag": f'"{etag(name, data)}"', "X_Repo_Commit": commit, "Content_Length": len(body)}
        is_weights = name.endswith(".safetensors")
        fault = hub.faults.pop(0) if is_weights and self.command == "GET" and hub.faults else None
        if fault in ("cut", "stall"):
            body = body[: (len(body) + 1) // 2]
        elif fault:
            return self.answer(fault)
        if self.command == "GET":
            hub.downloads.append((revision, name))
            with hub.counting:
                hub.file_bytes += len(body)
                if is_weights:
                    hub.sent[repo] += len(body)
        self.answer(206 if span else 200, body, **headers)
        if fault == "stall":
            with suppress(OSError):
                self.rfile.read()  # This returns when the client has gone.
        return None


def hide_models(monkeypatch, folder):
    """Moves the Hub's cache, our models and heads, and LM Studio's home under `folder`."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub-cache"))
    for module in ("_heads.mtp_files", "_checkpoint.inventory"):
        monkeypatch.setattr(f"mlxspec.{module}.cache_folder", lambda: folder / "our-cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder().parent))  # The CPU kernels must not be compiled again.
    monkeypatch.setenv("HOME", str(folder / "home"))


@contextmanager
def serving(monkeypatch, folder):
    """Points this process's Hub client at a new stand-in, with its cache and ours under `folder`."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        address = server.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        hide_models(monkeypatch, folder)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))  # Retries do not wait.
        try:
            yield server
        finally:
            server.shutdown()

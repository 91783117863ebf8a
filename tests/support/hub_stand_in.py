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
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag(name, data):
    """The Hub keeps weights in large-file storage, where a file is known by its SHA-256."""
    return hashlib.sha256(data).hexdigest() if name.endswith(".safetensors") else blob_id(data)


def tree_entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": blob_id(data)}
    if name.endswith(".safetensors"):
        pointer = f"oid sha256:{etag(name, data)}".encode()
        entry |= {"oid": blob_id(pointer), "lfs": {"oid": etag(name, data), "size": len(data), "pointerSize": 130}}
    return entry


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
        # Each GET of a faulty file takes the first: a status, "cut" to hang up halfway, "stall" to wait there, "empty"
        # to hang up after the headers, "damaged" for a wrong last byte, or "early" or "late" for another range.
        self.faults = []
        self.faulty_files = ".safetensors"
        self.sends_on_to = None  # If it is set, requests for files are redirected to this address.
        self.tokens = set()  # This has the Authorization header of each GET of a file.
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
        if hub.sends_on_to and FILE.match(self.path):
            return self.redirect(*FILE.match(self.path).groups())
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

    def redirect(self, repo, revision, name):
        folder = self.server.repos[repo]
        data = (folder / name).read_bytes()
        known = {"X_Linked_Etag": etag(name, data), "X_Linked_Size": len(data), "X_Repo_Commit": revision}
        self.answer(302, Location=self.server.sends_on_to + self.path, **known)

    def describe(self, repo, folder, route):
        files = contents(folder)
        if route == "tree":
            reply = [tree_entry(name, data) for name, data in files.items()]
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
        fault = hub.faults.pop(0) if name.endswith(hub.faulty_files) and self.command == "GET" and hub.faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        first, last = (int(span[1]), int(span[2])) if span else (0, len(data) - 1)
        first = max(0, first + {"early": -3, "late": 3}.get(fault, 0))
        body = data[first : last + 1]
        headers = {"ETag": f'"{etag(name, data)}"', "X_Repo_Commit": commit, "Content_Length": len(body)}
        if span:
            headers["Content_Range"] = f"bytes {first}-{last}/{len(data)}"
        if fault in ("cut", "stall"):
            body = body[: (len(body) + 1) // 2]
        elif fault == "empty":
            body = b""
        elif fault == "damaged":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if self.command == "GET":
            hub.tokens.add(self.headers.get("Authorization"))
            hub.downloads.append((revision, name))
            with hub.counting:
                hub.file_bytes += len(body)
                if name.endswith(".safetensors"):
                    hub.sent[repo] += len(body)
        self.answer(206 if span else 200, body, **headers)
        if fault == "stall":
            with suppress(OSError):
                self.rfile.read()  # This returns when the client has gone.
        return None


def hide_models(monkeypatch, folder):
    """Moves the Hub's cache, our models and heads, and LM Studio's home under `folder`."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub-cache"))
    monkeypatch.setattr("mlxspec._resolve.inventory.cache_folder", lambda: folder / "our-cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder().parent))  # The CPU kernels must not be compiled again.
    monkeypatch.setenv("HOME", str(folder / "home"))


@contextmanager
def running():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        server.address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving(monkeypatch, folder):
    """Points this process's Hub client at a new stand-in, with its cache and ours under `folder`."""
    with running() as server:
        address = server.address
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        hide_models(monkeypatch, folder)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))  # Retries do not wait.
        monkeypatch.setattr("mlxspec._resolve.transfer.RETRY_SECONDS", 0)
        yield server

"""A stand-in for the Hugging Face hub on 127.0.0.1, which serves the folders OWNER/NAME below a root."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_FILE = re.compile(r"/((?:spaces/|datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_LISTING = re.compile(r"/api/(?:models/)?(.+)/revision/([^/]+)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path)))
        if hub.refusal:
            return self._refuse(*hub.refusal)
        match = _FILE.fullmatch(path) or (not hub.is_mirror and _LISTING.fullmatch(path))
        if not match or not (hub.root / match[1]).is_dir():
            return self._refuse(404, "RepoNotFound")
        # A branch other than main is the folder OWNER/NAME@BRANCH.
        folder = hub.root / (match[1] if match[2] == "main" else f"{match[1]}@{match[2]}")
        if not folder.is_dir():
            return self._refuse(404, "RevisionNotFound")
        commit = {"X-Repo-Commit": hashlib.sha1(match[2].encode()).hexdigest()}
        if match.re is _LISTING:
            names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            listing = {"id": match[1], "siblings": [{"rfilename": name} for name in names]}
            return self._answer(200, {}, json.dumps(listing).encode())
        if not (file := folder / unquote(match[3])).is_file():
            return self._refuse(404, "EntryNotFound", commit)
        content = file.read_bytes()
        return self._answer(200, commit | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def _refuse(self, status, code, headers=()):
        self._answer(status, {} if self.server.is_mirror else {"X-Error-Code": code, **dict(headers)})

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """As a mirror it lists no files, and answers whatever it lacks with a bare 404."""

    def __init__(self, root, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.cache, self.is_mirror, self.refusal, self.requests = root, cache, False, None, []
        self.address = f"http://127.0.0.1:{self.server_port}"
        # Gives another process this hub, and caches that are empty.
        self.environment = {
            "HF_ENDPOINT": self.address,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "CONVOLT_CACHE_DIR": str(cache / "convolt"),
            "no_proxy": "127.0.0.1",
        }

    def folder(self, name):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def downloads(self):
        files = (_FILE.fullmatch(path) for method, path in self.requests if method == "GET")
        return sorted(file[3] for file in files if file)

    def serve_this_process(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", self.environment["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@contextmanager
def serving(root, cache):
    with Hub(root, cache) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()

"""A Hub on loopback, which serves folders as the commits of models."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.commits, self.mains, self.gated, self.served = {}, {}, set(), []

    def push(self, repository, folder):
        """Make `folder` the model's main branch, and return the commit."""
        commit = hashlib.sha1(f"{repository}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self.mains[repository.lower()] = commit
        return commit

    def answer(self, path):
        """The status, headers and body."""
        parts = unquote(path).removeprefix("/api/models").strip("/").split("/")
        repository, (action, revision, *name) = "/".join(parts[:2]).lower(), parts[2:] or ["revision", "main"]
        if repository not in self.mains:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if (commit := self.mains[repository] if revision == "main" else revision) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "revision":
            listed = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": repository, "sha": commit, "siblings": listed}).encode()
        if action == "tree":
            listed = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
            return 200, {}, json.dumps(listed).encode()
        if repository in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (name := "/".join(name)) not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name]


@contextmanager
def serving(monkeypatch, cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.answer(urlsplit(self.path).path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            hub.served.append(self.path)
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()

"""A Hugging Face Hub on loopback, with one repository."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME = "org/model"


def _commit(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(unquote(path))
        if hub.is_silent:
            hub.closing.wait()
            return None
        action, revision, *name = [*path.partition(NAME)[2].split("/")[1:], "", ""]
        commits = {_commit(folder): folder for folder in hub.revisions.values()}
        folder = (hub.revisions | commits).get(unquote(revision) or "main")
        if folder is None:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        headers = {"X-Repo-Commit": _commit(folder)}
        if action == "resolve" and name[0] in files:
            return self._send(200, files[name[0]], headers | {"ETag": f'"{tags[name[0]]}"'})
        if action == "tree" and not name[0]:
            entries = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files
            ]
            return self._send(200, json.dumps(entries).encode())
        if action in ("", "revision"):
            info = {
                "id": NAME,
                "sha": _commit(folder),
                "siblings": [{"rfilename": n} for n in files],
            }
            return self._send(200, json.dumps(info).encode())
        return self._send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_hub(revisions):
    """`revisions` maps a branch to a folder. The server notes each path in `asked`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.revisions, hub.asked, hub.is_silent = revisions, [], False
        hub.closing, hub.url = threading.Event(), f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()

"""gs://, az:// and hf://. The hub is a small server on loopback, read by the real huggingface_hub."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import unickpt
from tests.support.files import files_in
from tests.support.paths import sample
from unickpt.storage.objects.store import Denied

SAVED = sample("ds0.20-zero2-bf16-dp3-frozen-tied")
FILES = files_in(SAVED)


class Cloud(MemoryFileSystem):
    cachable, failure = False, None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])

    def cat_file(self, path, *, start, end):
        if self.failure:
            raise self.failure
        return super().cat_file(path, start=start, end=end)


@pytest.fixture(params=["gs", "az"])
def url(request, monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, request.param, Cloud)
    monkeypatch.setattr("unickpt.storage.by_fsspec._REQUEST_BYTES", 5000)
    fsspec.filesystem("memory").pipe({f"/bucket/run/{name}": data for name, data in FILES.items()})
    yield f"{request.param}://bucket/run"
    fsspec.filesystem("memory").rm("/bucket", recursive=True)


def test_it_is_read_and_not_written(url, tmp_path):
    assert unickpt.diff(SAVED, unickpt.convert(url, tmp_path / "out")).same and unickpt.verify(url).ok
    with pytest.raises(unickpt.OutputError, match="is only read"):
        unickpt.convert(url)
    with pytest.raises(unickpt.CheckpointNotFoundError, match="does not exist"):
        unickpt.open(f"{url}/typo")


def test_a_failure_is_no_damage_and_shows_no_token(url, monkeypatch):
    monkeypatch.setattr(Cloud, "failure", OSError("Forbidden: https://store.invalid/run?sig=dummy-token"))
    with pytest.raises(unickpt.StorageError, match="Forbidden") as raised:
        unickpt.verify(url)
    assert "dummy-token" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "is_denial"),
    [("401 Client Error", True), ("No access, 403", True), ("run/step-401 timed out", False), ("byte 4030", False)],
)
def test_only_a_status_makes_a_failure_a_denial(text, is_denial, url, monkeypatch):
    """What is denied beside a checkpoint counts as absent."""
    monkeypatch.setattr(Cloud, "failure", OSError(text))
    with pytest.raises(unickpt.StorageError) as raised:
        unickpt.open(url)
    assert isinstance(raised.value, Denied) == is_denial


class Hub(BaseHTTPRequestHandler):
    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def entries(self, is_wanted):
        found = {
            name: {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in FILES.items()
        }
        found |= {folder: {"type": "directory", "oid": "0"} for name in FILES if (folder := os.path.dirname(name))}
        return [entry | {"path": name} for name, entry in found.items() if is_wanted(name)]

    def do_POST(self):
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.answer(self.entries(paths.__contains__))

    def do_GET(self):
        path, query = unquote(urlsplit(self.path).path), urlsplit(self.path).query.lower()
        if match := re.fullmatch("/team/run/resolve/main/(.*)", path):
            first, last = map(int, re.findall(r"\d+", self.headers.get("Range", "0-999999999")))
            self.answer(FILES[match[1]][first : last + 1], 206)
        elif match := re.fullmatch("/api/models/team/run/tree/main/?(.*)", path):
            is_inside = str.startswith if "recursive=true" in query else lambda name, top: os.path.dirname(name) == top
            found = self.entries(lambda name: name != match[1] and is_inside(name, match[1]))
            self.answer(found, 200 if found else 404, X_Error_Code="EntryNotFound")
        elif re.fullmatch("/api/models/team/run(/revision/main)?", path):
            self.answer({"id": "team/run", "sha": "0" * 40})
        else:
            self.answer({}, 404, X_Error_Code="RepoNotFound")

    def log_message(self, *_):
        pass


def test_the_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_TOKEN": "dummy"}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}

        def run(*argv):
            command = [sys.executable, "-m", "unickpt", *argv]
            done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
            return done.stdout + done.stderr

        assert "Same: " in run("diff", SAVED, "hf://team/run")
        assert "does not exist" in run("inspect", "hf://team/typo")
        hub.shutdown()

"""Small servers on loopback, with as much of Azure's, Google's and the hub's protocols as reading takes."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@contextmanager
def serving(handler):
    """Its `files` are in the bucket `box`, or the repository `team/box`. `refuse` may give a request a status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.files, server.refuse, server.url = {}, lambda path: None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Cloud(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body), "Connection": "close"}).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        url = urlsplit(self.path)
        if status := self.server.refuse(unquote(self.path)):
            self.answer(status, {"error": {"code": status, "message": "https://store.invalid/run?sig=dummy-token"}})
        else:
            self.serve(unquote(url.path), {key: values[0] for key, values in parse_qs(url.query).items()})

    do_HEAD = do_POST = do_GET

    def version(self, name):
        return hashlib.sha1(self.server.files[name]).hexdigest()

    def send_file(self, name, **headers):
        data = self.server.files[name]
        if wanted := self.headers.get("x-ms-range") or self.headers.get("Range"):
            first, last = (min(int(number), len(data) - 1) for number in re.findall("[0-9]+", wanted))
            self.answer(206, data[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(data)}", **headers)
        else:
            self.answer(200, data, **headers)

    def under(self, prefix, is_shallow):
        """The files and the folders."""
        names = sorted(name for name in self.server.files if name.startswith(prefix))
        deeper = [name for name in names if is_shallow and "/" in name[len(prefix) :]]
        folders = {name[: name.index("/", len(prefix)) + 1] for name in deeper}
        return [name for name in names if name not in deeper], sorted(folders)


class Azure(_Cloud):
    def serve(self, path, query):
        container, _, name = path.removeprefix("/account/").partition("/")
        if container != "box":
            self.answer(404, x_ms_error_code="ContainerNotFound")
        elif query.get("comp") == "list":
            self.answer(200, self.listing(query.get("prefix", ""), query.get("delimiter", "")).encode())
        elif not name:
            self.answer(200, ETag='"0"', Last_Modified=DATE)
        elif name in self.server.files:
            self.send_file(name, ETag=f'"{self.version(name)}"', Last_Modified=DATE, x_ms_blob_type="BlockBlob")
        else:
            self.answer(404, x_ms_error_code="BlobNotFound")

    def answer(self, status, body=b"", **headers):
        super().answer(status, body, Content_Type="application/xml", **headers)

    def listing(self, prefix, delimiter):
        files, folders = self.under(prefix, bool(delimiter))
        items = [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders] + [
            f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified><Etag>{self.version(name)}"
            f"</Etag><Content-Length>{len(self.server.files[name])}</Content-Length><BlobType>BlockBlob</BlobType>"
            "</Properties><Metadata/></Blob>"
            for name in files
        ]
        return (
            f'<EnumerationResults ServiceEndpoint="x" ContainerName="box"><Prefix>{prefix}</Prefix>'
            f"<Delimiter>{delimiter}</Delimiter><Blobs>{''.join(items)}</Blobs><NextMarker/></EnumerationResults>"
        )


class Google(_Cloud):
    def serve(self, path, query):
        match = re.fullmatch("(?:/download)?/storage/v1/b/box(/o)?/?(.*)", path)
        if not match or (match[2] and match[2] not in self.server.files):
            self.answer(404, {})
        elif not match[1]:
            self.answer(200, {"name": "box"})
        elif not match[2]:
            files, folders = self.under(query.get("prefix", ""), "delimiter" in query)
            self.answer(200, {"kind": "storage#objects", "items": [*map(self.item, files)], "prefixes": folders})
        elif query.get("alt") == "media":
            self.send_file(match[2])
        else:
            self.answer(200, self.item(match[2]))

    def item(self, name):
        size, generation = len(self.server.files[name]), int(self.version(name)[:8], 16)
        return {"bucket": "box", "name": name, "size": str(size), "generation": str(generation)}


class Hub(_Cloud):
    """Its repository is private, and it does not tell a stranger so."""

    def serve(self, path, query):
        request = "(?:/(revision|tree|resolve|paths-info)/(refs/pr/1|[^/]+)/?(.*))?"
        match = re.fullmatch(f"(?:/api)?(?:/models|/datasets)?/team/box{request}", path)
        if not match or self.headers.get("Authorization") != "Bearer dummy":
            self.answer(401, {}, X_Error_Code="RepoNotFound")
        elif match[2] not in (None, "main", "refs/pr/1"):
            self.answer(404, {}, X_Error_Code="RevisionNotFound")
        elif match[1] == "resolve":
            self.send_file(match[3])
        elif match[1] == "paths-info":
            (name,) = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.answer(200, [entry for entry in self.tree(os.path.dirname(name), False) if entry["path"] == name])
        elif match[1] != "tree":
            self.answer(200, {"id": "team/box", "sha": "0" * 40})
        elif (found := self.tree(match[3], query.get("recursive", "").lower() == "true")) or not match[3]:
            self.answer(200, found)
        else:
            self.answer(404, {}, X_Error_Code="EntryNotFound")

    def tree(self, folder, is_deep):
        files, folders = self.under(f"{folder}/".lstrip("/"), not is_deep)
        folders = {*folders, *(f"{os.path.dirname(name)}/" for name in files if os.path.dirname(name) != folder)}
        return [{"type": "directory", "oid": "0", "path": name[:-1]} for name in folders] + [
            {"type": "file", "size": len(self.server.files[name]), "oid": self.version(name), "path": name}
            for name in files
        ]

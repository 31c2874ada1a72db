"""An S3 server in memory that accepts every write, whatever its condition says."""

import contextlib
import hashlib
import http.server
import re
import threading
from urllib.parse import urlsplit

from harness import ports


class LenientStore(contextlib.AbstractContextManager):
    """It checks no signature, and lists nothing. `objects` is keyed by `/BUCKET/KEY`."""

    def __init__(self) -> None:
        self.objects: dict[str, bytes] = {}
        self._server = http.server.ThreadingHTTPServer((ports.HOST, 0), _Handler)
        self._server.objects = self.objects
        self.endpoint = f"http://{ports.HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def __exit__(self, *_) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if "list-type=" in self.path:
            self._respond(200, b"<ListBucketResult></ListBucketResult>")
        elif (contents := self.server.objects.get(self.path)) is None:
            self._respond(404, b"<Error><Code>NoSuchKey</Code></Error>")
        else:
            self._respond(200, contents, contents)

    def do_PUT(self) -> None:
        self.server.objects[self.path] = contents = self._body()
        self._respond(200, b"", contents)

    def do_POST(self) -> None:
        """Deletes objects."""
        bucket = urlsplit(self.path).path.rstrip("/")
        keys = re.findall(r"<Key>(.*?)</Key>", self._body().decode())
        for key in keys:
            self.server.objects.pop(f"{bucket}/{key}", None)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        self._respond(200, f"<DeleteResult>{deleted}</DeleteResult>".encode())

    def log_message(self, *_) -> None:
        """Logs nothing."""

    def _body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _respond(self, status: int, body: bytes, contents: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(contents).hexdigest()}"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        self.wfile.write(body)

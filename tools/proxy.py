"""Makes a server on loopback far and unreliable, and counts what passes."""

import http.client
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from typing import Any, NamedTuple
from urllib.parse import urlsplit

_BLOCK_BYTES = 256 << 10


class Request(NamedTuple):
    method: str
    path: str
    headers: Any


Refusal = tuple[int, str]  # a status, and S3's code


class Proxy(ThreadingHTTPServer):
    """`fail` and `cut` are shares of the requests. `intercept` sees each first, and may refuse it."""

    request_queue_size = 256

    def __init__(self, endpoint: str, latency: float = 0, bandwidth: float = float("inf")) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.port = f"http://127.0.0.1:{self.server_port}", urlsplit(endpoint).port
        self.latency, self.bandwidth, self.fail, self.cut = latency, bandwidth, 0.0, 0.0
        self.intercept: Callable[[Request], Refusal | None] = lambda request: None
        self._in_flight = 0
        self.requests: list[Request] = []
        self.counts: Counter[str] = Counter()  # bytes "down" and "up", and the faults
        self.dice, self.lock = Random(1), threading.Condition()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A client that hangs up is no news."""

    def reset(self) -> None:
        self.requests.clear()
        self.counts.clear()

    def settle(self) -> None:
        """Waits until the server has answered all that was let through. It finishes a killed client's requests."""
        with self.lock:
            self.lock.wait_for(lambda: not self._in_flight)

    @contextmanager
    def relaying(self) -> Iterator[None]:
        with self.lock:
            self._in_flight += 1
        try:
            yield
        finally:
            with self.lock:
                self._in_flight -= 1
                self.lock.notify_all()

    def count(self, what: str, amount: int = 1) -> None:
        with self.lock:
            self.counts[what] += amount


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Proxy

    def setup(self) -> None:
        super().setup()
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.port)

    def finish(self) -> None:
        self._upstream.close()
        super().finish()

    def log_message(self, *_: Any) -> None:
        return

    def _relay(self) -> None:
        proxy, request = self.server, Request(self.command, self.path, self.headers)
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(request)
        proxy.count("up", size)
        time.sleep(proxy.latency + size / proxy.bandwidth)
        roll = proxy.dice.random()
        if len(body) < size:
            self.close_connection = True
        elif refusal := proxy.intercept(request) or (roll < proxy.fail and (503, "SlowDown")):
            proxy.count("refused")
            self._refuse(*refusal)
        else:
            headers = {key: value for key, value in self.headers.items() if key.lower() != "expect"}
            self._upstream.request(self.command, self.path, body or None, headers)
            self._pass_on(self._upstream.getresponse(), is_cut=roll >= 1 - proxy.cut)

    def do_GET(self) -> None:
        with self.server.relaying():
            self._relay()

    do_PUT = do_POST = do_HEAD = do_DELETE = do_GET

    def _refuse(self, status: int, code: str) -> None:
        text = f"<Error><Code>{code}</Code></Error>".encode() * (self.command != "HEAD")
        self.wfile.write(f"HTTP/1.1 {status} {code}\r\nContent-Length: {len(text)}\r\n\r\n".encode() + text)

    def _pass_on(self, answer: http.client.HTTPResponse, is_cut: bool) -> None:
        """A cut comes after the server has done its work: in the middle of a download, or before any other answer."""
        self.close_connection |= is_cut
        self.server.count("cut", is_cut)
        if is_cut and self.command != "GET":
            return
        whole = answer.read() if answer.chunked else b""
        left = len(whole) or answer.length or 0
        self.send_response_only(answer.status)
        for key, value in answer.getheaders():
            self.send_header(*(("Content-Length", str(left)) if key == "Transfer-Encoding" else (key, value)))
        self.end_headers()
        left, due = left // (1 + is_cut), time.monotonic()
        while left and (block := whole[:left] or answer.read(min(left, _BLOCK_BYTES))):
            left, due = left - len(block), due + len(block) / self.server.bandwidth
            self.server.count("down", len(block))
            time.sleep(max(due - time.monotonic(), 0))
            self.wfile.write(block)
        if not is_cut:
            answer.read()

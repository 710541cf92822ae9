"""A proxy on loopback, through which a test sees and spoils a daemon's answers."""

import contextlib
import http.client
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal


@dataclass
class Exchange:
    """A request, and the answer that is about to be sent."""

    method: str
    target: str
    request_headers: dict[str, str]
    status: int
    headers: dict[str, str]
    body: bytes
    cut_at: int | None = None  # how much of the body to send before `cut`
    cut: Literal["close", "reset", "stall"] = "close"

    @property
    def is_binary(self) -> bool:
        return "Accept-Ranges" in self.headers

    def replace(self, status: int, body: bytes, **headers: str) -> None:
        self.status, self.body = status, body
        self.headers = {"Content-Length": str(len(body))}
        self.headers |= {name.replace("_", "-"): value for name, value in headers.items()}


class Proxy(ThreadingHTTPServer):
    """`meddle` is called for each exchange, one at a time. It and `port` may be changed."""

    def __init__(self, port: int, meddle: Callable[[Exchange], object] = lambda _: None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.meddle = port, meddle
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges: list[Exchange] = []
        self.lock, self.stopping = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self) -> None:
        self.stopping.set()
        self.shutdown()
        super().server_close()

    @property
    def binary_bytes(self) -> int:
        """Of the bodies of tensors, batches, exports and files."""
        return sum(len(e.body[: e.cut_at]) for e in self.exchanges if e.is_binary)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def _forward(self) -> Exchange:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = dict(self.headers)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as up:
            up.request(self.command, self.path, body or None, asked)
            got = up.getresponse()
            return Exchange(
                self.command, self.path, asked, got.status, dict(got.headers), got.read()
            )

    def do_GET(self) -> None:
        exchange = self._forward()
        with self.server.lock:
            self.server.meddle(exchange)
            self.server.exchanges.append(exchange)
        self.send_response_only(exchange.status)
        for header in exchange.headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(exchange.body[: exchange.cut_at])
        if exchange.cut_at is None or exchange.cut_at >= len(exchange.body):
            return
        self.close_connection = True
        if exchange.cut == "stall":
            self.server.stopping.wait()
        elif exchange.cut == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()

    do_POST = do_HEAD = do_GET

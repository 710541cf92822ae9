"""nginx, the peer, and the clients that load it and tensord alike. All of it stays on loopback."""

import contextlib
import http.client
import os
import re
import shutil
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from support.daemon import wait_until

NGINX_CONFIG = """
daemon off; worker_processes {workers}; pid {scratch}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; sendfile on; tcp_nopush {nopush}; keepalive_requests 100000000;
    {temp_paths}
    server {{ listen 127.0.0.1:{port} {tls}; root {root}; }}
}}
"""


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx(
    root: Path, scratch: Path, certificate: tuple[Path, Path] | None = None, corks: bool = True
) -> Iterator[int]:
    """Serves `root` with sendfile and a worker for each core; yields the port. `corks` is
    tcp_nopush, which slows large bodies on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    tls = "ssl; ssl_protocols TLSv1.3; ssl_certificate {}; ssl_certificate_key {}"
    config = scratch / "nginx.conf"
    config.write_text(
        NGINX_CONFIG.format(
            workers=len(os.sched_getaffinity(0)),
            temp_paths=" ".join(f"{kind}_temp_path {scratch}/{kind};" for kind in kinds),
            scratch=scratch,
            port=port,
            nopush="on" if corks else "off",
            root=root,
            tls=tls.format(*certificate) if certificate else "",
        )
    )
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen([program, "-c", str(config), "-p", str(scratch)]) as process:
        try:
            wait_until(lambda: _accepts(port))
            yield port
        finally:
            process.terminate()


def _connect(port: int, tls: ssl.SSLContext | None) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port))  # with a timeout, Python would poll
    return tls.wrap_socket(connection, server_hostname="127.0.0.1") if tls else connection


def bytes_per_second(
    port: int,
    target: str,
    size: int,
    seconds: float,
    first: int = -1,
    tls: ssl.SSLContext | None = None,
) -> float:
    """Fetches again and again, at least once, over one connection into one 256 KiB buffer.

    With `first`, it asks for `size` bytes from there on.
    """
    wanted = f"Range: bytes={first}-{first + size - 1}\r\n" if first >= 0 else ""
    buffer = bytearray(256 * 1024)
    total, start = 0, time.perf_counter()
    with _connect(port, tls) as connection:
        while not total or time.perf_counter() - start < seconds:
            connection.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n{wanted}\r\n".encode())
            head, _, body = connection.recv(4096).partition(b"\r\n\r\n")
            if (
                not head.startswith(b"HTTP/1.1 20")
                or f"Content-Length: {size}".encode() not in head
            ):
                raise RuntimeError(f"{target}: {head + body!r}")
            left = size - len(body)
            while left:
                got = connection.recv_into(buffer, min(left, len(buffer)))
                if not got:
                    raise RuntimeError(f"{target} ended {left} bytes short")
                left -= got
            total += size
    return total / (time.perf_counter() - start)


RANDOM_RANGES = """
local requests, at = {{}}, 0
init = function()
    for i = 1, 4096 do
        local first = math.random(0, {count} - 1) * {length}
        local range = "bytes=" .. first .. "-" .. (first + {length} - 1)
        requests[i] = wrk.format(nil, nil, {{Range = range}})
    end
end
request = function() at = at % #requests + 1 return requests[at] end
"""


def ranges_per_second(
    port: int, target: str, size: int, length: int, connections: int, scratch: Path
) -> float:
    """One second of random aligned Range requests from one wrk thread."""
    script = scratch / "ranges.lua"
    script.write_text(RANDOM_RANGES.format(count=size // length, length=length))
    url = f"http://127.0.0.1:{port}{target}"
    command = ["wrk", "-t1", f"-c{connections}", "-d1s", "-s", str(script), url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rate = re.search(r"Requests/sec:\s*([\d.]+)", report)
    if not rate or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(report)
    return float(rate[1])


@contextlib.contextmanager
def downloads(port: int, target: str, connections: int, seconds: int) -> Iterator[None]:
    """Keeps that many downloads going, for `seconds` at most."""
    command = [
        "wrk",
        "-t1",
        f"-c{connections}",
        f"-d{seconds}s",
        f"http://127.0.0.1:{port}{target}",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
            if process.poll() is not None:
                raise RuntimeError("the load ended before the measurement")
        finally:
            process.terminate()


def latency_p99(port: int, target: str, count: int) -> float:
    """In seconds, over one connection, with a pause after each request."""
    times = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for _ in range(count):
            start = time.perf_counter()
            connection.request("GET", target)
            answer = connection.getresponse()
            if not answer.read() or answer.status != 200:
                raise RuntimeError(f"{target}: {answer.status}")
            times.append(time.perf_counter() - start)
            time.sleep(0.001)
    return sorted(times)[count * 99 // 100]

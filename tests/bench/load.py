"""nginx, the peer, and the clients that load it and tensord alike. All of it stays on loopback."""

import contextlib
import functools
import http.client
import re
import shutil
import socket
import ssl
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.report import CORES, fastest
from support.daemon import Daemon, stat_fields, wait_until

NGINX_CONFIG = """
daemon off; worker_processes {workers}; pid {scratch}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 100000000; root {root};
    {temp_paths}
    {tls}
    {servers}
}}
"""
# Each is a server of its own, with these options of `listen` and these directives.
CACHED = "open_file_cache max=64;"
NGINX_SETTINGS = {
    "sendfile": ("", "sendfile on;"),
    "sendfile, tcp_nopush": ("", "sendfile on; tcp_nopush on;"),
    "sendfile, tuned": ("reuseport", f"sendfile on; sendfile_max_chunk 0; {CACHED}"),
    "sendfile, tcp_nopush, tuned": (
        "reuseport",
        f"sendfile on; tcp_nopush on; sendfile_max_chunk 0; {CACHED}",
    ),
    "copying, tuned": ("reuseport", f"output_buffers 1 512k; {CACHED}"),
}


@dataclass
class Nginx:
    pid: int
    ports: dict[str, int]  # by the name of the settings

    def fastest(self, rate: Callable[[int], float], tries: int = 3) -> tuple[str, int]:
        """The settings that do best at some work, and their port. `rate` is given each port."""
        name = fastest(self.ports, lambda name: rate(self.ports[name]), tries)
        return name, self.ports[name]

    @functools.cached_property
    def workers(self) -> list[int]:
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it has ended
                if int(stat_fields(process)[1]) == self.pid:
                    found.append(int(process.name))
        return found

    def cpu_seconds(self) -> float:
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.workers)


class Meter:
    """Each call measures a rate, and notes the server's CPU time for each unit of that work."""

    def __init__(self, server: Daemon | Nginx, rate: Callable[[], float]) -> None:
        self._server, self._rate = server, rate
        self._costs: list[float] = []

    def __call__(self) -> float:
        before, start = self._server.cpu_seconds(), time.perf_counter()
        rate = self._rate()
        work = rate * (time.perf_counter() - start)
        self._costs.append((self._server.cpu_seconds() - before) / work)
        return rate

    @property
    def cpu_seconds(self) -> float:
        return statistics.median(self._costs)


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx(
    root: Path, scratch: Path, certificate: tuple[Path, Path] | None = None
) -> Iterator[Nginx]:
    """Serves `root` with a worker for each core, on a port for each of NGINX_SETTINGS."""
    with contextlib.ExitStack() as spares:
        ports = {
            name: spares.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in NGINX_SETTINGS
        }
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    tls = "ssl_protocols TLSv1.3; ssl_certificate {}; ssl_certificate_key {};"
    protocol = "ssl" if certificate else ""
    servers = (
        f"server {{ listen 127.0.0.1:{ports[name]} {protocol} {options}; {directives} }}"
        for name, (options, directives) in NGINX_SETTINGS.items()
    )
    config = scratch / "nginx.conf"
    config.write_text(
        NGINX_CONFIG.format(
            workers=CORES,
            temp_paths=" ".join(f"{kind}_temp_path {scratch}/{kind};" for kind in kinds),
            scratch=scratch,
            root=root,
            tls=tls.format(*certificate) if certificate else "",
            servers="\n".join(servers),
        )
    )
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen([program, "-c", str(config), "-p", str(scratch)]) as process:
        try:
            wait_until(lambda: all(map(_accepts, ports.values())))
            yield Nginx(process.pid, ports)
        finally:
            process.terminate()


def _connect(port: int, tls: ssl.SSLContext | None) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port))  # with a timeout, Python would poll
    return tls.wrap_socket(connection, server_hostname="127.0.0.1") if tls else connection


def _fetch(
    connection: socket.socket, target: str, headers: str, buffer: bytearray
) -> tuple[bytes, int]:
    """Drops the body, and returns the head and the body's length."""
    connection.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode())
    head, _, body = connection.recv(4096).partition(b"\r\n\r\n")
    length = re.search(rb"Content-Length: (\d+)", head)
    if not head.startswith(b"HTTP/1.1 20") or not length:
        raise RuntimeError(f"{target}: {head + body!r}")
    left = int(length[1]) - len(body)
    while left:
        got = connection.recv_into(buffer, min(left, len(buffer)))
        if not got:
            raise RuntimeError(f"{target} ended {left} bytes short")
        left -= got
    return head, int(length[1])


def bytes_per_second(
    port: int,
    target: str,
    size: int,
    seconds: float,
    first: int = -1,
    tls: ssl.SSLContext | None = None,
    check: str | None = None,
) -> float:
    """Fetches again and again, at least once, over one connection into one 256 KiB buffer.

    With `first`, it asks for `size` bytes from there on. With `check`, it lets the daemon send them
    unchecked, and requests that target after each body.
    """
    headers = f"Range: bytes={first}-{first + size - 1}\r\n" if first >= 0 else ""
    headers += "X-Check-Afterwards: true\r\n" if check else ""
    buffer = bytearray(256 * 1024)
    total, start = 0, time.perf_counter()
    with _connect(port, tls) as connection:
        while not total or time.perf_counter() - start < seconds:
            head, length = _fetch(connection, target, headers, buffer)
            if length != size or (b"X-Unchecked" in head) != bool(check):
                raise RuntimeError(f"{target}: {head!r}")
            if check:
                _fetch(connection, check, "", buffer)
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

"""Threads that put a daemon under load on loopback, and check every answer."""

import collections
import contextlib
import http.client
import json
import random
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence

from faults.questions import KINDS, Question
from faults.shelf import CHANGING, STEADY, Shelf, Version
from support.daemon import Daemon, wait_until

Step = Callable[[random.Random], object]

# What may be said of a model whose file is changing.
EXCUSES = {(404, "model_not_found"), (409, "model_changed"), (422, "invalid_model")}


def rests(daemon: Daemon) -> bool:
    """Whether it uses next to no CPU for a while, which a spinning thread does not allow."""
    before = daemon.cpu_seconds()
    time.sleep(0.3)
    return daemon.cpu_seconds() - before < 0.005


def holdings(daemon: Daemon) -> tuple[int, int]:
    daemon.models()  # the connection lets go of its last file
    return daemon.descriptors(), daemon.threads()


def wait_until_idle(daemon: Daemon, idle: tuple[int, int]) -> None:
    wait_until(lambda: holdings(daemon) == idle)
    wait_until(lambda: rests(daemon))


class Load:
    """Leaving the `with` stops the threads, and raises what any of them found."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.counts: collections.Counter[str] = collections.Counter()
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._connections: list[http.client.HTTPConnection] = []
        self._findings: list[BaseException] = []

    def __enter__(self) -> "Load":
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        for connection in self._connections:
            connection.close()
        if self._findings:
            raise self._findings[0]

    def wait(self, seconds: float) -> bool:
        """False as soon as something is found."""
        return not self._stopping.wait(seconds)

    def until(self, least: int, *names: str) -> None:
        """Goes on until each has been counted that often, however slow the machine."""
        wait_until(lambda: self._findings or min(self.counts[n] for n in names) >= least, 300)

    def _count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def repeat(self, name: str, step: Step, pause: float = 0) -> None:
        def run(rng: random.Random) -> None:
            try:
                while self.wait(pause * rng.uniform(0.5, 1.5)):
                    step(rng)
                    self._count(name)
            except BaseException as finding:
                self._findings.append(finding)
                self._stopping.set()

        rng = random.Random(len(self._threads))
        self._threads.append(threading.Thread(target=run, args=[rng]))
        self._threads[-1].start()

    def connect(self) -> http.client.HTTPConnection:
        self._connections.append(self.daemon.connect())
        return self._connections[-1]

    def add_clients(self, shelf: Shelf, count: int) -> None:
        """Each kind of question is counted by its name, when a changing model answers it."""
        for _ in range(count):
            self.repeat("requests", self._client(shelf, self.connect()))

    def _client(self, shelf: Shelf, connection: http.client.HTTPConnection) -> Step:
        def step(rng: random.Random) -> None:
            kind, model = rng.choice(KINDS), rng.choice([STEADY, *CHANGING])
            versions = shelf.versions[: 1 if model == STEADY else None]
            outcome = self._ask(connection, model, kind(rng), versions)
            assert outcome == "right" or model != STEADY, (kind.__name__, outcome)
            self._count(outcome)
            if outcome == "right" and model != STEADY:
                self._count(kind.__name__)
            if rng.random() < 0.02:
                connection.close()

        return step

    def _ask(
        self,
        connection: http.client.HTTPConnection,
        model: str,
        question: Question,
        versions: list[Version],
    ) -> str:
        target = f"/models/{model}{question.path}"
        try:
            method = "POST" if question.body else "GET"
            connection.request(method, target, question.body, question.headers)
            response = connection.getresponse()
            body = response.read()
        except (http.client.IncompleteRead, ConnectionError):
            connection.close()
            return "cut short"
        code = json.loads(body)["error"]["code"] if response.status >= 400 else None
        if (response.status, code) in EXCUSES:
            return "refused"
        assert response.status == question.status, (target, response.status, body[:600])
        assert any(question.fits(body, v) for v in versions), f"{target}: of no one version"
        self._count("bytes", len(body))
        return "right"

    def add_changes(self, shelf: Shelf, ways: Sequence[str], every: int) -> None:
        """One for that many requests, so that a slow daemon still gets to answer some."""

        def step(rng: random.Random) -> None:
            due = self.counts["requests"] + every
            shelf.change(rng.choice(ways), rng)
            while self.counts["requests"] < due and self.wait(0.002):
                pass

        # File times have ticks of up to 10 ms, and a stamp cannot tell changes within one apart.
        self.repeat("changes", step, pause=0.02)

    def _poll(self, name: str, method: str, path: str, pause: float) -> None:
        connection = self.connect()

        def step(_: random.Random) -> None:
            connection.request(method, path)
            response = connection.getresponse()
            body = response.read()
            assert response.status == 200, (path, body[:600])

        self.repeat(name, step, pause)

    def add_operator(self, pause: float) -> None:
        """Who rescans, reloads and watches."""
        self._poll("rescans", "POST", "/rescan", pause)
        self._poll("scrapes", "GET", "/metrics", pause)
        self._poll("catalogs", "GET", "/models", pause)
        self.repeat("reloads", lambda _: self.daemon.process.send_signal(signal.SIGHUP), pause)

    def add_vanishing_clients(self, pause: float) -> None:
        self.repeat("vanished", self._vanish, pause)

    def _vanish(self, rng: random.Random) -> None:
        """Leaves within the request, before the answer or within it, politely or with a reset."""
        question, model = rng.choice(KINDS)(rng), rng.choice([STEADY, *CHANGING])
        body = question.body or b""
        head = (
            f"{'POST' if body else 'GET'} /models/{model}{question.path} HTTP/1.1\r\n"
            f"Host: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        request = head.encode() + body
        with socket.socket() as client:
            client.settimeout(60)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            if rng.random() < 0.5:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.connect((self.daemon.host, self.daemon.port))
            moment = rng.choice(["request", "wait", "answer"])
            client.sendall(request[: rng.randrange(len(request)) if moment == "request" else None])
            if moment == "answer":
                with contextlib.suppress(ConnectionResetError):
                    client.recv(1000)

"""HTTP to one daemon: kept connections, retries, and bodies that resume where they broke off."""

import contextlib
import http.client
import json
import os
import random
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from email.message import Message
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from .errors import Error, bad_response, printable
from .forks import ForkSafe

DEFAULT_TIMEOUT = 30.0
TRANSIENT_STATUSES = {429, 502, 503, 504}
MAX_ERROR_BYTES = 64 << 10
MAX_JSON_BYTES = 1 << 30

T = TypeVar("T")
Query = Mapping[str, object]
Verify = bool | str | os.PathLike[str]


class _Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, error: Error, retry_after: float = 0) -> None:
        self.error, self.retry_after = error, retry_after


def _tls_context(verify: Verify) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=None if isinstance(verify, bool) else verify)
    except OSError as error:
        raise Error("tls_error", f"cannot read certificates from {verify}: {error}") from None
    if verify is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Server(ForkSafe):
    """`url` is the daemon's root. Any thread may call any method.

    Redirects and proxies are not followed, so the token reaches no other host.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        verify: Verify = True,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise Error(  # the URL is not shown, since it may hold a secret
                "invalid_parameter",
                "a URL has the form http://host:8470/models/ID; a token goes in token= or "
                "TENSORD_TOKEN",
            )
        self._token = (os.environ.get("TENSORD_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch(r"[!-~]*", self._token):
            raise Error("invalid_parameter", "the token must be one word of printable ASCII")
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self.timeout = timeout
        self._tls = _tls_context(verify) if parts.scheme == "https" else None
        self._has_answered = False
        self._progress_at = 0.0
        self.unchecked_streams = 0  # that have ended, with bytes that the daemon could not check
        super().__init__()

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[http.client.HTTPConnection] = []
        self._busy: set[http.client.HTTPConnection] = set()
        self._closed = threading.Event()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also makes every thread that is in a request fail at once."""
        self._closed.set()
        self._drop_idle()
        with self._lock:
            for connection in self._busy:
                with contextlib.suppress(OSError, TypeError):  # it has no socket at the moment
                    socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)

    def json(self, path: str, query: Query | None = None, *, is_slow: bool = False) -> Any:
        """`is_slow`: the daemon may compute for longer than the timeout before it answers."""

        def attempt() -> bytes:
            with self._exchange(path, query or {}, None, {}, is_slow) as response:
                if (response.length or 0) > MAX_JSON_BYTES:
                    raise bad_response(f"an answer claims {response.length} bytes of JSON")
                return response.read()

        try:
            return json.loads(self._retry(attempt))
        except (ValueError, RecursionError):
            raise bad_response(f"the answer from {self.url}{path} is not JSON") from None

    def open(
        self,
        path: str,
        query: Query,
        *,
        body: bytes | None = None,
        span: tuple[int, int | None] = (0, None),
        etag: str | None = None,
        checks_afterwards: bool = False,
    ) -> "Stream":
        """The bytes of `span` of a binary answer, which must have `etag` if that is given.

        `checks_afterwards` lets the daemon send stored bytes without a copy. The caller must then
        ask for the revision again, after it has read them and before it uses them.
        """
        return Stream(self, path, query, body, span, etag, checks_afterwards)

    # ---- One attempt ----

    def _drop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _take_connection(self) -> http.client.HTTPConnection:
        with self._lock:
            if self._closed.is_set():
                raise Error("closed", "the model has been closed; read it inside the `with`")
            if self._idle:
                connection = self._idle.pop()
            elif self._tls:
                connection = http.client.HTTPSConnection(self._host, self._port, context=self._tls)
            else:
                connection = http.client.HTTPConnection(self._host, self._port)
            self._busy.add(connection)
        connection.timeout = self.timeout
        return connection

    def _put_back(self, connection: http.client.HTTPConnection, is_reusable: bool) -> None:
        with self._lock:
            self._busy.discard(connection)
            if is_reusable and not self._closed.is_set():
                self._idle.append(connection)
            else:
                connection.close()

    @contextlib.contextmanager
    def _exchange(
        self,
        path: str,
        query: Query,
        body: bytes | None,
        headers: Mapping[str, str],
        is_slow: bool = False,
    ) -> Iterator[http.client.HTTPResponse]:
        """A successful response, whose connection is kept if its body gets read to the end."""
        fields = urlencode({k: v for k, v in query.items() if v is not None}, doseq=True)
        headers = {"User-Agent": "tensord-python", **headers}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        target = f"{self._prefix}{path}?{fields}".removesuffix("?")
        connection, is_reusable = self._take_connection(), False
        try:
            connection.request("POST" if body else "GET", target, body, headers)
            connection.sock.settimeout(None if is_slow else self.timeout)
            with connection.getresponse() as response:
                self._has_answered = True
                if response.status not in (200, 206):
                    raise self._refusal(response)
                if response.getheader("Content-Encoding", "identity") != "identity":
                    raise bad_response("an answer is compressed, which was not asked for")
                yield response
                is_reusable = response.length == 0
        finally:
            self._put_back(connection, is_reusable)

    def _refusal(self, response: http.client.HTTPResponse) -> Exception:
        try:
            told = json.loads(response.read(MAX_ERROR_BYTES))["error"]
            error = Error(self._shown(told["code"]), self._shown(told["message"]))
        except (ValueError, LookupError, TypeError, RecursionError):
            kind = "a redirect, which is not followed" if response.status < 400 else "an error"
            error = bad_response(f"{self.url} answered with {kind} ({response.status})")
        if error.code == "unauthorized":
            error = Error(error.code, f"{error.message}; pass token=, or set TENSORD_TOKEN")
        if response.status == 412:
            error = Error("model_changed", "the model changed while it was read; start over")
        if response.status not in TRANSIENT_STATUSES:
            return error
        seconds = re.fullmatch(r"[0-9]{1,9}", response.getheader("Retry-After", ""))
        return _Transient(error, int(seconds[0]) if seconds else 0)

    def _shown(self, text: object) -> str:
        """Another program's words, without the token or anything that a terminal acts on."""
        shown = str(text).replace(self._token, "[token]") if self._token else str(text)
        return printable(shown)

    # ---- Trying again ----

    def _retry(self, attempt: Callable[[], T]) -> T:
        """Gives up when no thread has received anything for the timeout, from the first failure."""
        failed_at, pause = None, 0.0
        while True:
            try:
                return attempt()
            except _Transient as transient:
                error, wait = transient.error, max(transient.retry_after, pause)
            except (OSError, http.client.HTTPException) as cause:
                self._drop_idle()  # they have probably gone the same way
                reason = self._shown(cause) or type(cause).__name__
                if isinstance(cause, ssl.SSLCertVerificationError):
                    error = Error("tls_error", f"{self.url}: {reason}; name its CA in verify=")
                else:
                    error = Error("connection_failed", f"{self.url}: {reason}")
                # A daemon that has never answered is more likely mistyped than restarting.
                was_dropped = isinstance(cause, ConnectionResetError | BrokenPipeError)
                is_hopeless = not self._has_answered and (not was_dropped or pause > 0.3)
                wait = float("inf") if is_hopeless or error.code == "tls_error" else pause

            now = time.monotonic()
            if failed_at is None or self._progress_at > failed_at:
                failed_at = now
            if wait == float("inf"):
                raise error
            if now + wait > failed_at + self.timeout:
                raise Error(
                    error.code,
                    f"{error.message}; gave up, since timeout= allows {self.timeout:g} s without "
                    "progress",
                )
            # The jitter keeps the ranks of a job from coming back all at once.
            self._closed.wait(wait * random.uniform(1, 1.25))
            pause = min(max(2 * pause, 0.05), 2)


class Stream:
    """A body that is read in order. After a failure it asks for the rest, of the same version."""

    def __init__(
        self,
        server: Server,
        path: str,
        query: Query,
        body: bytes | None,
        span: tuple[int, int | None],
        etag: str | None,
        checks_afterwards: bool,
    ) -> None:
        self._checks_afterwards, self._is_unchecked = checks_afterwards, False
        self._server, self._request = server, (path, query, body)
        self._at, self._stop = span
        self._stack = contextlib.ExitStack()
        self._response: http.client.HTTPResponse | None = None
        self.etag = etag
        self.length = -1  # of the whole answer, whatever the span
        self.headers = Message()
        server._retry(self._connect)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self._disconnect()
        with self._server._lock:
            self._server.unchecked_streams += self._is_unchecked

    def read(self, count: int) -> bytearray:
        data = bytearray(count)
        self.read_into(memoryview(data))
        return data

    def read_into(self, view: memoryview) -> None:
        """Fills all of `view`."""
        start, stop = self._at, self._at + len(view)
        if stop > self._end():
            raise bad_response("an answer is shorter than what it describes")

        def attempt() -> None:
            response = self._response or self._connect()
            self._response = None  # until it has proved to be still good
            while self._at < stop:
                # The response's own readinto would lose what it had got before a failure.
                count = response.fp.readinto1(view[self._at - start :])
                if not count or not response.length:
                    raise ConnectionResetError("the answer ended early")
                response.length -= count
                self._at += count
                self._server._progress_at = time.monotonic()
            self._response = response

        if view.nbytes:
            self._server._retry(attempt)

    def _end(self) -> int:
        return self.length if self._stop is None else min(self._stop, self.length)

    def _disconnect(self) -> None:
        self._response = None
        self._stack.close()

    def _connect(self) -> http.client.HTTPResponse:
        self._disconnect()
        headers = {"If-Match": self.etag} if self.etag else {}
        if self._checks_afterwards:
            headers["X-Check-Afterwards"] = "true"
        if self._at or self._stop is not None:
            headers["Range"] = f"bytes={self._at}-{'' if self._stop is None else self._stop - 1}"
        with contextlib.ExitStack() as stack:
            response = stack.enter_context(self._server._exchange(*self._request, headers))
            self._check(response)
            self._is_unchecked |= "X-Unchecked" in response.headers
            self._stack, self._response = stack.pop_all(), response
        return response

    def _check(self, response: http.client.HTTPResponse) -> None:
        sent, etag = response.length, response.getheader("ETag")
        if sent is None or not etag:
            raise bad_response("an answer lacks its Content-Length or its ETag")
        if self.etag and etag != self.etag:
            raise Error("model_changed", "the model changed while it was read; start over")
        first, stop, length = 0, sent, sent
        if response.status == 206:
            pattern = r"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19})"
            span = re.fullmatch(pattern, response.getheader("Content-Range", ""))
            first, stop, length = (
                (int(span[1]), int(span[2]) + 1, int(span[3])) if span else (-1,) * 3
            )
        if self.length < 0:
            self.etag, self.length, self.headers = etag, length, response.headers
        if (first, stop, length, sent) != (self._at, self._end(), self.length, stop - first):
            raise bad_response("an answer is not the range that was asked for")

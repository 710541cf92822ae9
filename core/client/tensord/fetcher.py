"""Threads that fill arrays, each over its own connection."""

import collections
import os
import threading
from collections.abc import Callable

from . import memory
from .boxes import Box, shape_of, whole, windows, within
from .decoder import Decode, Decoder
from .errors import Error
from .forks import ForkSafe
from .reads import BATCH_TEXT, Read, item_text
from .source import Source
from .specs import Spec

PIECE_BYTES = 32 << 20  # a larger read is cut, so that several connections share it
BATCH_BYTES = 8 << 20


def default_connections() -> int:
    return min(max(os.cpu_count() or 1, 2), 8)


class Group:
    """Reads that are awaited together. Those that wait for a connection travel together."""

    def __init__(self, fetcher: "Fetcher", on_progress: Callable[[int], None] | None) -> None:
        self._fetcher, self._on_progress = fetcher, on_progress
        self._unfinished = 0
        self._error: BaseException | None = None

    def add(self, spec: Spec, target: memory.Array, box: Box | None = None) -> None:
        """Begins to fill `target`, which has the shape of the box. Leave it alone until `wait`."""
        box = whole(spec.shape) if box is None else box
        if tuple(target.shape) != shape_of(box):
            raise ValueError(f"{spec.name!r}: {shape_of(box)} cannot fill {tuple(target.shape)}")
        if 0 in shape_of(box):
            return
        target = memory.hand_over(target)
        pieces = windows(shape_of(box), PIECE_BYTES // spec.item_bytes)
        self._fetcher._queue(self, [Read(spec, within(box, w), target[(*w, ...)]) for w in pieces])

    def wait(self) -> None:
        """Returns when every target is full and right, or raises as soon as one cannot be."""
        changed = self._fetcher._changed
        try:
            with changed:
                changed.wait_for(lambda: self._error or not self._unfinished)
        except BaseException:  # Ctrl-C
            self._error = self._error or Error("closed", "the read was interrupted")
            raise
        if self._error:
            raise self._error
        self._fetcher.source.verify_unchecked()

    def _advance(self, count: int) -> None:
        if self._error:
            raise Error("closed", "another read of the group has failed")
        if self._on_progress:
            self._on_progress(count)


class Fetcher(ForkSafe):
    """Any thread may use it. It owns the source's server."""

    def __init__(
        self, source: Source, connections: int | None = None, decode: Decode = "auto"
    ) -> None:
        self.source = source
        self._decoder = Decoder(source, decode)
        self._max_threads = default_connections() if connections is None else connections
        if self._max_threads < 1:
            raise Error("invalid_parameter", "connections must be 1 or more")
        self._is_closed = False
        super().__init__()

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._changed, self._has_work = (threading.Condition(self._lock) for _ in range(2))
        self._waiting: collections.deque[tuple[Group, Read]] = collections.deque()
        self._threads = 0

    def group(self, on_progress: Callable[[int], None] | None = None) -> Group:
        return Group(self, on_progress)

    def close(self) -> None:
        """Reads that are under way fail."""
        with self._lock:
            self._is_closed = True
            self._has_work.notify_all()
        self.source.server.close()

    def _queue(self, group: Group, reads: list[Read]) -> None:
        with self._lock:
            group._unfinished += len(reads)
            self._waiting.extend((group, read) for read in reads)
            self._has_work.notify(len(reads))
            for _ in range(min(len(reads), self._max_threads - self._threads)):
                # A daemon thread, since one that is connecting cannot be interrupted.
                threading.Thread(target=self._work, name="tensord", daemon=True).start()
                self._threads += 1

    def _take(self) -> tuple[Group, list[Read]]:
        """The next read, and as many small ones of its group as fit one request."""
        group, _ = self._waiting[0]
        reads: list[Read] = []
        size = text = 0
        while self._waiting and self._waiting[0][0] is group:
            read = self._waiting[0][1]
            # A batch is a safetensors file, which cannot hold C128.
            size += BATCH_BYTES + 1 if read.spec.dtype == "C128" else read.nbytes
            text += item_text(read.spec.name, len(read.box))
            if reads and (size > BATCH_BYTES or text > BATCH_TEXT):
                break
            reads.append(self._waiting.popleft()[1])
        return group, reads

    def _work(self) -> None:
        while True:
            with self._lock:
                # An idle thread ends, so that a model which is never closed leaves none behind.
                self._has_work.wait_for(lambda: self._waiting or self._is_closed, timeout=1)
                if not self._waiting:
                    self._threads -= 1
                    return
                job = self._take()
            self._run(*job)
            del job  # or its targets would stay alive while this thread is idle

    def _run(self, group: Group, reads: list[Read]) -> None:
        error = None
        try:
            if not group._error:
                self._decoder.fetch(reads, group._advance)
                memory.land()
        except BaseException as raised:
            error = raised
        with self._lock:
            group._error = group._error or error
            group._unfinished -= len(reads)
            if group._error or not group._unfinished:
                self._changed.notify_all()

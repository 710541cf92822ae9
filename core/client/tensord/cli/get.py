"""tensorctl get: an export, fetched in pieces over several connections."""

import contextlib
import errno
import json
import queue
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..errors import Error, bad_response
from ..progress import Progress, size_text
from ..source import Source
from ..transport import Query, Server
from .arguments import open_source, wrong_usage
from .output import print_json, print_lines
from .part_file import CHUNK_BYTES, PartFile

FORMATS = ("safetensors", "bpk")
CURES = {
    errno.ENOENT: "create its directory first",
    errno.ENOSPC: "free some space, or name a file on another disk",
    errno.EDQUOT: "free some space, or name a file on another disk",
}


def _for_each(pieces: Sequence[range], work: Callable[[range], None], threads: int) -> None:
    """Raises the first failure at once. An executor would wait for a thread that is connecting."""
    waiting = list(reversed(pieces))
    ends: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def take() -> Iterator[range]:
        with contextlib.suppress(IndexError):
            while True:
                yield waiting.pop()

    def run() -> None:
        try:
            for piece in take():
                work(piece)
            ends.put(None)
        except BaseException as error:
            ends.put(error)

    try:
        for _ in range(threads):
            threading.Thread(target=run, daemon=True).start()
        for _ in range(threads):
            if error := ends.get():
                raise error
    finally:
        waiting.clear()


class _Download:
    def __init__(self, source: Source, query: Query, part: PartFile, connections: int) -> None:
        self._source, self._query, self._part, self._threads = source, query, part, connections
        with source.open("export", query, span=(0, 1)) as stream:
            stream.read(1)
            self.etag, self.length = stream.etag, stream.length
        part.begin(json.dumps([source.id, source.revision, query, self.etag]), self.length)

    def find_missing(self) -> list[range]:
        if not self._part.has_pieces:
            return self._part.pieces()
        missing = []

        def examine(piece: range) -> None:
            if not self._part.holds(piece):
                missing.append(piece)
            bar.advance(len(piece))

        with Progress("checking what is there", self.length) as bar:
            _for_each(self._part.pieces(), examine, self._threads)
        return sorted(missing, key=lambda piece: piece.start)

    def _receive(self, piece: range, bar: Progress) -> Iterator[memoryview]:
        buffer, span = memoryview(bytearray(CHUNK_BYTES)), (piece.start, piece.stop)
        with self._source.open(
            "export", self._query, span=span, etag=self.etag, checks_afterwards=True
        ) as stream:
            if stream.length != self.length:
                raise bad_response("two answers with one ETag differ in length")
            for at in piece[::CHUNK_BYTES]:
                chunk = buffer[: piece.stop - at]
                stream.read_into(chunk)
                yield chunk
                bar.advance(len(chunk))

    def fetch(self, pieces: Sequence[range], label: str) -> None:
        def store(piece: range) -> None:
            self._part.store(piece, self._receive(piece, bar))

        with Progress(label, self.length, done=self.length - sum(map(len, pieces))) as bar:
            _for_each(pieces, store, self._threads)


@contextlib.contextmanager
def _writing(target: Path, may_replace: bool) -> Iterator[PartFile]:
    """A failure inside says what is left on disk, and how to go on."""
    part = None

    def sequel() -> str:
        return f"; the same command resumes from {part.path}" if part and part.has_pieces else ""

    try:
        with PartFile(target, may_replace) as part:
            yield part
    except Error as error:
        raise Error(error.code, error.message + sequel()) from None
    except OSError as error:
        cure = CURES.get(error.errno or 0, "name a file in another place")
        message = f"cannot write {error.filename or target}: {error.strerror}; {cure}{sequel()}"
        raise Error("io_error", message) from None
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"interrupted{sequel()}") from None


def run(server: Server, name: str, args: Namespace) -> bool:
    target, container = Path(args.out), args.out.rpartition(".")[2].lower()
    if "." not in args.out or container not in FORMATS:
        raise wrong_usage(
            f"the extension of {args.out!r} picks the format; end it in .safetensors or .bpk"
        )
    query = {flag: getattr(args, flag) for flag in ("dtype", "match", "shard", "plan", "split")}
    source = open_source(server, name, args)

    with _writing(target, args.force) as part:
        download = _Download(source, query | {"format": container}, part, args.connections)
        missing = download.find_missing()
        try:
            download.fetch(missing, target.name)
            source.verify()
        except Error as error:
            if error.code == "model_changed":
                part.discard()  # its pieces may be of either version
            raise
        part.commit()

    fetched = sum(map(len, missing))
    if args.json:
        sizes = {"bytes": download.length, "fetched_bytes": fetched}
        origin = {"id": source.id, "revision": source.revision, "etag": download.etag}
        print_json({"file": args.out} | sizes | origin)
    else:
        kept = download.length - fetched
        resumed = f" ({size_text(kept)} from an earlier run)" if kept else ""
        print_lines(
            [f"{args.out}: {size_text(download.length)}{resumed}, revision {source.revision}"]
        )
    return True

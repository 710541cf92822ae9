"""Fills reads with values that the daemon decoded, or from stored bytes that are decoded here."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from . import reads
from .errors import Error
from .pieces import Piece, cut
from .rates import Rates
from .reads import Advance, Read
from .recipes import Recipes
from .source import Source
from .specs import DTYPES
from .workspaces import decoding_device, workspace

Decode = Literal["auto", "server", "client"]
Job = tuple[Piece, Any]  # with the GPU that decodes it, or None


def _narrowest_bytes(dtypes: object) -> int:
    """No value of a model with these stored types takes fewer. A 32-bit integer may hold codes."""
    if not isinstance(dtypes, dict):
        return 0
    sizes = [
        DTYPES[name][0] if name in DTYPES and name not in ("I32", "U32") else 0
        for name in dtypes
        if name != "BOOL"
    ]
    return min(sizes, default=0)


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    batch: list[Job] = []
    text = 0
    for job in jobs:
        more = len(job[0].planes()) * reads.item_text(job[0].read.spec.name, axes=3)
        if batch and text + more > reads.BATCH_TEXT:
            yield batch
            batch, text = [], 0
        batch.append(job)
        text += more
    if batch:
        yield batch


class Decoder:
    """Any thread may use it. docs/client-decoding.md says who decodes what."""

    def __init__(self, source: Source, decode: Decode) -> None:
        self._source, self._decode = source, decode
        self._narrowest_bytes = _narrowest_bytes(source.summary.get("dtypes"))
        self._recipes, self._rates = Recipes(source), Rates()

    def fetch(self, wanted: Sequence[Read], advance: Advance) -> None:
        """They must fit one batch. Call `memory.land` afterwards."""
        planned = [(read, self._plan(read)) for read in wanted]
        if served := [read for read, jobs in planned if not jobs]:
            began = time.perf_counter()
            reads.fetch(self._source, served, advance)
            self._rates.link.record(sum(r.nbytes for r in served), time.perf_counter() - began)
        for batch in _batches([job for _, jobs in planned for job in jobs]):
            self._fetch_stored(batch, advance)

    def _plan(self, read: Read) -> list[Job]:
        """There are no jobs if the daemon is to decode it."""
        spec, is_auto = read.spec, self._decode == "auto"
        has_nothing_to_gain = is_auto and spec.item_bytes <= self._narrowest_bytes
        if self._decode == "server" or not spec.is_converted or has_nothing_to_gain:
            return []
        try:
            recipe = self._recipes.find(spec)
        except Error as error:
            if is_auto and error.code == "cannot_decode":
                return []
            raise
        if not recipe:
            return []
        device = decoding_device(read, recipe)
        pieces, stored = cut(read, recipe, device)
        if is_auto and not self._rates.favour_client((recipe.kind, device), stored, read.nbytes):
            return []
        return [(piece, device) for piece in pieces]

    def _fetch_stored(self, jobs: Sequence[Job], advance: Advance) -> None:
        """One request. The socket fills with the next piece while this one is decoded."""
        parts = [(piece.read.spec.name, piece.planes()) for piece, _ in jobs]
        began = time.perf_counter()
        with reads.open_planes(self._source, parts) as (stream, order):
            for piece, device in (jobs[number] for number in order):
                space = workspace(device)
                for place in piece.places():
                    stream.read_into(space.buffer[place])
                self._rates.link.record(piece.stored_bytes, time.perf_counter() - began)
                advance(0)  # which raises if the target is no longer wanted

                # A GPU's time passes on the clock. A CPU's is counted while this thread has a core.
                clock = time.perf_counter if device else time.thread_time
                began = clock()
                space.decode(piece)
                pace = self._rates.decoding[piece.recipe.kind, device]
                pace.record(piece.read.nbytes, clock() - began)
                advance(piece.read.nbytes)
                began = time.perf_counter()

"""Reads, and the requests that carry them: one tensor's route, or a batch."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from . import memory
from .boxes import Box, shape_of, slice_text, whole
from .errors import bad_response
from .source import Source
from .specs import Spec, read_header
from .transport import Stream

# A daemon that is short of memory turns away a body of over 64 KiB without letting it queue.
BATCH_TEXT, ITEM_TEXT, AXIS_TEXT = 60_000, 64, 24
# From this size on, the copy that the daemon saves is worth a request to check afterwards.
UNCHECKED_BYTES = 4 << 20

# Told of each step's bytes. It raises to stop the read.
Advance = Callable[[int], None]


@dataclass(frozen=True, eq=False)
class Read:
    """A box of a tensor, and the array of the box's shape that it goes into."""

    spec: Spec
    box: Box
    target: memory.Array

    @property
    def nbytes(self) -> int:
        return math.prod(shape_of(self.box)) * self.spec.item_bytes

    def parameters(self) -> dict[str, str]:
        asked = {"dtype": self.spec.dtype} if self.spec.is_converted else {}
        is_whole = self.box == whole(self.spec.shape)
        return asked if is_whole else asked | {"slice": slice_text(self.box)}


def item_text(name: str, axes: int) -> int:
    """About the most that one item adds to the body of a batch."""
    return len(ascii(name)) * 2 + ITEM_TEXT + AXIS_TEXT * axes


def _open_batch(source: Source, items: Sequence[dict[str, str]]) -> Stream:
    return source.open("batch", body=json.dumps({"tensors": items}, separators=(",", ":")).encode())


@contextlib.contextmanager
def open_planes(
    source: Source, parts: Sequence[tuple[str, Mapping[str, Box]]]
) -> Iterator[tuple[Stream, list[int]]]:
    """Each part is a tensor's name, and a box of bytes of each of its planes. Gives their stream,
    and the order of the parts in it. A part's planes follow one another, in the order given."""
    items: list[dict[str, str]] = []
    specs: list[list[Spec]] = [[] for _ in parts]
    for its_specs, (name, planes) in zip(specs, parts, strict=True):
        for plane, box in planes.items():
            # A batch has tensors in the order of the disk, and the items of one by name.
            label = f"{len(items):04}"
            its_specs.append(Spec(label, "U8", shape_of(box)))
            items.append({"name": name, "as": label, "plane": plane, "slice": slice_text(box)})
    firsts = {its_specs[0]: number for number, its_specs in enumerate(specs)}
    with _open_batch(source, items) as stream:
        sent = read_header(stream)
        order = [firsts[spec] for spec in sent if spec in firsts]
        if len(sent) != len(items) or sent != [spec for number in order for spec in specs[number]]:
            raise bad_response("a batch came with other planes than were asked for")
        yield stream, order


def _receive(stream: Stream, read: Read, advance: Advance) -> None:
    for view in memory.steps(read.target, read.spec):
        stream.read_into(view)
        advance(len(view))


def _fetch_one(source: Source, read: Read, advance: Advance) -> None:
    route, is_large = "tensors/" + quote(read.spec.name, safe=""), read.nbytes >= UNCHECKED_BYTES
    with source.open(route, read.parameters(), checks_afterwards=is_large) as stream:
        sent = stream.headers["X-Tensor-Dtype"], stream.headers["X-Tensor-Shape"]
        wanted = read.spec.dtype, str(list(shape_of(read.box))).replace(" ", "")
        if sent != wanted or stream.length != read.nbytes:
            raise bad_response(f"{read.spec.name!r} came with another dtype, shape or length")
        _receive(stream, read, advance)


def _fetch_batch(source: Source, reads: Sequence[Read], advance: Advance) -> None:
    named = {str(number): read for number, read in enumerate(reads)}
    items = [{"name": r.spec.name, "as": name, **r.parameters()} for name, r in named.items()]
    with _open_batch(source, items) as stream:
        sent = read_header(stream)
        if set(sent) != {Spec(name, r.spec.dtype, shape_of(r.box)) for name, r in named.items()}:
            raise bad_response("a batch came with other tensors than were asked for")
        for spec in sent:
            _receive(stream, named[spec.name], advance)


def fetch(source: Source, reads: Sequence[Read], advance: Advance) -> None:
    """Fills their targets with one request. Call `source.verify_unchecked` before using them."""
    # A proxy may tidy a path, or refuse a long one.
    is_plain_name = reads[0].spec.name.strip(".") and len(reads[0].spec.name) < 1000
    if len(reads) == 1 and is_plain_name and "\0" not in reads[0].spec.name:
        _fetch_one(source, reads[0], advance)
    else:
        _fetch_batch(source, reads, advance)

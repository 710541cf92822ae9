"""Cuts a read into pieces that are each decoded from one small buffer of stored bytes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import kernels, memory
from .boxes import Box, shape_of, within
from .reads import Read
from .recipes import Recipe

BUFFER_BYTES = 4 << 20  # for a piece's stored bytes, and the kernels' room to work in
SCRATCH_BYTES = 2 << 20  # for its values, if they cannot be decoded straight into the target
# Values between the wanted ones are decoded too, and dropped, unless they are more than this share
# and skipping them leaves pieces of this many values.
MAX_WASTE, MIN_VALUES = 0.25, 16 << 10
MAX_GROWTH = 1.0  # of the bytes that cross the network, against those of the values


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _cover(box: Box, shape: Sequence[int]) -> tuple[int, int]:
    """The run of a flattened array that holds the box."""
    axes = list(zip(box, _strides(shape), strict=True))
    return sum(r[0] * stride for r, stride in axes), sum(r[-1] * stride for r, stride in axes) + 1


@dataclass(frozen=True, eq=False)
class Piece:
    """A read, and the part of the recipe's matrix that covers it."""

    read: Read
    recipe: Recipe
    part: kernels.Part

    @property
    def decoded_bytes(self) -> int:
        part = self.part
        return int((part.bottom - part.top) * (part.right - part.left)) * self.recipe.item_bytes

    def planes(self) -> dict[str, Box]:
        """The lines and bytes that it needs of each."""
        return {
            name: (range(box.line, box.line + box.height), range(box.byte, box.byte + box.width))
            for name, box in zip(kernels.PLANES, self.part.boxes, strict=True)
            if box.height
        }

    def places(self) -> list[slice]:
        """Where in the buffer those go."""
        boxes = zip(self.part.boxes, self.part.offsets, strict=True)
        return [slice(at, at + box.height * box.width) for box, at in boxes if box.height]

    @property
    def stored_bytes(self) -> int:
        return sum(box.height * box.width for box in self.part.boxes)

    def straight_address(self) -> int | None:
        """The target's, if the part's values are just what it holds."""
        is_exact = self.decoded_bytes == self.read.nbytes
        return memory.address_of(self.read.target, self.read.spec) if is_exact else None

    def trim(self) -> tuple[tuple[int, ...], list[int], int]:
        """The shape, strides and offset of the read among the part's values."""
        box, shape, n = self.read.box, self.read.spec.shape, self.recipe.row_axes
        width = self.part.right - self.part.left
        strides = [stride * width for stride in _strides(shape[:n])] + _strides(shape[n:])
        first = sum(r[0] * stride for r, stride in zip(box, strides, strict=True))
        steps = [r.step * stride * (len(r) > 1) for r, stride in zip(box, strides, strict=True)]
        return shape_of(box), steps, first - self.part.top * width - self.part.left


def _cut(read: Read, recipe: Recipe, device: object) -> Iterator[Piece]:
    box, shape, n = read.box, read.spec.shape, recipe.row_axes
    (top, bottom), (left, right) = _cover(box[:n], shape[:n]), _cover(box[n:], shape[n:])
    piece = Piece(read, recipe, recipe.plan(top, bottom, left, right))
    is_straight = piece.straight_address() and memory.device_of(read.target) == device
    fullness = max(
        piece.part.buffer_bytes / BUFFER_BYTES,
        0 if is_straight else piece.decoded_bytes / SCRATCH_BYTES,
    )
    values = math.prod(shape_of(box))
    if values == 1:  # whose stored bytes are some kB in any layout that has passed the check
        yield piece
        return

    axis = next(axis for axis, r in enumerate(box) if len(r) > 1)
    length = len(box[axis])
    is_wasteful = (bottom - top) * (right - left) > (1 + MAX_WASTE) * values
    if is_wasteful and values // length >= MIN_VALUES:
        step = 1
    elif fullness > 1:
        step = math.ceil(length / math.ceil(fullness))
    else:
        yield piece
        return
    for first in range(0, length, step):
        window = [slice(None)] * len(box)
        window[axis] = slice(first, first + step)
        smaller = Read(read.spec, within(box, tuple(window)), read.target[tuple(window)])
        yield from _cut(smaller, recipe, device)


def cut(read: Read, recipe: Recipe, device: object) -> tuple[list[Piece], int]:
    """The pieces for a decoder on that device, and their stored bytes. There are none if those
    would be more than the read's own."""
    pieces, stored = [], 0
    for piece in _cut(read, recipe, device):
        pieces.append(piece)
        stored += piece.stored_bytes
        if stored > MAX_GROWTH * read.nbytes:
            return [], 0
    return pieces, stored

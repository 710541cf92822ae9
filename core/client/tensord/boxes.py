"""A box is a range on each axis of a tensor: what one `slice=` can select."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

Box = tuple[range, ...]
Window = tuple[slice, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def slice_text(box: Box) -> str:
    return ",".join(f"{r.start}:{r.stop}" + (f":{r.step}" if r.step > 1 else "") for r in box)


def within(box: Box, window: Window) -> Box:
    return tuple(axis[part] for axis, part in zip(box, window, strict=True))


def windows(shape: Sequence[int], max_elements: int) -> Iterator[Window]:
    """Cuts an array into runs of at most that many elements, in row-major order."""
    if math.prod(shape) <= max_elements:
        yield (slice(None),) * len(shape)
        return
    rows = max(max_elements // math.prod(shape[1:]), 1)
    for first in range(0, shape[0], rows):
        for rest in windows(shape[1:], max_elements):
            yield (slice(first, first + rows), *rest)


def _position(index: Any, size: int) -> range:
    if isinstance(index, bool):
        raise TypeError("a remote tensor cannot be indexed with booleans")
    at = operator.index(index)
    if not -size <= at < size:
        raise IndexError(f"index {at} is out of bounds for an axis of size {size}")
    return range(at % size, at % size + 1)


def parse_index(index: Any, shape: Sequence[int]) -> tuple[list[list[range]], tuple[Any, ...]]:
    """For each axis, the ranges to fetch and put side by side. Then the index that turns those into
    what NumPy would give. One axis may have a list of positions, and so several ranges."""
    items = [i.tolist() if hasattr(i, "tolist") else i for i in _as_tuple(index)]
    if Ellipsis not in items:
        items.append(Ellipsis)
    left_out = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if left_out < 0 or items.count(Ellipsis) > 1:
        raise IndexError(f"too many indices for a tensor of shape {list(shape)}")
    if sum(isinstance(item, Sequence) for item in items) > 1:
        raise TypeError("a remote tensor takes a list of indices on only one axis")
    axes: list[list[range]] = []
    rest: list[Any] = []
    for item in items:
        if item is Ellipsis:
            axes += [[range(size)] for size in shape[len(axes) :][:left_out]]
        elif isinstance(item, slice):
            axes.append([range(shape[len(axes)])[item]])
            if axes[-1][0].step < 0:
                raise ValueError("a step must be positive")
            item = slice(None)
        elif isinstance(item, Sequence):
            axes.append([_position(at, shape[len(axes)]) for at in item])
            item = list(range(len(item)))
        elif item is not None:
            axes.append([_position(item, shape[len(axes)])])
            item = 0
        rest.append(item)
    return axes, tuple(rest)


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)

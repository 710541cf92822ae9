"""Lets code that copies one lazy tensor after another keep every connection busy."""

import collections
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..fetcher import Fetcher, Group
from .lazy import LazyTensor, is_download, is_view, written_by


def _has_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, LazyTensor)


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _span(tensor: torch.Tensor) -> range:
    """From its first byte in its storage to its last."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    first, count = tensor.storage_offset(), reach + 1 if tensor.numel() else 0
    return range(first * tensor.itemsize, (first + count) * tensor.itemsize)


class CopyQueue(TorchDispatchMode):  # type: ignore[misc]
    """In this mode, `copy_` from a lazy tensor only begins. An operation that touches its target
    waits for it first, so a loader may read back what it has loaded. So does leaving the mode.

    It also notes what every operation writes to the `watched` tensors.
    """

    def __init__(self, watched: list[torch.Tensor]) -> None:
        super().__init__()
        self.defers = True
        self._depth = 0
        self._groups: dict[Fetcher, Group] = {}
        self._pending: dict[int, list[range]] = collections.defaultdict(list)
        # Weak references keep the keys from being used again, and let the memory go.
        self._keys = [StorageWeakRef(tensor.untyped_storage()) for tensor in watched]
        self._written: dict[int, set[tuple[range, int]]] = {_storage(t): set() for t in watched}

    def __enter__(self) -> "CopyQueue":
        self._depth += 1
        super().__enter__()
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._depth -= 1
        super().__exit__(kind, error, trace)
        if self._depth:
            return
        for fetcher in self._groups if error else ():
            fetcher.close()  # or it would go on to fetch all that is queued
        if not error:
            self.drain()

    def drain(self) -> None:
        for group in self._groups.values():
            group.wait()
        self._pending.clear()

    def bytes_written(self, tensor: torch.Tensor) -> int | None:
        """Into a watched tensor or a run of it. None if it has been given another storage."""
        writes, whole = self._written.get(_storage(tensor)), _span(tensor)
        if writes is None:
            return None
        return sum(
            # A write that reaches outside is taken to be spread evenly.
            count * len(range(max(s.start, whole.start), min(s.stop, whole.stop))) // len(s)
            for s, count in writes
        )

    def _is_pending(self, tensor: torch.Tensor) -> bool:
        ours = _span(tensor)
        pending = self._pending.get(_storage(tensor), ())
        return any(span.start < ours.stop and ours.start < span.stop for span in pending)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, to() and its kin would pass for views
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if is_view(func):
            return func(*args, **kwargs)
        if any(map(self._is_pending, filter(_has_memory, tree_leaves((args, kwargs))))):
            self.drain()
        for tensor in filter(_has_memory, written_by(func, args, kwargs)):
            if tensor.numel() and _storage(tensor) in self._written:
                self._written[_storage(tensor)].add((_span(tensor), tensor.nbytes))

        planned = self.defers and is_download(func, args) and args[1].plan_copy(args[0])
        if not planned:
            return func(*args, **kwargs)
        target, origin = args[0], args[1].origin
        fetcher = origin.reader.fetcher
        self._groups.setdefault(fetcher, fetcher.group()).add(origin.spec, *planned)
        self._pending[_storage(target)].append(_span(target))
        return target

"""A torch tensor without storage. Its views cost nothing, and only what is used gets fetched."""

import threading
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import memory
from ..boxes import Box, shape_of
from ..errors import Error
from ..fetcher import Fetcher
from ..specs import Spec

GROUP_READS = 16

aten = torch.ops.aten


class Reader:
    """Blocking reads. Those of several threads share a group, so small ones share a request."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher
        self._lock = threading.Lock()
        self._count = 0

    def fill(self, spec: Spec, target: torch.Tensor, box: Box | None = None) -> None:
        with self._lock:
            # A group that kept growing would keep its first reader waiting.
            if self._count % GROUP_READS == 0:
                self._group = self.fetcher.group()
            self._count += 1
            group = self._group
        group.add(spec, target, box)
        group.wait()


class Origin:
    """The remote tensor that some lazy ones are views of."""

    def __init__(self, reader: Reader, spec: Spec) -> None:
        self.reader, self.spec = reader, spec
        self.layout = torch.empty(spec.shape, dtype=memory.torch_dtype(spec), device="meta")
        self.values: torch.Tensor | None = None  # once all of it has been needed

    def fetch(self) -> torch.Tensor:
        if self.values is None:
            values = memory.allocator("pt", "cpu")(self.spec, self.spec.shape)
            self.reader.fill(self.spec, values)
            self.values = values
        return self.values


def is_view(func: Any) -> bool:
    return bool(func.is_view) and func not in (aten.view.dtype, aten.view_as_real.default)


def is_download(func: Any, args: Any) -> bool:
    """Whether the operation copies a lazy tensor into a real one."""
    is_copy = func is aten.copy_.default
    return is_copy and isinstance(args[1], LazyTensor) and not isinstance(args[0], LazyTensor)


def written_by(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The arguments that an operation changes."""
    written: list[torch.Tensor] = []
    for at, parameter in enumerate(func._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = args[at] if at < len(args) else kwargs.get(parameter.name)
            tree_map_only(torch.Tensor, written.append, given)
    return written


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    origin: Origin
    layout_in_origin: torch.Tensor  # on the meta device, where each view is replayed

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, origin: Origin, view: torch.Tensor | None = None) -> Any:
        view = origin.layout if view is None else view
        self = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device="cpu"
        )
        self.origin, self.layout_in_origin = origin, view
        return self

    def __repr__(self) -> str:
        return f"<lazy view of {self.origin.spec.name!r}, {self.dtype} {list(self.shape)}>"

    def plan_copy(self, target: torch.Tensor) -> tuple[torch.Tensor, Box] | None:
        """The box that this view is, and `target` in its shape; or None if one read will not do."""
        if self.origin.values is not None or target.is_meta or not self.numel():
            return None
        # Only axes of one element may be broadcast.
        if (1,) * (target.dim() - self.dim()) + self.shape != target.shape:
            return None
        axes = list(zip(self.origin.spec.shape, self.origin.layout.stride(), strict=True))
        firsts = [self.storage_offset() // pitch % size for size, pitch in axes]
        box, strides = [range(first, first + 1) for first in firsts], [1] * len(axes)
        for dim in (dim for dim in range(-self.dim(), 0) if self.shape[dim] > 1):
            count, stride = self.shape[dim], self.stride(dim)
            at = next((i for i, (n, pitch) in enumerate(axes) if n > 1 and pitch <= stride), None)
            if at is None or len(box[at]) > 1:  # it is expanded, or an axis has been split
                return None
            (size, pitch), first = axes[at], firsts[at]
            last = first + (count - 1) * (stride // pitch)
            if stride % pitch or last >= size:  # a diagonal, or axes that have been merged
                return None
            box[at], strides[at] = range(first, last + 1, stride // pitch), target.stride(dim)
        return target.detach().as_strided(shape_of(tuple(box)), strides), tuple(box)

    def fetch(self, whole: bool = False) -> torch.Tensor:
        """Its values. With `whole`, they alias those of the origin's other views."""
        if not whole and self.numel() < self.origin.layout.numel():
            values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            if not self.numel() or self.copy_to(values):
                return values
        return self.origin.fetch().as_strided(self.shape, self.stride(), self.storage_offset())

    def copy_to(self, target: torch.Tensor, spec: Spec | None = None) -> bool:
        """Receives straight into `target`, if that is possible."""
        planned = self.plan_copy(target)
        if planned:
            self.origin.reader.fill(spec or self.origin.spec, *planned)
        return planned is not None

    # These three do not pass through the dispatcher.

    def numpy(self, **options: Any) -> Any:
        return self.fetch(whole=True).numpy(**options)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def data_ptr(self) -> Any:
        return self.fetch(whole=True).data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, reshape() and to() arrive whole. They are views only at times.
        result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        first = args[0]
        if is_view(func) and isinstance(first, LazyTensor):
            views = func(first.layout_in_origin, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: cls(first.origin, view), views)
        if is_download(func, args) and (first.is_meta or args[1].copy_to(first)):
            return first
        if torch.Tag.inplace_view in func.tags and isinstance(first, LazyTensor):
            raise Error("invalid_parameter", f"{func} cannot reshape a remote tensor; clone() it")
        whole = any(isinstance(tensor, LazyTensor) for tensor in written_by(func, args, kwargs))
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.fetch(whole), (args, kwargs))
        return func(*args, **kwargs)

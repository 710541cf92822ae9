"""The arrays that tensors are received into., NumPy's and torch's."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from .boxes import windows
from .errors import Error
from .specs import Spec

STEP_BYTES = 4 << 20  # received at a time, and the size of a pinned buffer

Array = Any  # numpy.ndarray or torch.Tensor
Allocate = Callable[[Spec, Sequence[int]], Array]

_Step = ctypes.c_ubyte * STEP_BYTES
_thread = threading.local()


def torch_dtype(spec: Spec) -> Any:
    import torch

    dtype = getattr(torch, spec.type_name, None)
    if dtype is None:
        raise Error("dtype_required", f"this torch lacks {spec.dtype}, the type of {spec.name!r}")
    return dtype


def _numpy_array(spec: Spec, shape: Sequence[int]) -> Array:
    if not hasattr(numpy, spec.type_name):
        with contextlib.suppress(ImportError):
            import ml_dtypes  # noqa: F401 - it gives NumPy the narrow floats
    try:
        return numpy.empty(shape, spec.type_name)
    except TypeError:
        raise Error(
            "dtype_required",
            f"NumPy lacks {spec.dtype}, the type of {spec.name!r}; pass dtype='f32', or install "
            "ml_dtypes",
        ) from None


def _torch_tensor(device: Any, spec: Spec, shape: Sequence[int]) -> Array:
    import torch

    tensor = torch.empty(shape, dtype=torch_dtype(spec), device=device)
    # Faulting in small pages costs as much as receiving. NumPy asks for huge ones itself.
    if tensor.is_cpu and tensor.nbytes >= STEP_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor


def allocator(framework: str, device: Any) -> Allocate:
    if framework in ("np", "numpy"):
        if str(device) != "cpu":
            raise Error("invalid_parameter", "NumPy has only the device 'cpu'")
        return _numpy_array
    if framework not in ("pt", "torch", "pytorch"):
        raise Error("invalid_parameter", f"framework is 'pt' or 'np', not {framework!r}")
    try:
        import torch
    except ImportError:
        raise Error("invalid_parameter", "install torch, or pass framework='np'") from None
    # Each thread has its own current device, so "cuda" is resolved on the caller's.
    return functools.partial(_torch_tensor, torch.empty(0, device=device).device)


def hand_over(target: Array) -> Array:
    """Called by the array's owner. Returns it in a state for another thread to fill."""
    if isinstance(target, numpy.ndarray):
        return target
    if target.is_cuda:
        import torch

        # Work that is still queued may use this memory, or have used it before it was freed.
        torch.cuda.current_stream(target.device).synchronize()
    return target.detach()


def _bytes_at(address: int, count: int) -> memoryview:
    return memoryview(_Step.from_address(address)).cast("B")[:count]


def device_of(target: Array) -> Any:
    """None for the CPU."""
    return None if isinstance(target, numpy.ndarray) or target.is_cpu else target.device


def is_cuda(device: Any) -> bool:
    """torch gives AMD's GPUs that name too."""
    import torch

    return device.type == "cuda" and not torch.version.hip


def address_of(target: Array, spec: Spec) -> int | None:
    """Where on its device the spec's values can go as they are, if anywhere."""
    if isinstance(target, numpy.ndarray):
        if target.dtype.name != spec.type_name:
            raise TypeError("a NumPy array to fill must be of the tensor's dtype")
        return int(target.ctypes.data) if target.flags.c_contiguous else None
    is_plain = target.is_contiguous() and target.dtype == torch_dtype(spec)
    return int(target.data_ptr()) if is_plain else None


def pinned(count: int) -> Array:
    import torch

    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)


def _strided_steps(target: Array) -> Iterator[memoryview]:
    for window in windows(target.shape, STEP_BYTES // target.itemsize):
        values = numpy.empty_like(target[window], order="C")
        yield _bytes_at(values.ctypes.data, values.nbytes)
        target[window] = values


class _Ring:
    """One thread's buffers for one device. On a GPU, one is received while the other is copied."""

    def __init__(self, device: Any) -> None:
        import torch

        is_cuda = device.type == "cuda"
        self.stream = torch.cuda.Stream(device) if is_cuda else None
        with torch.cuda.stream(self.stream) if is_cuda else contextlib.nullcontext():
            buffers = [
                torch.empty(STEP_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
                for _ in range(1 + is_cuda)
            ]
        self.slots = itertools.cycle(
            [(b, torch.cuda.Event() if is_cuda else None) for b in buffers]
        )

    def receive(self, target: Array, spec: Spec) -> Iterator[memoryview]:
        import torch

        for window in windows(target.shape, STEP_BYTES // spec.item_bytes):
            part = target[window]
            buffer, copied = next(self.slots)
            if copied:
                copied.synchronize()
            count = part.numel() * spec.item_bytes
            yield _bytes_at(buffer.data_ptr(), count)
            values = buffer[:count].view(torch_dtype(spec)).view(part.shape)
            on_stream = torch.cuda.stream(self.stream) if copied else contextlib.nullcontext()
            with torch.inference_mode(), on_stream:
                part.copy_(values, non_blocking=bool(copied))
            if copied:
                copied.record(self.stream)


def _rings() -> dict[Any, _Ring]:
    return _thread.__dict__.setdefault("rings", {})  # type: ignore[no-any-return]


def steps(target: Array, spec: Spec) -> Iterator[memoryview]:
    """Buffers to fill in turn with the target's values, row-major and in the spec's dtype. It may
    be strided and, if it is torch's, of another dtype or on another device. Call `land` afterwards.
    """
    address = None if device_of(target) else address_of(target, spec)
    if address is None and isinstance(target, numpy.ndarray):
        yield from _strided_steps(target)
        return
    if address is None:
        if target.device not in _rings():
            _rings()[target.device] = _Ring(target.device)
        yield from _rings()[target.device].receive(target, spec)
        return
    for at in range(0, target.nbytes, STEP_BYTES):
        yield _bytes_at(address + at, min(STEP_BYTES, target.nbytes - at))


def land() -> None:
    """Waits until all that this thread has received is in its target."""
    for ring in _rings().values():
        if ring.stream:
            ring.stream.synchronize()

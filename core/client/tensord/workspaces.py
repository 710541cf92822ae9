"""Where a thread receives a piece's stored bytes and decodes them: on the CPU, or on a GPU."""

import logging
import threading
from typing import Any

import numpy

from . import kernels, memory
from .boxes import whole
from .errors import Error, bad_response
from .pieces import BUFFER_BYTES, SCRATCH_BYTES, Piece
from .reads import Read
from .recipes import Recipe
from .specs import Spec

CHECKED_ROWS, CHECKED_COLUMNS = 9, 1100  # more than a word of rows, and two tiles of the kernel

_log = logging.getLogger("tensord")
_thread = threading.local()


class Workspace:
    def __init__(self, buffer: memory.Array) -> None:
        self.buffer = memoryview(buffer)
        self._address: int = buffer.ctypes.data

    def decode(self, piece: Piece) -> None:
        """Fills the piece's target from the buffer. Call `memory.land` afterwards."""
        assert piece.part.buffer_bytes <= BUFFER_BYTES
        if fault := kernels.library().td_part_check(piece.part, piece.recipe.native, self._address):
            raise bad_response(f"{piece.read.spec.name!r}: {fault.decode()}")
        self._decode(piece)

    def _decode(self, piece: Piece) -> None:
        raise NotImplementedError


class CpuWorkspace(Workspace):
    def __init__(self) -> None:
        super().__init__(numpy.empty(BUFFER_BYTES, numpy.uint8))
        self._scratch = numpy.empty(SCRATCH_BYTES, numpy.uint8)

    def _decode(self, piece: Piece) -> None:
        read, recipe, size = piece.read, piece.recipe, piece.recipe.item_bytes
        straight = None if memory.device_of(read.target) else piece.straight_address()
        address = straight or self._scratch.ctypes.data
        kernels.library().td_part_decode(
            address, piece.part, recipe.native, recipe.to, self._address
        )
        if straight:
            return
        shape, strides, offset = piece.trim()
        values: memory.Array = numpy.ndarray(
            shape, f"u{size}", self._scratch, offset * size, [size * stride for stride in strides]
        )
        for view in memory.steps(read.target, read.spec):  # there is one, since SCRATCH_BYTES fit
            numpy.ndarray(shape, values.dtype, view)[...] = values


class GpuWorkspace(Workspace):
    """Its stream and all its memory are torch's."""

    def __init__(self, device: Any) -> None:
        import torch

        self._device, self._stream = device, torch.cuda.Stream(device)
        with torch.cuda.stream(self._stream):
            self._pinned = memory.pinned(BUFFER_BYTES)
            self._stored, self._scratch = (
                torch.empty(size, dtype=torch.uint8, device=device)
                for size in (BUFFER_BYTES, SCRATCH_BYTES)
            )
        super().__init__(self._pinned.numpy())

    def _decode(self, piece: Piece) -> None:
        import torch

        read, recipe, end = piece.read, piece.recipe, piece.part.stored_end
        straight = piece.straight_address()
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            self._stored[:end].copy_(self._pinned[:end], non_blocking=True)
            fault = kernels.library().td_part_launch(
                *(straight or self._scratch.data_ptr(), piece.part, recipe.native, recipe.to),
                *(self._stored.data_ptr(), self._device.index or 0, self._stream.cuda_stream),
            )
            if not fault and not straight:
                values = self._scratch.view(memory.torch_dtype(read.spec))
                read.target.copy_(values.as_strided(*piece.trim()))
        self._stream.synchronize()  # the buffer is about to be received into again
        if fault:
            raise kernels.cannot_decode(fault.decode(), "load to the CPU")


def workspace(device: Any) -> Workspace:
    """This thread's, for that GPU or, given None, for the CPU."""
    made: dict[Any, Workspace] = _thread.__dict__.setdefault("workspaces", {})
    if device not in made:
        made[device] = GpuWorkspace(device) if device else CpuWorkspace()
    return made[device]


def _gives_the_cpus_bytes(device: Any, recipe: Recipe, dtype: str) -> bool:
    """Decodes the matrix's last corner on both, from random bytes: NaNs and subnormals too."""
    import torch

    rows, columns = recipe.native.layout.rows, recipe.native.layout.columns
    part = recipe.plan(
        max(rows - CHECKED_ROWS, 0), rows, max(columns - CHECKED_COLUMNS, 0), columns
    )
    random = numpy.random.default_rng(0)
    stored = random.integers(256, size=part.buffer_bytes, dtype=numpy.uint8)
    at = kernels.PLANES.index("group_index")
    if index := part.boxes[at].width:
        groups = -(-columns // recipe.native.layout.planes[1].column_span)
        stored[part.offsets[at] :][:index].view("u4")[:] = random.integers(groups, size=index // 4)

    spec = Spec("the self-check", dtype, (part.bottom - part.top, part.right - part.left))
    wanted = numpy.empty(spec.nbytes, numpy.uint8)
    kernels.library().td_part_decode(
        wanted.ctypes.data, part, recipe.native, recipe.to, stored.ctypes.data
    )
    got = memory.hand_over(torch.zeros(spec.shape, dtype=memory.torch_dtype(spec), device=device))
    workspace(device).buffer[: len(stored)] = stored.data
    workspace(device).decode(Piece(Read(spec, whole(spec.shape), got), recipe, part))
    return bool(got.cpu().view(torch.uint8).numpy().tobytes() == wanted.tobytes())


def decoding_device(read: Read, recipe: Recipe) -> Any:
    """The target's GPU, if that decodes this recipe as the CPU does. Otherwise None."""
    device = memory.device_of(read.target)
    if not device or not memory.is_cuda(device):
        return None
    if device not in recipe.gpu_verdicts:
        try:
            recipe.gpu_verdicts[device] = _gives_the_cpus_bytes(device, recipe, read.spec.dtype)
            if not recipe.gpu_verdicts[device]:
                _log.warning("%s gave other bytes than the CPU, which decodes instead", device)
        except Error as error:
            _log.info("%s cannot decode, so the CPU does: %s", device, error.message)
            recipe.gpu_verdicts[device] = False
    return device if recipe.gpu_verdicts[device] else None

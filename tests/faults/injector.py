"""Steers faults.c inside the program."""

import contextlib
import errno
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from support.daemon import preloading

NONE, ALLOCATION, READ, OPEN, LOOKUP, CHANGE = range(6)
KIND, PLAN = struct.Struct("I"), struct.Struct("i3I")


class Fault(NamedTuple):
    kind: int
    errnum: int  # or, if negative, a signal that is raised before the call
    lasts: bool = False  # later calls fail too


FAULTS = {
    "allocation": Fault(ALLOCATION, errno.ENOMEM),
    "allocations": Fault(ALLOCATION, errno.ENOMEM, lasts=True),
    "read": Fault(READ, errno.EIO),
    "open": Fault(OPEN, errno.EMFILE),
    "stat": Fault(LOOKUP, errno.EIO),
}


class Injector:
    def __init__(self, path: Path) -> None:
        path.write_bytes(bytes(KIND.size + PLAN.size))
        with path.open("r+b") as file:
            self._plan = mmap.mmap(file.fileno(), 0)
        self.env = preloading("faults") | {"TD_FAULTS": str(path)}

    @contextlib.contextmanager
    def failing(self, fault: Fault, number: int) -> Iterator[None]:
        last = 2**32 - 1 if fault.lasts else number
        PLAN.pack_into(self._plan, KIND.size, fault.errnum, number, last, 0)
        KIND.pack_into(self._plan, 0, fault.kind)
        try:
            yield
        finally:
            KIND.pack_into(self._plan, 0, NONE)

    def numbers(self) -> Iterator[int]:
        """0, 1, 2 and so on, until a call of that number was not reached under `failing`."""
        number = 0
        while True:
            yield number
            if PLAN.unpack_from(self._plan, KIND.size)[-1] <= number:
                return
            number += 1

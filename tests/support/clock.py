"""Moves the clock behind a daemon's timeouts, stalls and evictions, through tests/clock."""

import mmap
from collections.abc import Callable
from pathlib import Path

from support.daemon import preloading, wait_until

OFFSET_NS, SWEEPS = range(2)


class Clock:
    """For one daemon, which is started with `env`. Real time passes as well."""

    def __init__(self, path: Path) -> None:
        path.write_bytes(bytes(16))
        with path.open("r+b") as file:
            self._shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.env = preloading("clock") | {"TD_CLOCK": str(path)}

    def advance(self, seconds: float) -> None:
        """Returns once the daemon has checked its connections against the new time."""
        self._shared[OFFSET_NS] += round(seconds * 1e9)
        sweeps = self._shared[SWEEPS]
        wait_until(lambda: self._shared[SWEEPS] >= sweeps + 2)  # the first may have begun earlier

    def advance_until(self, condition: Callable[[], object], seconds: float = 50) -> None:
        """In short steps, since a client counts as silent only from the sweep that notices it."""
        step = 0.25
        for _ in range(round(seconds / step)):
            if condition():
                return
            self.advance(step)
        raise TimeoutError(f"still not true after {seconds} s on the daemon's clock")

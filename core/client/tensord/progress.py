"""A progress bar on standard error."""

import shutil
import sys
import threading
import time

REDRAW_SECONDS = 0.1


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


class Progress:
    """Any thread may advance it. With `is_shown` None, only a terminal gets it."""

    def __init__(self, label: str, total: int, is_shown: bool | None = None, done: int = 0) -> None:
        self._is_shown = bool(sys.stderr and sys.stderr.isatty()) if is_shown is None else is_shown
        self._label = "".join(filter(str.isprintable, label))[-24:]
        self._total, self._done, self._done_before = total, done, done
        self._began_at = self._drawn_at = time.monotonic()
        self._lock = threading.Lock()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._draw("\n")
            self._is_shown = False

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if time.monotonic() > self._drawn_at + REDRAW_SECONDS:
                self._draw("")

    def _draw(self, end: str) -> None:
        if not self._is_shown:
            return
        self._drawn_at = time.monotonic()
        share = self._done / self._total if self._total else 1
        rate = (self._done - self._done_before) / max(self._drawn_at - self._began_at, 1e-6)
        line = (
            f"{self._label} [{'#' * int(20 * share):20}] {share:4.0%} of {size_text(self._total)}, "
            f"{size_text(rate)}/s"
        )
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{line[:width]:{min(width, 79)}}", end=end, file=sys.stderr, flush=True)

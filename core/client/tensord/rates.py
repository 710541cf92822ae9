"""What decode="auto" goes by: how fast a connection receives, and how fast a thread decodes."""

import collections
import math

MEMORY_BYTES = 128 << 20  # what was seen this many bytes ago counts for about a third
TRUSTED_BYTES = 32 << 20  # fewer than these were decoded with cold caches


class Pace:
    """Seconds for each byte, lately. Threads that race here lose a sample at worst."""

    def __init__(self) -> None:
        self._sums = (0.0, 0.0)

    def record(self, count: int, seconds: float) -> None:
        kept, (earlier_count, earlier_seconds) = math.exp(-count / MEMORY_BYTES), self._sums
        self._sums = (earlier_count * kept + count, earlier_seconds * kept + seconds)

    @property
    def count(self) -> float:
        return self._sums[0]

    def seconds_for(self, count: int) -> float:
        seen, seconds = self._sums
        return count * seconds / seen if seen else math.inf


class Rates:
    """Either way of fetching measures the link, so neither has to be tried for its own sake. While
    the daemon decodes, its time counts as the link's, and a slow daemon loses the work again."""

    def __init__(self) -> None:
        self.link = Pace()
        self.decoding: dict[object, Pace] = collections.defaultdict(Pace)

    def favour_client(self, kind: object, stored: int, decoded: int) -> bool:
        """Whether decoding takes less time than receiving the bytes that it saves."""
        pace = self.decoding[kind]
        return stored < decoded and (
            pace.count < TRUSTED_BYTES
            or pace.seconds_for(decoded) < self.link.seconds_for(decoded - stored)
        )

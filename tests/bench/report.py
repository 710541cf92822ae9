"""What a suite measured, and the table that shows it."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

CORES = len(os.sched_getaffinity(0))
THREAD_COUNTS = sorted({1, CORES})  # those that a peer is tried with
Setting = TypeVar("Setting")


@dataclass
class Row:
    work: str
    ours: str
    peer: str
    figure: float
    target: float | None
    unit: str = ""
    at_most: bool = False

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.figure <= self.target if self.at_most else self.figure >= self.target


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def take_turns(
    ours: Callable[[], float], peer: Callable[[], float], rounds: int
) -> tuple[float, float, float]:
    """Medians of our rate, the peer's, and each round's ratio. Turns spread a machine's noise."""
    pairs = [(ours(), peer()) for _ in range(rounds)]
    median = statistics.median
    return median(a for a, _ in pairs), median(b for _, b in pairs), median(a / b for a, b in pairs)


def fastest(
    settings: Iterable[Setting], rate: Callable[[Setting], float], tries: int = 1
) -> Setting:
    """The peer's setting that has the highest median rate. The settings take turns."""
    rates: dict[Setting, list[float]] = {setting: [] for setting in settings}
    for _ in range(tries if len(rates) > 1 else 0):
        for setting, its_rates in rates.items():
            its_rates.append(rate(setting))
    return max(rates, key=lambda setting: statistics.median(rates[setting] or [0]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table_lines(rows: Iterable[Row]) -> Iterator[str]:
    """Markdown, or nothing if there are no rows."""
    for number, row in enumerate(rows):
        if number == 0:
            yield from ["| work | tensord | peer | result | target |", "|---|---|---|---|---|"]
        target = f"{'under ' if row.at_most else ''}{row.target:g}{row.unit}" if row.target else ""
        result = f"{row.figure:.2f}{row.unit}{'' if row.met else ' (missed)'}"
        yield f"| {row.work} | {row.ours} | {row.peer} | {result} | {target} |"

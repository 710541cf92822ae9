"""What a suite measured, and the table that shows it."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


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


def print_table(rows: Iterable[Row]) -> None:
    print("| work | tensord | peer | result | target |\n|---|---|---|---|---|", flush=True)
    for row in rows:
        target = f"{'under ' if row.at_most else ''}{row.target:g}{row.unit}" if row.target else ""
        result = f"{row.figure:.2f}{row.unit}{'' if row.met else ' (missed)'}"
        print(f"| {row.work} | {row.ours} | {row.peer} | {result} | {target} |", flush=True)

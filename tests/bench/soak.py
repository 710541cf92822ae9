"""A long mixed load on loopback. It fails if a body is wrong, or if memory, descriptors or threads
grow."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from faults.load import Load, holdings, wait_until_idle
from faults.shelf import CHANGES, Shelf
from support.daemon import Daemon

PERIODS, CLIENTS = 10, 8
# Caches are small so that they fill within the first periods, which are not judged.
FLAGS = ["--staging-cache", "4M", "--stats-cache", "256K", "--device", "cpu"]
WARM_UP_PERIODS = 2


class Usage(NamedTuple):
    resident_mib: float
    descriptors: float
    threads: float


# How far the last periods may lie above the first: the clients' timing moves each figure a little.
SLACK = Usage(resident_mib=4, descriptors=CLIENTS, threads=4)


def usage_of(daemon: Daemon) -> Usage:
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    resident_kib = int(status.split("VmRSS:")[1].split()[0])
    return Usage(resident_kib / 1024, daemon.descriptors(), daemon.threads())


def median(samples: list[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*samples, strict=True)))


def run_periods(load: Load, seconds: float) -> list[Usage]:
    print("| seconds | bodies verified | GB | resident MiB | descriptors | threads |")
    print("|---|---|---|---|---|---|")
    periods: list[Usage] = []
    start = time.monotonic()
    for number in range(1, PERIODS + 1):
        end, samples = seconds * number / PERIODS, [usage_of(load.daemon)]
        while time.monotonic() - start < end:
            if not load.wait(0.05):
                return periods
            samples.append(usage_of(load.daemon))
        periods.append(now := median(samples))
        print(
            f"| {end:.0f} | {load.counts['right']:,} | {load.counts['bytes'] / 1e9:.1f} "
            f"| {now.resident_mib:.1f} | {now.descriptors:.0f} | {now.threads:.0f} |",
            flush=True,
        )
    return periods


def growth(periods: list[Usage]) -> list[str]:
    early, late = median(periods[WARM_UP_PERIODS:][:3]), median(periods[-3:])
    return [
        f"{name} grew from {before:.1f} to {after:.1f}"
        for name, before, after, slack in zip(Usage._fields, early, late, SLACK, strict=True)
        if after > before + slack
    ]


def soak(root: Path, seconds: float) -> list[str]:
    shelf = Shelf(root)
    with Daemon(root, *FLAGS) as daemon:
        idle = holdings(daemon)
        daemon.get("/healthz", {"Connection": "close"})  # or it would time out meanwhile
        with Load(daemon) as load:
            load.add_clients(shelf, CLIENTS)
            load.add_vanishing_clients(pause=0.02)
            load.add_changes(shelf, CHANGES, every=50)
            load.add_operator(pause=0.5)
            periods = run_periods(load, seconds)
        wait_until_idle(daemon, idle)
        counts = load.counts
        print(
            f"\nNo body was wrong. Of changing models, {counts['refused']:,} requests were refused "
            f"and {counts['cut short']:,} cut short.\nThere were {counts['changes']:,} file "
            f"changes, {counts['rescans']:,} rescans, {counts['reloads']:,} reloads and "
            f"{counts['vanished']:,} clients that vanished.\nThe daemon used "
            f"{daemon.cpu_seconds():.0f} s of CPU, and is back to {idle[0]} descriptors and "
            f"{idle[1]} threads."
        )
    return growth(periods)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run soak", description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=600)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as root:
        findings = soak(Path(root), seconds)
    if findings:
        sys.exit("; ".join(findings))


if __name__ == "__main__":
    main()

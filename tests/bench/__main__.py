"""Runs the suites: every module here named suite_*.py, whose run(scratch) yields rows."""

import argparse
import importlib
import os
import re
import tempfile
from pathlib import Path

from bench.report import print_table


def main() -> None:
    suites = sorted(p.stem.removeprefix("suite_") for p in Path(__file__).parent.glob("suite_*.py"))
    parser = argparse.ArgumentParser(prog="./run bench")
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(suites)}; default: all")
    chosen = parser.parse_args().suite or suites
    if not set(chosen) <= set(suites):
        parser.error(f"the suites are {', '.join(suites)}")

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else 'unknown CPU'}, {len(os.sched_getaffinity(0))} cores")
    for name in chosen:
        print(f"\n{name}:\n")
        with tempfile.TemporaryDirectory(prefix="tensord-bench-") as scratch:
            os.chmod(scratch, 0o755)  # nginx's workers drop root
            print_table(importlib.import_module(f"bench.suite_{name}").run(Path(scratch)))


main()

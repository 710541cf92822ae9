"""Runs the suites: every module here named suite_*.py, whose run(scratch) yields rows."""

import argparse
import importlib
import os
import platform
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

from bench import chart, page
from bench.report import CORES, counted, table_lines
from support.daemon import Daemon


def describe_machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    with tempfile.TemporaryDirectory() as empty, Daemon(empty) as daemon:
        isa = daemon.get("/info").json()["isa"]
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return (
        f"The machine has {counted(CORES, 'core')} ({cpu[1] if cpu else platform.machine()}, "
        f"instruction set `{isa}`), and runs {system} with Linux "
        f"{platform.release().partition('-')[0]}."
    )


def run_suite(name: str) -> list[str]:
    """Prints its table as it goes, and returns the lines."""
    print(f"\n{name}:\n", flush=True)
    lines, start = [], time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="tensord-bench-") as scratch:
        os.chmod(scratch, 0o755)  # nginx's workers drop root
        rows = importlib.import_module(f"bench.suite_{name}").run(Path(scratch))
        for line in table_lines(rows):
            print(line, flush=True)
            lines.append(line)
    print(f"\nThat took {time.perf_counter() - start:.0f} s.", flush=True)
    return lines


def main() -> None:
    suites = sorted(p.stem.removeprefix("suite_") for p in Path(__file__).parent.glob("suite_*.py"))
    parser = argparse.ArgumentParser(prog="./run bench")
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(suites)}; default: all")
    parser.add_argument(
        "--write", action="store_true", help="put the tables and their chart in docs/performance.md"
    )
    args = parser.parse_args()
    if not set(args.suite) <= set(suites):
        parser.error(f"the suites are {', '.join(suites)}")

    results, failed = {"machine": [describe_machine()]}, []
    print(*results["machine"])
    for name in args.suite or suites:
        try:
            results[name] = run_suite(name)
        except Exception:  # the other suites' minutes should not be lost
            traceback.print_exc()
            failed.append(name)
    if args.write:
        page.write_results(results)
        chart.main()
    if failed:
        sys.exit(f"these suites failed: {', '.join(failed)}")


main()

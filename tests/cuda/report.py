#!/usr/bin/env python3
"""Checks and measures a bundle on this machine's GPU, and prints one report.

The exit status is 0 if every step passed, 1 if one failed, and 3 if the rest passed but something
was left out because there is no GPU.
"""

import argparse
import contextlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from support.gpus import card  # noqa: E402

# The characters of all steps' details together, and the least and the most that one step gets.
DETAILS, LEAST_DETAIL, MOST_DETAIL = 9000, 600, 4000
GRACE_SECONDS = 3  # for an interrupted step to say where it was
PASSED, FAILED, LEFT_OUT = 0, 1, 3


@dataclass
class Findings:
    results: list[str]
    causes: list[str]  # shown if the step failed
    skips: Sequence[str] = ()


def lines_of(log: Path) -> list[str]:
    return [line for line in log.read_text(errors="replace").splitlines() if line.strip()]


def matching(pattern: str, lines: list[str]) -> list[str]:
    return [line for line in lines if re.search(pattern, line)]


def read_parity(log: Path) -> Findings:
    lines = lines_of(log)
    results = matching(r"^(opened|PASSED|FAILED)|^=+ \w+ SUMMARY", lines)
    return Findings(results, matching(r"DIFFER|^=+ +\S|(?i:error|warn)", lines) or lines[-5:])


def read_pytest(log: Path) -> Findings:
    lines, junit = lines_of(log), log.with_suffix(".xml")
    found: dict[str, dict[str, list[str]]] = {"failure": {}, "error": {}, "skipped": {}}
    for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
        for outcome in (child for child in case if child.tag in found):
            said = matching(r"^E ", (outcome.text or "").splitlines())[:3]
            cause = " ".join(" ".join(said or [outcome.get("message", "")]).split())[:300]
            found[outcome.tag].setdefault(cause, []).append(case.get("name", ""))

    def listed(tag: str) -> list[str]:
        return [
            f"{tag}, {len(names)} such as {names[0]}: {why}" for why, names in found[tag].items()
        ]

    causes = listed("error") + listed("failure")
    return Findings(lines[-1:], causes or lines[-5:-1], listed("skipped"))


def read_benchmark(log: Path) -> Findings:
    lines = lines_of(log)
    return Findings(matching(r"^\|", lines), matching(r"^[^|]", lines)[-6:])


@dataclass
class Step:
    name: str
    seconds: float
    command: list[str]
    read: Callable[[Path], Findings]
    needs_gpu: bool = True


def sanitizer(tool: str) -> Step:
    folders = os.environ["PATH"] + ":/usr/local/cuda/bin"
    program = shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer"
    command = [program, "--tool", tool, "--error-exitcode", "1", "--print-limit", "20"]
    return Step(tool, 120, [*command, PARITY, "0", "32"], read_parity)


def tests(name: str, seconds: float, *arguments: str) -> Step:
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--durations=5"]
    return Step(name, seconds, [*command, *arguments], read_pytest, needs_gpu=False)


def benchmark(name: str, seconds: float, suite: str) -> Step:
    return Step(name, seconds, [sys.executable, "-m", "bench", suite], read_benchmark)


PARITY = str(ROOT / "build/tests/cuda/cuda_parity")
DAEMON_TESTS = "tests/e2e/tensors/test_cuda.py"
CLIENT_TESTS = [
    f"tests/e2e/client/test_{name}.py" for name in ("decode", "load", "lazy", "from_pretrained")
]
# The steps of a stage run at once. One that measures time or the card's memory runs alone.
# The stages' limits and grace periods add up to less than eight minutes.
STAGES = [
    [Step("parity", 70, ["stdbuf", "-oL", PARITY], read_parity)],
    [
        sanitizer("memcheck"),
        sanitizer("racecheck"),
        tests("client-tests", 120, *CLIENT_TESTS, "-k", "a_gpu"),
    ],
    [tests("daemon-tests", 80, DAEMON_TESTS, "-k", "hardware or without_a_gpu")],
    [benchmark("daemon-bench", 100, "cuda")],
    [benchmark("client-bench", 90, "cuda_client")],
]


def environment(scratch: str) -> dict[str, str]:
    return os.environ | {
        "PATH": f"{ROOT / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(str(ROOT / folder) for folder in ("tests", "core/client", "site")),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "TD_BUILD": str(ROOT / "build"),
        "TD_LIBGGML": str(ROOT / "ggml/libggml-base.so"),
        "TMPDIR": scratch,
    }


class Run:
    """A step's processes, in a group of their own so that none outlives the step."""

    def __init__(self, step: Step, logs: Path, scratch: str) -> None:
        self.step, self.log = step, logs / f"{step.name}.log"
        self.seconds, self.timed_out, self.ended = 0.0, False, False
        junit = self.log.with_suffix(".xml")
        junit.unlink(missing_ok=True)
        self._start = time.monotonic()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                ["env", *step.command],  # so that a missing program is the step's own failure
                cwd=ROOT,
                env=environment(scratch) | {"PYTEST_ADDOPTS": f"--junitxml='{junit}'"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        if not self.ended:
            self._signal(signal.SIGKILL)
        self.ended = True

    def watch(self) -> None:
        self.seconds = time.monotonic() - self._start
        if self.process.poll() is not None or self.seconds > self.step.seconds + GRACE_SECONDS:
            self.end()
        elif self.seconds > self.step.seconds and not self.timed_out:
            self.timed_out = True
            self._signal(signal.SIGINT)


def run_stage(steps: list[Step], logs: Path) -> list[Run]:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        os.chmod(scratch, 0o755)  # nginx's workers drop root
        runs = [Run(step, logs, scratch) for step in steps]
        for run in runs:
            stack.callback(run.end)
        while running := [run for run in runs if not run.ended]:
            time.sleep(0.05)
            for run in running:
                run.watch()
    return runs


def judge(run: Run, has_gpu: bool) -> tuple[int, str, list[str]]:
    """The status, the verdict and the details."""
    found, took = run.step.read(run.log), f"{run.seconds:.0f} s"
    if run.timed_out:
        return FAILED, f"FAILED, stopped at its time limit, {took}", found.results + found.causes
    if code := run.process.returncode:
        return FAILED, f"FAILED with exit status {code}, {took}", found.results + found.causes
    details = [*found.results, *found.skips]
    if found.skips and has_gpu:
        return FAILED, f"FAILED, because tests were skipped, {took}", details
    if found.skips:
        return LEFT_OUT, f"passed, with tests left out, {took}", details
    return PASSED, f"passed, {took}", details


def outcomes(
    stages: list[list[Step]], logs: Path, has_gpu: bool
) -> Iterator[tuple[str, int, str, list[str]]]:
    for stage in stages:
        for step in stage:
            if step.needs_gpu and not has_gpu:
                yield step.name, LEFT_OUT, "left out, because there is no GPU", []
        for run in run_stage([step for step in stage if has_gpu or not step.needs_gpu], logs):
            yield run.step.name, *judge(run, has_gpu)


def print_machine(gpu: str | None) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"tensord at {(ROOT / 'VERSION').read_text().strip()}")
    print(f"GPU: {gpu or 'none'}")
    print(f"CPU: {cpu[1] if cpu else platform.machine()}, {len(os.sched_getaffinity(0))} cores")
    print(f"Linux {platform.release()}, Python {platform.python_version()}", flush=True)


def parse_arguments() -> tuple[list[list[Step]], Path]:
    names = [step.name for stage in STAGES for step in stage]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--logs", type=Path, default=ROOT / "logs", help="folder for the full logs")
    parser.add_argument("--limit", type=float, help="seconds for each step, in place of its own")
    given = parser.parse_intermixed_args()
    chosen = given.step or names
    if not set(chosen) <= set(names):
        parser.error(f"the steps are {', '.join(names)}")
    stages = [
        [
            replace(each, seconds=given.limit or each.seconds)
            for each in stage
            if each.name in chosen
        ]
        for stage in STAGES
    ]
    return stages, given.logs.resolve()


def main() -> int:
    stages, logs = parse_arguments()
    logs.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # both then end the running steps
        signal.signal(number, signal.default_int_handler)
    start, gpu = time.monotonic(), card()
    print_machine(gpu)
    statuses, spare = set(), DETAILS - LEAST_DETAIL * sum(map(len, stages))
    for name, status, verdict, details in outcomes(stages, logs, gpu is not None):
        statuses.add(status)
        text, room = "\n".join(details), min(LEAST_DETAIL + spare, MOST_DETAIL)
        if len(text) > room:
            text = text[: room - 4] + " ..."
        spare += LEAST_DETAIL - len(text)
        print(f"\n## {name}: {verdict}\n{text}".rstrip(), flush=True)
    for junit in logs.glob("*-tests.xml"):
        junit.unlink()
    status = FAILED if FAILED in statuses else max(statuses)
    verdict = {PASSED: "PASSED", FAILED: "FAILED", LEFT_OUT: "INCOMPLETE"}[status]
    print(f"\n{verdict} in {time.monotonic() - start:.0f} s. The full logs are in {logs}")
    return status


if __name__ == "__main__":
    sys.exit(main())

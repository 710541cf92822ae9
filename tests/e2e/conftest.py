"""Fixtures for the daemon, and for oracles and files that a machine may lack."""

import collections
import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.clock import Clock
from support.daemon import ROOT, Daemon
from support.ggml import Ggml, library_path
from support.programs import lacking
from support.proxy import Proxy


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip. pytest's own -rs gives one for each place in the code."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in skipped
    )
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"skipped {count}: {reason}", yellow=True)


@pytest.fixture
def serve():
    """Starts daemons, and checks after the test that each exits with 0."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Daemon(*args, **options))


@pytest.fixture
def proxy(daemon):
    """In front of the module's own fixture `daemon`."""
    with Proxy(daemon.port) as running:
        yield running


@pytest.fixture
def clock(tmp_path_factory):
    """Start the daemon with env=clock.env."""
    return Clock(tmp_path_factory.mktemp("clock") / "shared")


@pytest.fixture(scope="session")
def ggml():
    if not library_path():
        lacking("libggml", "install micromamba and use ./run test, or set TD_LIBGGML")
    return Ggml(library_path())


@pytest.fixture(scope="session")
def torch():
    try:
        import torch
    except ImportError:
        lacking("torch", "run with TD_WITH_TORCH=1")
    return torch


@pytest.fixture(scope="session")
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    return "cuda"


@pytest.fixture(scope="session")
def run_transformers(tmp_path_factory):
    """Runs `script SERVED RESULT *arguments` as a client of a new daemon, and returns the JSON that
    it writes to RESULT. The daemon serves the empty folder SERVED, and `roots`."""
    if not importlib.util.find_spec("transformers"):
        lacking("torch", "run with TD_WITH_TORCH=1")
    from support.hub import client_environment

    def run(script, arguments, roots=()):
        scratch, served = tmp_path_factory.mktemp("client"), tmp_path_factory.mktemp("served")
        with Daemon(served, *roots) as daemon:
            subprocess.run(
                [sys.executable, script, served, scratch / "result", *arguments],
                env=client_environment(daemon, scratch) | {"PYTHONPATH": str(ROOT / "tests")},
                cwd=scratch,
                check=True,
                timeout=900,
            )
        return json.loads((scratch / "result").read_text())

    return run


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("TD_CORPUS"):
        lacking("corpus", "set TD_CORPUS to a directory of outside files with an expected.json")
    return Path(os.environ["TD_CORPUS"])


@pytest.fixture(scope="session")
def hub_file():
    """hub_file(repo, name) is that file's path in the Hugging Face cache."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    @functools.cache
    def fetch(repo, name):
        cached = try_to_load_from_cache(repo, name)
        try:
            return Path(cached if isinstance(cached, str) else hf_hub_download(repo, name))
        except Exception as error:
            return error

    def file(repo, name):
        path = fetch(repo, name)
        if isinstance(path, Exception):
            lacking("hub", f"cannot fetch {repo}/{name} ({type(path).__name__})")
        return path

    return file

"""Fixtures for the daemon, and for oracles and files that a machine may lack."""

import contextlib
import functools
import os
from pathlib import Path

import pytest

from support.clock import Clock
from support.daemon import Daemon
from support.ggml import Ggml, library_path
from support.programs import lacking


@pytest.fixture
def serve():
    """Starts daemons, and checks after the test that each exits with 0."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Daemon(*args, **options))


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

"""transformers loads from the daemon what it loads from disk. The checks are in hub_loads.py."""

import contextlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import ROOT, Daemon
from support.hub import client_environment
from support.programs import lacking

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
PUBLISHED = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google/flan-t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
]


def fetch(hub_file, repo):
    """The repo's snapshot in the Hugging Face cache."""
    return [hub_file(repo, name) for name in FILES][0].parent


@pytest.fixture(scope="module")
def raised(tmp_path_factory, hub_file):
    if not importlib.util.find_spec("transformers"):
        lacking("torch", "run with TD_WITH_TORCH=1")
    snapshots = {}
    for repo in PUBLISHED:
        with contextlib.suppress(pytest.skip.Exception):  # its own test says so
            snapshots[repo] = fetch(hub_file, repo)
    scratch, served = tmp_path_factory.mktemp("client"), tmp_path_factory.mktemp("served")
    with Daemon(served, *{path.parents[2] for path in snapshots.values()}) as daemon:
        subprocess.run(
            [sys.executable, Path(__file__).with_name("hub_loads.py"), served, scratch / "raised"]
            + [f"{repo}={path}" for repo, path in snapshots.items()],
            env=client_environment(daemon, scratch) | {"PYTHONPATH": str(ROOT / "tests")},
            cwd=scratch,
            check=True,
            timeout=600,
        )
    return json.loads((scratch / "raised").read_text())


@pytest.mark.parametrize("repo", PUBLISHED)
def test_a_published_model_gives_the_same_outputs(raised, hub_file, repo):
    fetch(hub_file, repo)
    assert raised[repo] is None, raised[repo]


@pytest.mark.parametrize("stored_as", ["tied_bin", "sharded_bin", "fp8", "gptq"])
def test_virtual_revisions_load_as_the_real_values(raised, stored_as):
    assert raised[stored_as] is None, raised[stored_as]

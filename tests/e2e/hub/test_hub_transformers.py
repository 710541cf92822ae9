"""transformers loads from the daemon what it loads from disk. The checks are in hub_loads.py."""

import contextlib
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.external]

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
def raised(run_transformers, hub_file):
    snapshots = {}
    for repo in PUBLISHED:
        with contextlib.suppress(pytest.skip.Exception):  # its own test says so
            snapshots[repo] = fetch(hub_file, repo)
    return run_transformers(
        Path(__file__).with_name("hub_loads.py"),
        [f"{repo}={path}" for repo, path in snapshots.items()],
        roots={path.parents[2] for path in snapshots.values()},
    )


@pytest.mark.parametrize("repo", PUBLISHED)
def test_a_published_model_gives_the_same_outputs(raised, hub_file, repo):
    fetch(hub_file, repo)
    assert raised[repo] is None, raised[repo]


@pytest.mark.parametrize("stored_as", ["tied_bin", "sharded_bin", "fp8", "gptq"])
def test_virtual_revisions_load_as_the_real_values(raised, stored_as):
    assert raised[stored_as] is None, raised[stored_as]

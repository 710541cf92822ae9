"""Stores that `tensord publish` has made, read as the Hub's client reads them."""

import hashlib
import re
from pathlib import Path

from huggingface_hub import scan_cache_dir, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.sha import git_hash

from support.daemon import tensord
from support.hub import contents

REPO, FOLDER = "acme/llama", "models--acme--llama"


def publish(source: Path, store: Path, *options: object) -> str:
    """Returns the commit."""
    result = tensord("publish", source, store, REPO, *options)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"[0-9a-f]{40}\n", result.stdout)
    return result.stdout.strip()


def read(store: Path, revision: str = "main") -> dict[str, bytes] | None:
    """The files of a revision, if it exists."""
    try:
        folder = snapshot_download(REPO, revision=revision, cache_dir=store, local_files_only=True)
    except LocalEntryNotFoundError:
        return None
    return contents(folder)


def assert_tidy(store: Path) -> None:
    """The client finds no fault, and the repo holds only blobs that are sound and in use."""
    cache = scan_cache_dir(store)
    assert not cache.warnings
    (repo,) = cache.repos
    assert {path.name for path in repo.repo_path.iterdir()} == {"blobs", "refs", "snapshots"}
    used = {file.blob_path for revision in repo.revisions for file in revision.files}
    assert used == set((repo.repo_path / "blobs").iterdir())
    for blob in used:
        data = blob.read_bytes()
        assert blob.name in (hashlib.sha256(data).hexdigest(), git_hash(data))

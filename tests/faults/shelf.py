"""Models whose files keep changing among a few known versions of one size."""

import io
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.containers import raws
from support.files import write_gguf, write_safetensors

Version = dict[str, NDArray[Any]]

ROWS, COLUMNS = 256, 1024
STEADY = "steady.safetensors"
CHANGING = ["plain.safetensors", "deep/er/other.gguf", "staged.npz"]


def _version(seed: int) -> Version:
    rng = np.random.default_rng(seed)
    return {
        "weight": rng.standard_normal((ROWS, COLUMNS)).astype("f2"),
        "bias": rng.standard_normal(COLUMNS).astype("f4"),
    }


def _encode(name: str, version: Version, scratch: Path) -> bytes:
    if name.endswith(".npz"):
        archive = io.BytesIO()
        np.savez_compressed(archive, allow_pickle=False, **version)
        return archive.getvalue()
    write = write_gguf if name.endswith(".gguf") else write_safetensors
    return write(scratch, raws(version)).read_bytes()


class Shelf:
    def __init__(self, root: Path) -> None:
        self.root, self._new = root, root / ".new"
        self.versions = [_version(seed) for seed in range(3)]
        self._files = {
            name: [_encode(name, version, self._new) for version in self.versions]
            for name in [STEADY, *CHANGING]
        }
        self.restore()

    def restore(self) -> None:
        for name, files in self._files.items():
            self._rename_in(self.root / name, files[0])

    def _rename_in(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._new.write_bytes(content)
        self._new.rename(path)

    def change(self, how: str, rng: random.Random) -> None:
        """Damages a file, or if the last change did, gives it a version."""
        damaged = [name for name in CHANGING if not self._is_whole(name)]
        name = rng.choice(damaged or CHANGING)
        path, content = self.root / name, rng.choice(self._files[name])
        if how == "replace" or damaged:
            self._rename_in(path, content)
        elif how == "copy over":
            path.write_bytes(content)
        elif how == "truncate outside weight":
            os.truncate(path, rng.choice([0, len(content) - rng.randint(1, COLUMNS)]))
        elif how == "truncate":
            os.truncate(path, rng.choice([0, rng.randrange(len(content))]))
        else:
            assert how == "delete"
            path.unlink()

    def _is_whole(self, name: str) -> bool:
        path = self.root / name
        return path.exists() and path.stat().st_size in map(len, self._files[name])


# These leave alone the pages that sendfile has queued. A quick copy can also beat its guard.
SAFE_FOR_SENDFILE = ["replace", "truncate outside weight", "delete"]
CHANGES = [*SAFE_FOR_SENDFILE, "copy over", "truncate"]

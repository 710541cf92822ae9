"""Token files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path


def token(name: str) -> str:
    """As the docs make one, but the same each time."""
    return "hf_" + hashlib.sha256(name.encode()).hexdigest()


def bearer(name: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token(name)}"}


def write_tokens(path: Path, scopes: Mapping[str, str | None]) -> Path:
    lines = (
        f"{token(name)} name={name}" + (f" models={globs}" if globs else "")
        for name, globs in scopes.items()
    )
    path.write_text("\n".join(lines) + "\n")
    return path

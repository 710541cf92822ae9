"""Repos on disk, and the Hub's client pointed at the daemon."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import HfApi, constants
from safetensors.numpy import save

from support.daemon import Daemon, environment

constants.HF_HUB_DISABLE_TELEMETRY = True  # which would ask the public Hub, whatever the endpoint


def client(daemon: Daemon, token: str | bool = False) -> Any:
    return HfApi(endpoint=daemon.url + "/hf", token=token)


def client_environment(daemon: Daemon, home: Path) -> dict[str, str]:
    """For a process that has an empty cache, and talks to the daemon alone."""
    inherited = {k: v for k, v in environment().items() if not k.startswith("HF_")}
    return inherited | {
        "HF_ENDPOINT": daemon.url + "/hf",
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "DISABLE_SAFETENSORS_CONVERSION": "1",
    }


def weights(first: int = 0) -> bytes:
    """A safetensors file, too large for a small answer."""
    values = np.arange(first, first + 50_000, dtype=np.float32)
    return bytes(save({"w": values, "b": np.ones(3, np.int64)}))


def write(directory: Path, files: Mapping[str, bytes]) -> Path:
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def cache_snapshot(
    cache: Path, repo: str, commit: str, files: Mapping[str, bytes], is_main: bool = True
) -> Path:
    """Adds a snapshot as the Hub's client does, and returns the repo's folder."""
    root = cache / ("models--" + repo.replace("/", "--"))
    for name, content in files.items():
        blob = root / "blobs" / hashlib.sha256(content).hexdigest()
        if not blob.exists():
            write(blob.parent, {blob.name: content})
        link = root / "snapshots" / commit / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    if is_main:
        write(root, {"refs/main": commit.encode()})
    return root


def rewrite(path: Path, content: bytes) -> None:
    """In place, with the same size and mtime."""
    before = path.stat()
    assert len(content) == before.st_size
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def contents(directory: Path | str) -> dict[str, bytes]:
    """Without the client's own notes."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    found = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
    return {name: data for name, data in found.items() if not name.startswith(".cache/")}


PLAIN = {"config.json": b"{}", "model.safetensors": weights()}
EMBEDDER = PLAIN | {
    "1_Pooling/config.json": b'{"pooling_mode_mean_tokens": true}',
    "2_Dense/config.json": b'{"in_features": 3}',
    "2_Dense/model.safetensors": weights(1),
    "additional_chat_templates/tool use+.jinja": b"{{ tools }}",
    "extras/deep/é #1.safetensors": weights(2),
    "merges.txt": b"",
    "modeling_acme.py": b"import torch",
    "modules.json": b"[]",
    "README.md": b"# Embedder",
}
PIPELINE = {
    "model_index.json": b'{"_class_name": "Pipeline"}',
    "scheduler/scheduler_config.json": b"{}",
    "tokenizer/vocab.json": b"{}",
    "unet/config.json": b"{}",
    "unet/diffusion_pytorch_model.fp16.safetensors": weights(3),
    "unet/diffusion_pytorch_model.safetensors": weights(4),
}

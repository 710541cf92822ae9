"""Indexing, beside the reference readers, and how soon a change on disk shows."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf

from bench.report import Row, take_turns
from support import files
from support.daemon import Daemon, tensord, wait_until
from support.files import Raw, write_gguf, write_safetensors

TOKENS = 150_000


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def vocabulary_row(scratch: Path) -> Row:
    keys = {
        "tokenizer.ggml.tokens": (files.ARRAY, (files.STRING, [f"tok{i}" for i in range(TOKENS)])),
        "tokenizer.ggml.merges": (files.ARRAY, (files.STRING, [f"t {i}" for i in range(TOKENS)])),
    }
    tensors = {f"blk.{i}.weight": Raw("F16", (64, 64), 8192) for i in range(300)}
    path = write_gguf(scratch / "vocabulary.gguf", tensors, keys)
    ours, theirs, ratio = take_turns(
        lambda: seconds(lambda: tensord("inspect", path).check_returncode()),
        lambda: seconds(lambda: gguf.GGUFReader(path)),
        3,
    )
    work = "GGUF with 150,000 tokens and merges: `inspect`, against `gguf.GGUFReader`"
    return Row(work, f"{ours * 1e3:.1f} ms", f"{theirs:.1f} s", 1 / ratio, 100)


def change_row(scratch: Path) -> Row:
    tensors = {f"layers.{i}.weight": Raw("F16", (8,), 16) for i in range(100)}
    for number in range(1000):
        write_safetensors(scratch / "live" / f"{number}" / "model.safetensors", tensors)
    with Daemon(scratch / "live", "--rescan-interval", 0) as daemon:
        daemon.models()

        def appear(name: str) -> float:
            write_safetensors(scratch / "live" / name / "model.safetensors", tensors)
            return seconds(lambda: wait_until(lambda: daemon.get(f"/models/{name}").status == 200))

        slowest = max(appear(f"new{number}") for number in range(5))
    return Row(
        "a new model shows among 1,000, slowest of 5", "", "", slowest, 2, " s", at_most=True
    )


def run(scratch: Path) -> Iterator[Row]:
    yield vocabulary_row(scratch)
    yield change_row(scratch)

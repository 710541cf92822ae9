"""Indexing, beside the reference readers, and how soon a change on disk shows."""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gguf
from safetensors import safe_open

from bench.report import THREAD_COUNTS, Row, counted, fastest, seconds, take_turns
from support import files
from support.daemon import BINARY, Daemon, tensord, wait_until
from support.files import Raw, write_gguf, write_safetensors

TOKENS = 150_000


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
        1,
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


def write_models(root: Path, count: int) -> list[Path]:
    parts = [f"self_attn.{p}_proj" for p in "qkvo"] + [
        f"mlp.{p}_proj" for p in ("gate", "up", "down")
    ]
    parts += ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm"]
    names = [f"model.layers.{layer}.{part}.weight" for layer in range(50) for part in parts]
    tensors = {name: Raw("F16", (4, 8), 64) for name in sorted(names)}
    first = write_safetensors(root / "0" / "model.safetensors", tensors)
    for number in range(1, count):
        shutil.copytree(first.parent, root / str(number))
    return list(root.glob("*/*"))


def index(root: Path, count: int, binary: Path = BINARY) -> tuple[float, int]:
    """The seconds from launch until the models can be asked for, and the peak memory."""
    start = time.perf_counter()
    with Daemon(root, binary=binary) as daemon:
        total = daemon.get("/models", limit=1).json()["total"]
        elapsed = time.perf_counter() - start
        assert total == count
        return elapsed, daemon.peak_resident_bytes()


def count_keys(path: Path) -> int:
    with safe_open(path, "numpy") as file:
        return len(file.keys())


def scale_rows(scratch: Path) -> Iterator[Row]:
    many, few, none = scratch / "many", scratch / "few", scratch / "none"
    paths = write_models(many, 3000)
    write_models(few, 300)
    none.mkdir()

    def list_keys(workers: int) -> float:
        """In processes, since safe_open holds the GIL. Starting them is not timed."""
        with ProcessPoolExecutor(workers) as pool:
            assert pool.submit(count_keys, paths[0]).result() == 500
            return seconds(lambda: list(pool.map(count_keys, paths, chunksize=100)))

    workers = fastest(THREAD_COUNTS, lambda workers: 1 / list_keys(workers))
    ours, theirs, ratio = take_turns(lambda: index(many, 3000)[0], lambda: list_keys(workers), 5)
    work = "3,000 models of 500 tensors, against `safe_open().keys()`"
    peer = f"{counted(workers, 'worker')}, {theirs:.2f} s"
    yield Row(work, f"{ours:.2f} s", peer, 1 / ratio, 2)

    large, small, ratio = take_turns(lambda: index(many, 3000)[0], lambda: index(few, 300)[0], 5)
    yield Row(
        "time for 3,000 models, against 300",
        f"{large:.2f} s",
        f"{small:.2f} s",
        ratio,
        10,
        at_most=True,
    )
    large, small, empty = (index(*each)[1] for each in [(many, 3000), (few, 300), (none, 0)])
    sizes = f"{large / 2**20:.0f} MiB", f"{small / 2**20:.0f} MiB"
    yield Row(
        "peak resident memory for 3,000 models, against 300",
        *sizes,
        large / small,
        10,
        at_most=True,
    )
    each = (large - empty) / (3000 * 500)
    yield Row("memory for a tensor", "", "", each, 200, " bytes", at_most=True)


def run(scratch: Path) -> Iterator[Row]:
    yield vocabulary_row(scratch)
    yield change_row(scratch)
    yield from scale_rows(scratch)

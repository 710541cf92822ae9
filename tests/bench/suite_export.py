"""Exports, and `convert` beside the Python that people would write in its place.

The peers are timed in this process, after their imports; tensord's time includes its start.
"""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.numpy

from bench.load import bytes_per_second
from bench.report import THREAD_COUNTS, Row, counted, fastest, take_turns
from bench.suite_http import MIB, WIDTH, length_of, weights
from support.containers import assert_same_tensors, read_safetensors
from support.daemon import Daemon, tensord
from support.files import Raw, write_gguf, write_safetensors
from support.ggml import Ggml, library_path
from support.numbers import NUMPY_TYPES

TENSORS, ROWS = 16, 4096  # 512 MiB as f16
ROUNDS = 5


def memory_row(scratch: Path) -> Row:
    tensors = {f"w{i}": Raw("BF16", (WIDTH, WIDTH), 32 * MIB) for i in range(64)}
    with Daemon(write_safetensors(scratch / "large.safetensors", tensors)) as daemon:
        target = "/models/large/export?dtype=f32"
        bytes_per_second(daemon.port, target, length_of(daemon, target), 0)
        peak = daemon.peak_resident_bytes() / MIB
    return Row(
        "peak resident memory, exporting 4 GiB converted", "", "", peak, 64, " MiB", at_most=True
    )


def planning_row(scratch: Path) -> Row:
    name = "model.layers.{}.mlp.experts.{}.up_proj.weight"
    tensors = {name.format(*divmod(i, 1000)): Raw("BF16", (8, 8), 128) for i in range(100_000)}
    with Daemon(write_safetensors(scratch / "many.safetensors", tensors)) as daemon:
        daemon.models()
        before, times, peaks = daemon.peak_resident_bytes(), [], []
        for number in range(ROUNDS):  # each glob matches all, and is a plan of its own
            start = time.perf_counter()
            length_of(daemon, f"/models/many/export?dtype=f32&match=[m{number}]*")
            times.append(time.perf_counter() - start)
            peaks.append(daemon.peak_resident_bytes())
    memory = f"{(peaks[0] - before) / MIB:.0f} MiB"  # the plans are kept, so later peaks add up
    work = "planning an export of 100,000 tensors"
    return Row(work, memory, "", float(np.median(times)), 0.5, " s", at_most=True)


def convert_row(work: str, source: Path, peer: Callable[[Path, int], None], target: float) -> Row:
    """`peer` is given the file to write, and a number of threads."""

    def ours(out: Path, _: int) -> None:
        tensord("convert", source, out, "--dtype", "f16").check_returncode()

    def rate(convert: Callable[[Path, int], None], out: Path, threads: int = 0) -> float:
        out.unlink(missing_ok=True)
        os.sync()  # or each would wait for the other's dirty pages
        start = time.perf_counter()
        convert(out, threads)
        return 1 / (time.perf_counter() - start)

    outs = source.with_name("ours.safetensors"), source.with_name("peer.safetensors")
    threads = fastest(THREAD_COUNTS, lambda threads: rate(peer, outs[1], threads))
    mine, theirs, ratio = take_turns(
        lambda: rate(ours, outs[0]), lambda: rate(peer, outs[1], threads), ROUNDS
    )
    assert_same_tensors(*(read_safetensors(out.read_bytes()).tensors for out in outs))
    cells = f"{1 / mine:.2f} s", f"{counted(threads, 'thread')}, {1 / theirs:.2f} s"
    return Row(work, *cells, ratio, target)


def torch_rows(scratch: Path) -> Iterator[Row]:
    try:
        import torch
        from safetensors.torch import load_file, save_file
    except ImportError:
        print("(BF16 to f16 is skipped: it needs torch)")
        return

    def load_cast_save(out: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        save_file({name: tensor.half() for name, tensor in load_file(source).items()}, out)

    tensor = Raw("BF16", (ROWS, WIDTH), weights(ROWS).astype(NUMPY_TYPES["BF16"]).tobytes())
    source = write_safetensors(scratch / "m.safetensors", {f"w{i}": tensor for i in range(TENSORS)})
    yield convert_row(
        "`convert` of BF16 to f16, against safetensors and torch", source, load_cast_save, 2
    )


def gguf_rows(scratch: Path) -> Iterator[Row]:
    path = library_path()
    if not path:
        print("(GGUF to f16 is skipped: it needs libggml)")
        return

    def to_halves(tensor: Any) -> tuple[str, Any]:
        return tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float16)

    def dequantize_save(out: Path, threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            halves = dict(pool.map(to_halves, gguf.GGUFReader(source).tensors))
        safetensors.numpy.save_file(halves, out)

    q4, q6 = (
        Raw(dtype, (ROWS, WIDTH), Ggml(path).quantize(dtype, weights(ROWS // 16)) * 16)
        for dtype in ("Q4_K", "Q6_K")
    )
    tensors = {f"w{i}": q4 if i % 4 else q6 for i in range(TENSORS)}
    source = write_gguf(scratch / "m.gguf", tensors)
    yield convert_row(
        "`convert` of Q4_K and Q6_K to f16, against `gguf`", source, dequantize_save, 10
    )


def run(scratch: Path) -> Iterator[Row]:
    yield memory_row(scratch)
    yield planning_row(scratch)
    yield from torch_rows(scratch)
    yield from gguf_rows(scratch)

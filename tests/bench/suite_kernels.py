"""The conversion kernels on one thread, beside libggml, memset and torch.

As in the daemon, output goes to one reused buffer. Input streams through a buffer too large for
the caches. TENSORD_ISA caps the instruction set.
"""

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bench import native_ggml
from bench.report import Row, take_turns
from support.daemon import BUILD
from support.ggml import TYPE_IDS, Ggml, library_path
from support.numbers import assert_same_bytes

OUTPUT_BYTES = 256 * 1024
INPUT_ELEMENTS = 128 << 20
SAMPLE_ELEMENTS = 4 << 20
ROUNDS = 9
ISA_CAP = os.environ.get("TENSORD_ISA", "auto").lower().encode()

# For each output type, the least ratio to the packaged ggml and the least geometric mean.
GGML_TARGETS = {"f32": (1.3, 4), "f16": (2, 5)}
MEMSET_TYPES = ("Q4_0", "Q8_0", "Q4_K", "Q6_K")
MEMSET_TARGET = 0.65

Bytes = NDArray[np.uint8]


class Pass(ctypes.Structure):
    _fields_ = [("dst", ctypes.c_void_p), ("src", ctypes.c_void_p)] + [
        (name, ctypes.c_size_t)
        for name in ("chunks", "chunk_elements", "block_elements", "block_bytes")
    ]


Runner = Callable[[Pass], object]


def page_aligned(size: int) -> Bytes:
    spare = np.ones(size + 4096, np.uint8)
    return spare[-spare.ctypes.data % 4096 :][:size]


def weights(count: int) -> NDArray[np.float32]:
    return (np.random.default_rng(0).standard_t(4, count) * 0.02).astype(np.float32)


class Bench:
    def __init__(self) -> None:
        self.loops = ctypes.CDLL(str(BUILD / "libbench_kernels.so"))
        self.loops.find_kernel.restype = ctypes.c_void_p
        self.output = page_aligned(OUTPUT_BYTES)
        self.input = page_aligned(2 * INPUT_ELEMENTS)
        self.block = (1, 1)
        self.samples = 0

    def load(self, data: bytes, block: tuple[int, int]) -> None:
        """Repeats the data until the input is full."""
        self.block = block
        size = INPUT_ELEMENTS // block[0] * block[1]
        self.input[:size].reshape(-1, len(data))[:] = np.frombuffer(data, np.uint8)

    def loop(self, name: str, *args: object) -> Runner:
        return lambda work: getattr(self.loops, name)(ctypes.byref(work), *args)

    def kernel(self, dtype: str, to: str) -> Runner:
        kernel = self.loops.find_kernel(ISA_CAP, dtype.encode(), to.encode())
        return self.loop("run_kernel", ctypes.c_void_p(kernel))

    def sample(self, number: int, to: str, elements: int = SAMPLE_ELEMENTS) -> Pass:
        start = number * SAMPLE_ELEMENTS % INPUT_ELEMENTS // self.block[0] * self.block[1]
        chunk = OUTPUT_BYTES // (4 if to == "f32" else 2)
        source = self.input.ctypes.data + start
        return Pass(self.output.ctypes.data, source, elements // chunk, chunk, *self.block)

    def rate(self, runner: Runner, to: str) -> float:
        """Elements a second, on input that has not been read for as long as possible."""
        self.samples += 2
        # Whatever follows code of another vector width starts slowly, so each turn warms up.
        runner(self.sample(self.samples, to, SAMPLE_ELEMENTS // 4))
        work = self.sample(self.samples + 1, to)
        start = time.thread_time()
        runner(work)
        return SAMPLE_ELEMENTS / (time.thread_time() - start)

    def result(self, runner: Runner, to: str) -> bytes:
        self.output[:] = 0
        runner(self.sample(0, to, OUTPUT_BYTES))
        return self.output.tobytes()

    def row(self, dtype: str, to: str, name: str, peer: Runner, target: float | None = None) -> Row:
        kernel = self.kernel(dtype, to)
        if name != "memset":
            assert_same_bytes(self.result(kernel, to), self.result(peer, to), f"{dtype} to {to}")
        ours, theirs, ratio = take_turns(
            lambda: self.rate(kernel, to), lambda: self.rate(peer, to), ROUNDS
        )
        rates = f"{ours / 1e9:.2f}", f"{name}, {theirs / 1e9:.2f}"
        return Row(f"{dtype} to {to}", *rates, ratio, target)


def block_rows(bench: Bench, ggml: Ggml, native: ctypes.CDLL) -> Iterator[Row]:
    """The summaries, and then each type against whichever build of ggml is faster at it."""
    packaged: dict[str, list[float]] = {to: [] for to in GGML_TARGETS}
    best: dict[str, list[float]] = {to: [] for to in GGML_TARGETS}
    rows, matrix = [], weights(1 << 17).reshape(-1, 4096)
    for dtype in TYPE_IDS:
        decoder = "dequantize_row_" + dtype.lower().replace("_k", "_K")
        if not hasattr(ggml.library, decoder):
            continue
        bench.load(ggml.quantize(dtype, matrix), ggml.block(dtype))
        for to in GGML_TARGETS:
            builds = [
                bench.row(dtype, to, name, bench.loop(f"run_ggml_{to}", getattr(library, decoder)))
                for name, library in [
                    ("ggml as packaged", ggml.library),
                    ("ggml built here", native),
                ]
            ]
            rows.append(min(builds, key=lambda row: row.figure))
            packaged[to].append(builds[0].figure)
            best[to].append(rows[-1].figure)
        if dtype in MEMSET_TYPES:
            rows.append(bench.row(dtype, "f32", "memset", bench.loop("run_memset"), MEMSET_TARGET))
    for to, (least, mean) in GGML_TARGETS.items():
        work = f"geometric mean of {len(best[to])} block types to {to}"
        yield Row(work, "", "the faster ggml", statistics.geometric_mean(best[to]), None)
        yield Row(work, "", "ggml as packaged", statistics.geometric_mean(packaged[to]), mean)
        yield Row(f"the weakest of them to {to}", "", "ggml as packaged", min(packaged[to]), least)
    yield from rows


def torch_rows(bench: Bench, torch: Any) -> Iterator[Row]:
    torch.set_num_threads(1)

    def copier(source: Any, target: Any) -> Runner:
        output = torch.from_numpy(bench.output).view(target)
        chunks = torch.from_numpy(bench.input).view(source).split(len(output))

        def copy(work: Pass) -> None:
            first = (work.src - bench.input.ctypes.data) // chunks[0].nbytes
            for chunk in chunks[first : first + work.chunks]:
                output.copy_(chunk)

        return copy

    values = weights(1 << 17)
    bench.load(values.astype(ml_dtypes.bfloat16).tobytes(), (1, 2))
    yield bench.row("BF16", "f16", "torch", copier(torch.bfloat16, torch.float16), 4)
    filled = values * (448 / np.abs(values).max())
    bench.load(filled.astype(ml_dtypes.float8_e4m3fn).tobytes(), (1, 1))
    yield bench.row("F8_E4M3", "bf16", "torch", copier(torch.float8_e4m3fn, torch.bfloat16), 10)


def run(scratch: Path) -> Iterator[Row]:
    bench = Bench()
    if path := library_path():
        yield from block_rows(bench, Ggml(path), native_ggml.build(path, scratch))
    else:
        print("(block types are skipped: they need libggml)")
    try:
        import torch
    except ImportError:
        print("(plain types are skipped: they need torch; set TD_WITH_TORCH=1)")
    else:
        yield from torch_rows(bench, torch)

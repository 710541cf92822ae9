"""The daemon beside nginx, which sends a file of the very bytes that the daemon must produce."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.load import bytes_per_second, nginx, ranges_per_second
from bench.report import Row, take_turns
from support.daemon import Daemon
from support.files import Raw, write_gguf, write_safetensors
from support.ggml import Ggml, library_path
from support.numbers import NUMPY_TYPES, assert_same_bytes, converted

MIB = 1 << 20
SIZE = 32 * MIB
WIDTH = 4096
ROUNDS = 15


def weights(rows: int) -> np.typing.NDArray[np.float32]:
    return (np.random.default_rng(0).standard_t(4, (rows, WIDTH)) * 0.02).astype(np.float32)


def make_cases(models: Path) -> Iterator[tuple[str, str, bytes, float]]:
    """Yields the work, its URL, the bytes that it must give, and the target."""
    half = weights(SIZE // 4 // WIDTH).astype(NUMPY_TYPES["BF16"])
    stored = half.astype(np.float32)
    tensors = {
        "f32": Raw("F32", stored.shape, stored.tobytes()),
        "bf16": Raw("BF16", half.shape, half.tobytes()),
    }
    write_safetensors(models / "plain.safetensors", tensors)
    yield "BF16 to f32", "/models/plain/tensors/bf16?dtype=f32", stored.tobytes(), 0.5

    path = library_path()
    if not path:
        print("(block types are skipped: they need libggml)")
        return
    ggml = Ggml(path)
    rows = SIZE // 2 // WIDTH
    for dtype in ("Q4_K", "Q6_K"):
        blocks = ggml.quantize(dtype, weights(rows // 8)) * 8
        write_gguf(models / f"{dtype}.gguf", {"w": Raw(dtype, (rows, WIDTH), blocks)})
        want = converted(ggml.dequantize(dtype, blocks), "f16")
        yield f"{dtype} to f16", f"/models/{dtype}/tensors/w?dtype=f16", want, 0.5


def stream_row(
    work: str, port: int, url: str, peer: int, file: str, target: float, first: int = -1
) -> Row:
    ours, theirs, ratio = take_turns(
        lambda: bytes_per_second(port, url, SIZE, 0.5),
        lambda: bytes_per_second(peer, file, SIZE, 0.5, first),
        ROUNDS,
    )
    return Row(
        f"{work}, one connection",
        f"{ours / 1e9:.2f} GB/s",
        f"{theirs / 1e9:.2f} GB/s",
        ratio,
        target,
    )


def ranges_row(port: int, url: str, peer: int, file: str, scratch: Path) -> Row:
    ours, theirs, ratio = take_turns(
        lambda: ranges_per_second(port, url, SIZE, 4096, 16, scratch),
        lambda: ranges_per_second(peer, file, SIZE, 4096, 16, scratch),
        ROUNDS,
    )
    return Row("4 KiB ranges, 16 connections", f"{ours:,.0f}/s", f"{theirs:,.0f}/s", ratio, 0.8)


def memory_row(scratch: Path) -> Row:
    tensor = Raw("BF16", (1 << 17, WIDTH), 1024 * MIB)
    with Daemon(write_safetensors(scratch / "large" / "m.safetensors", {"w": tensor})) as daemon:
        bytes_per_second(daemon.port, "/models/m/tensors/w?dtype=f32", 2048 * MIB, 0)
        peak = daemon.peak_resident_bytes() / MIB
    return Row("peak resident, streaming 2 GiB converted", "", "", peak, 64, " MiB", at_most=True)


def run(scratch: Path) -> Iterator[Row]:
    models, files = scratch / "models", scratch / "files"
    files.mkdir()
    cases = list(make_cases(models))
    with Daemon(models) as daemon, nginx(files, scratch) as peer:
        # Stored bytes come from the very same file, since files differ in how they lie in memory.
        (files / "same").symlink_to(models / "plain.safetensors")
        stored, offset = "/models/plain/tensors/f32", daemon.tensors("plain")["f32"]["offset"]
        assert_same_bytes(daemon.get(stored).ok(), (files / "same").read_bytes()[offset:][:SIZE])
        yield stream_row("stored tensor, 32 MiB", daemon.port, stored, peer, "/same", 0.9, offset)
        yield ranges_row(daemon.port, stored, peer, "/same", scratch)
        for number, (work, url, want, target) in enumerate(cases):
            (files / str(number)).write_bytes(want)
            assert_same_bytes(daemon.get(url).ok(), want, work)
            yield stream_row(work, daemon.port, url, peer, f"/{number}", target)
    yield memory_row(scratch)

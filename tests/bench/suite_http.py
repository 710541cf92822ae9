"""The daemon beside nginx, which sends a file of the very bytes that the daemon must produce."""

import os
import ssl
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.load import bytes_per_second, downloads, latency_p99, nginx, ranges_per_second
from bench.report import Row, seconds, take_turns
from support.certificates import make_certificate
from support.containers import read_safetensors
from support.daemon import Daemon
from support.files import Raw, write_gguf, write_safetensors
from support.ggml import Ggml, library_path
from support.numbers import NUMPY_TYPES, assert_same_bytes, converted

MIB = 1 << 20
SIZE = 32 * MIB
WIDTH = 4096
ROUNDS = 11
STORED = "/models/plain/tensors/f32"
WIDENED = "/models/plain/tensors/bf16?dtype=f32"


def weights(rows: int) -> np.typing.NDArray[np.float32]:
    return (np.random.default_rng(0).standard_t(4, (rows, WIDTH)) * 0.02).astype(np.float32)


def make_cases(models: Path) -> Iterator[tuple[str, str, bytes, float]]:
    """Yields the work, its URL, the bytes that it must give, and the target."""
    square = weights(WIDTH).astype(NUMPY_TYPES["BF16"])
    half = square[: SIZE // 4 // WIDTH]
    stored = half.astype(np.float32)
    tensors = {
        "f32": Raw("F32", stored.shape, stored.tobytes()),
        "bf16": Raw("BF16", half.shape, half.tobytes()),
        "square": Raw("BF16", square.shape, square.tobytes()),
    }
    write_safetensors(models / "plain.safetensors", tensors)
    yield "BF16 to f32", WIDENED, stored.tobytes(), 0.7
    columns = np.split(square, 8, axis=1)[3].tobytes()
    yield "1/8 of 4096 columns", "/models/plain/tensors/square?shard=3/8&axis=1", columns, 0.25

    path = library_path()
    if not path:
        print("(block types are skipped: they need libggml)")
        return
    ggml = Ggml(path)
    rows = SIZE // 2 // WIDTH
    for dtype, target in [("Q4_K", 0.8), ("Q6_K", 0.5), ("IQ2_XXS", 0.7)]:
        blocks = ggml.quantize(dtype, weights(rows // 32)) * 32
        write_gguf(models / f"{dtype}.gguf", {"w": Raw(dtype, (rows, WIDTH), blocks)})
        want = converted(ggml.dequantize(dtype, blocks), "f16")
        yield f"{dtype} to f16", f"/models/{dtype}/tensors/w?dtype=f16", want, target


def rate_row(work: str, rates: tuple[float, float, float], target: float) -> Row:
    ours, theirs, ratio = rates
    return Row(work, f"{ours / 1e9:.2f} GB/s", f"{theirs / 1e9:.2f} GB/s", ratio, target)


def stream_row(
    work: str, daemon: Daemon, url: str, peer: int, file: str, target: float, first: int = -1
) -> Row:
    size = int(daemon.request("HEAD", url).headers["Content-Length"])
    rates = take_turns(
        lambda: bytes_per_second(daemon.port, url, size, 0.5, tls=daemon.tls),
        lambda: bytes_per_second(peer, file, size, 0.5, first, daemon.tls),
        ROUNDS,
    )
    return rate_row(work, rates, target)


def range_rates(
    port: int, peer: int, length: int, connections: int, scratch: Path
) -> tuple[float, float, float]:
    return take_turns(
        lambda: ranges_per_second(port, STORED, SIZE, length, connections, scratch),
        lambda: ranges_per_second(peer, "/same", SIZE, length, connections, scratch),
        ROUNDS,
    )


def ranges_row(port: int, peer: int, connections: int, target: float, scratch: Path) -> Row:
    ours, theirs, ratio = range_rates(port, peer, 4096, connections, scratch)
    work = f"4 KiB ranges, {connections} connections"
    return Row(work, f"{ours:,.0f}/s", f"{theirs:,.0f}/s", ratio, target)


def crowd_row(port: int, peer: int, scratch: Path) -> Row:
    length = 16 * MIB
    ours, theirs, ratio = range_rates(port, peer, length, 16, scratch)
    return rate_row("16 MiB ranges, 16 connections", (ours * length, theirs * length, ratio), 0.9)


def latency_row(daemon: Daemon, peer: int, files: Path) -> Row:
    (files / "summary").write_bytes(daemon.get("/models/plain").ok())

    def beside_load(port: int, bulk: str, small: str) -> float:
        with downloads(port, bulk, 8, 30):
            time.sleep(0.2)
            return latency_p99(port, small, 500)

    ours, theirs, ratio = take_turns(
        lambda: beside_load(daemon.port, WIDENED, "/models/plain"),
        lambda: beside_load(peer, "/0", "/summary"),
        ROUNDS,
    )
    work = "metadata beside 8 conversions, 99th percentile"
    return Row(work, f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms", ratio, 2, at_most=True)


def write_layers(path: Path, count: int) -> dict[str, Raw]:
    """Matrices of 8 MiB, each with a small vector between it and the next."""
    matrix = weights(1024).astype(NUMPY_TYPES["BF16"]).tobytes()
    tensors = {}
    for i in range(count):
        tensors[f"{i:03}.norm"] = Raw("BF16", (WIDTH,), matrix[: 2 * WIDTH])
        tensors[f"{i:03}.weight"] = Raw("BF16", (1024, WIDTH), matrix)
    write_safetensors(path, tensors)
    return tensors


def export_row(daemon: Daemon, peer: int, models: Path, files: Path) -> Row:
    tensors = write_layers(models / "layers.safetensors", 16)
    daemon.rescan()
    exported = daemon.get("/models/layers/export").ok()
    assert read_safetensors(exported).tensors.keys() == tensors.keys()
    (files / "layers").symlink_to(models / "layers.safetensors")
    data = sum(tensor.size for tensor in tensors.values())
    assert_same_bytes(exported[-data:], (files / "layers").read_bytes()[-data:])
    rates = take_turns(
        lambda: bytes_per_second(daemon.port, "/models/layers/export", len(exported), 0.5),
        lambda: bytes_per_second(peer, "/layers", data, 0.5, 0),
        ROUNDS,
    )
    return rate_row("export as stored", rates, 0.7)


def cold_row(scratch: Path) -> Row:
    path = scratch / "cold" / "m.safetensors"
    write_layers(path, 128)
    os.sync()

    def evict() -> None:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def export() -> float:
        evict()
        return bytes_per_second(daemon.port, "/models/m/export", size, 0)

    def dd() -> float:
        evict()
        command = ["dd", f"if={path}", "of=/dev/null", "bs=1M", "status=none"]
        return size / seconds(lambda: subprocess.run(command, check=True))

    with Daemon(path) as daemon:
        size = int(daemon.request("HEAD", "/models/m/export").headers["Content-Length"])
        return rate_row(
            "export from a cold page cache, against dd", take_turns(export, dd, 21), 0.8
        )


def tls_row(models: Path, files: Path, offset: int, scratch: Path) -> Row:
    pair = make_certificate(scratch, "bench")
    tls = ssl.create_default_context(cafile=pair[0])
    with (
        Daemon(models, "--tls-cert", pair[0], "--tls-key", pair[1], tls=tls) as daemon,
        nginx(files, scratch, pair) as peer,
    ):
        return stream_row("stored tensor over TLS", daemon, STORED, peer, "/same", 0.9, offset)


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
    with Daemon(models, "--idle-timeout", 3600) as daemon, nginx(files, scratch) as peer:
        # Stored bytes come from the very same file, since files differ in how they lie in memory.
        (files / "same").symlink_to(models / "plain.safetensors")
        offset = daemon.tensors("plain")["f32"]["offset"]
        assert_same_bytes(daemon.get(STORED).ok(), (files / "same").read_bytes()[offset:][:SIZE])
        yield stream_row("stored tensor", daemon, STORED, peer, "/same", 0.95, offset)
        with Daemon(models, "--sendfile=true") as direct:
            yield stream_row("the same with sendfile", direct, STORED, peer, "/same", 0.95, offset)
        yield crowd_row(daemon.port, peer, scratch)
        yield ranges_row(daemon.port, peer, 16, 1.0, scratch)
        yield ranges_row(daemon.port, peer, 256, 0.6, scratch)
        for number, (work, url, want, target) in enumerate(cases):
            (files / str(number)).write_bytes(want)
            assert_same_bytes(daemon.get(url).ok(), want, work)
            yield stream_row(work, daemon, url, peer, f"/{number}", target)
        yield export_row(daemon, peer, models, files)
        yield latency_row(daemon, peer, files)
    yield tls_row(models, files, offset, scratch)
    yield cold_row(scratch)
    yield memory_row(scratch)

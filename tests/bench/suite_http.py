"""The daemon beside nginx, which sends a file of the very bytes that the daemon must produce."""

import os
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bench.load import (
    Meter,
    Nginx,
    bytes_per_second,
    downloads,
    latency_p99,
    nginx,
    ranges_per_second,
)
from bench.report import Row, fastest, seconds, take_turns
from support.certificates import make_certificate
from support.containers import read_safetensors
from support.daemon import Daemon
from support.files import Raw, write_gguf, write_safetensors
from support.ggml import Ggml, library_path
from support.numbers import NUMPY_TYPES, assert_same_bytes, converted

MIB = 1 << 20
SIZE = 32 * MIB
WIDTH = 4096
ROUNDS, TURN_SECONDS = 11, 0.2
WRK_ROUNDS = 5  # whose turns cannot be shorter than a second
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
    yield "BF16 to f32", WIDENED, stored.tobytes(), 0.6
    columns = np.split(square, 8, axis=1)[3].tobytes()
    yield (
        "one eighth of 4096 columns",
        "/models/plain/tensors/square?shard=3/8&axis=1",
        columns,
        0.3,
    )

    path = library_path()
    if not path:
        print("(block types are skipped: they need libggml)")
        return
    ggml = Ggml(path)
    rows = SIZE // 2 // WIDTH
    for dtype in ("Q4_K", "Q6_K", "IQ2_XXS"):
        blocks = ggml.quantize(dtype, weights(rows // 32)) * 32
        write_gguf(models / f"{dtype}.gguf", {"w": Raw(dtype, (rows, WIDTH), blocks)})
        want = converted(ggml.dequantize(dtype, blocks), "f16")
        yield f"{dtype} to f16", f"/models/{dtype}/tensors/w?dtype=f16", want, 0.6


def byte_cell(rate: float, meter: Meter) -> str:
    return f"{rate / 1e9:.2f} GB/s ({meter.cpu_seconds * 1e9:.2f} s/GB)"


def request_cell(rate: float, meter: Meter) -> str:
    return f"{rate:,.0f}/s ({meter.cpu_seconds * 1e6:.0f} µs each)"


def length_of(daemon: Daemon, url: str) -> int:
    return int(daemon.request("HEAD", url).headers["Content-Length"])


def stream_row(
    work: str,
    daemon: Daemon,
    url: str,
    peer: Nginx,
    file: str,
    target: float | None,
    first: int = -1,
    check: str | None = None,
) -> Row:
    """nginx sends as many bytes of `file`, from `first` on if that is given."""
    size = length_of(daemon, url)

    def from_nginx(port: int, seconds: float = TURN_SECONDS) -> float:
        return bytes_per_second(port, file, size, seconds, first, daemon.tls)

    settings, port = peer.fastest(lambda port: from_nginx(port, TURN_SECONDS / 2))
    ours = Meter(
        daemon,
        lambda: bytes_per_second(daemon.port, url, size, TURN_SECONDS, tls=daemon.tls, check=check),
    )
    theirs = Meter(peer, lambda: from_nginx(port))
    a, b, ratio = take_turns(ours, theirs, ROUNDS)
    return Row(work, byte_cell(a, ours), f"{byte_cell(b, theirs)}; {settings}", ratio, target)


def wrk_row(
    work: str,
    daemon: Daemon,
    peer: Nginx,
    rate: Callable[[int, str], float],
    cell: Callable[[float, Meter], str],
    target: float | None,
    settings: str | None = None,
) -> Row:
    """`rate` is given a port and the URL of the stored tensor there."""
    settings = settings or peer.fastest(lambda port: rate(port, "/same"), tries=1)[0]
    port = peer.ports[settings]
    ours = Meter(daemon, lambda: rate(daemon.port, STORED))
    theirs = Meter(peer, lambda: rate(port, "/same"))
    a, b, ratio = take_turns(ours, theirs, WRK_ROUNDS)
    return Row(work, cell(a, ours), f"{cell(b, theirs)}; {settings}", ratio, target)


def ranges_rows(
    daemon: Daemon, peer: Nginx, connections: int, target: float, scratch: Path
) -> Iterator[Row]:
    """The target is set against an nginx that, like tensord, looks at the file for each request."""

    def rate(port: int, url: str) -> float:
        return ranges_per_second(port, url, SIZE, 4096, connections, scratch)

    work = f"4 KiB ranges, {connections} connections"
    yield wrk_row(work, daemon, peer, rate, request_cell, None)
    work += ", nginx not tuned"
    yield wrk_row(work, daemon, peer, rate, request_cell, target, "sendfile, tcp_nopush")


def crowd_row(daemon: Daemon, peer: Nginx, scratch: Path) -> Row:
    def rate(port: int, url: str) -> float:
        return 16 * MIB * ranges_per_second(port, url, SIZE, 16 * MIB, 16, scratch)

    return wrk_row("16 MiB ranges, 16 connections", daemon, peer, rate, byte_cell, 0.6)


def latency_row(daemon: Daemon, peer: Nginx, files: Path) -> Row:
    (files / "summary").write_bytes(daemon.get("/models/plain").ok())

    def beside_load(port: int, bulk: str = "/0", small: str = "/summary") -> float:
        with downloads(port, bulk, 8, 30):
            time.sleep(0.2)
            return latency_p99(port, small, 300)

    settings, port = peer.fastest(lambda port: 1 / beside_load(port), tries=1)
    ours, theirs, ratio = take_turns(
        lambda: beside_load(daemon.port, WIDENED, "/models/plain"),
        lambda: beside_load(port),
        WRK_ROUNDS,
    )
    work = "latency of metadata beside 8 conversions, 99th percentile"
    cells = f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms; {settings}"
    return Row(work, *cells, ratio, 2, at_most=True)


def write_layers(path: Path, count: int) -> dict[str, Raw]:
    """Matrices of 8 MiB, each with a small vector between it and the next."""
    matrix = weights(1024).astype(NUMPY_TYPES["BF16"]).tobytes()
    tensors = {}
    for i in range(count):
        tensors[f"{i:03}.norm"] = Raw("BF16", (WIDTH,), matrix[: 2 * WIDTH])
        tensors[f"{i:03}.weight"] = Raw("BF16", (1024, WIDTH), matrix)
    write_safetensors(path, tensors)
    return tensors


def export_row(daemon: Daemon, peer: Nginx, models: Path, files: Path) -> Row:
    tensors = write_layers(models / "layers.safetensors", 16)
    daemon.rescan()
    exported = daemon.get("/models/layers/export").ok()
    assert read_safetensors(exported).tensors.keys() == tensors.keys()
    (files / "layers").symlink_to(models / "layers.safetensors")
    data = sum(tensor.size for tensor in tensors.values())
    assert_same_bytes(exported[-data:], (files / "layers").read_bytes()[-data:])
    url = f"/models/layers/export?range={len(exported) - data}-"
    return stream_row("export as stored", daemon, url, peer, "/layers", 0.6, 0)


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

    def dd(options: str) -> float:
        evict()
        command = ["dd", f"if={path}", "of=/dev/null", "status=none", *options.split()]
        return size / seconds(lambda: subprocess.run(command, check=True))

    with Daemon(path) as daemon:
        size = length_of(daemon, "/models/m/export")
        options, ours = fastest(["bs=128K", "bs=1M", "bs=8M"], dd), Meter(daemon, export)
        a, b, ratio = take_turns(ours, lambda: dd(options), 5)
    peer = f"{b / 1e9:.2f} GB/s; `dd {options}`"
    return Row("1 GiB export from a cold page cache", byte_cell(a, ours), peer, ratio, 0.8)


def tls_row(models: Path, files: Path, offset: int, scratch: Path) -> Row:
    pair = make_certificate(scratch, "bench")
    tls = ssl.create_default_context(cafile=pair[0])
    with (
        Daemon(models, "--tls-cert", pair[0], "--tls-key", pair[1], tls=tls) as daemon,
        nginx(files, scratch, pair) as peer,
    ):
        return stream_row("the stored tensor over TLS", daemon, STORED, peer, "/same", 0.9, offset)


def memory_row(scratch: Path) -> Row:
    tensor = Raw("BF16", (1 << 17, WIDTH), 1024 * MIB)
    with Daemon(write_safetensors(scratch / "large" / "m.safetensors", {"w": tensor})) as daemon:
        bytes_per_second(daemon.port, "/models/m/tensors/w?dtype=f32", 2048 * MIB, 0)
        peak = daemon.peak_resident_bytes() / MIB
    return Row(
        "peak resident memory, sending 2 GiB converted", "", "", peak, 64, " MiB", at_most=True
    )


def run(scratch: Path) -> Iterator[Row]:
    models, files = scratch / "models", scratch / "files"
    files.mkdir()
    cases = list(make_cases(models))
    with Daemon(models, "--idle-timeout", 3600) as daemon, nginx(files, scratch) as peer:
        # Stored bytes come from the very same file, since files differ in how they lie in memory.
        (files / "same").symlink_to(models / "plain.safetensors")
        offset = daemon.tensors("plain")["f32"]["offset"]
        assert_same_bytes(daemon.get(STORED).ok(), (files / "same").read_bytes()[offset:][:SIZE])
        revision = f"?revision={daemon.model('plain')['revision']}"
        work, check = (
            "stored tensor, to a client that checks afterwards",
            f"/models/plain{revision}",
        )
        yield stream_row(work, daemon, STORED + revision, peer, "/same", 0.9, offset, check)
        yield stream_row("stored tensor, to any client", daemon, STORED, peer, "/same", 0.6, offset)
        yield export_row(daemon, peer, models, files)
        for number, (work, url, want, target) in enumerate(cases):
            (files / str(number)).write_bytes(want)
            assert_same_bytes(daemon.get(url).ok(), want, work)
            yield stream_row(work, daemon, url, peer, f"/{number}", target)
        yield from ranges_rows(daemon, peer, 16, 1.06, scratch)
        yield from ranges_rows(daemon, peer, 256, 0.75, scratch)
        yield crowd_row(daemon, peer, scratch)
        yield latency_row(daemon, peer, files)
    yield tls_row(models, files, offset, scratch)
    yield cold_row(scratch)
    yield memory_row(scratch)

"""The daemon's conversions with device=cpu, cuda and auto, and the GPU memory that it holds.

A cell gives GB/s and, in brackets, the daemon's CPU seconds for each GB. TD_SERVE_OPTIONS holds
further options for the daemon, such as --cuda-memory=256M.
"""

import contextlib
import functools
import http.client
import mmap
import os
import shlex
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.load import Meter, nginx
from bench.report import Row
from bench.suite_decode import random_blocks
from support import gpus, loras, quantized
from support.daemon import Daemon, wait_until
from support.files import Raw, write_gguf
from support.numbers import assert_same_bytes

ROWS, COLUMNS = 14336, 4096  # the largest matrix in a layer of Llama 3 8B
REPEATS = 28  # one band of rows is generated and repeated, which is much quicker
DEVICES, CONNECTIONS = ("cpu", "cuda", "auto"), (1, 8)
ROUNDS, SECONDS = 5, 0.2
IDLE_SECONDS = 20  # longer than the daemon keeps a card that it does not use
Q4_K, LARGE_MERGE = "Q4_K to bf16", "rank-128 merge"


def write_quantized(directory: Path, layer: quantized.Layer, rows_axis: int) -> None:
    for name in layer.tensors.keys() - {"g_idx"}:
        layer.tensors[name] = np.concatenate([layer.tensors[name]] * REPEATS, rows_axis)
    layer.write(directory)


def write_models(root: Path) -> dict[str, str]:
    """Returns the request for each kind of work."""
    band = (ROWS // REPEATS, COLUMNS)
    blocks = random_blocks(ROWS * COLUMNS)
    write_gguf(root / "q4.gguf", {"w": Raw("Q4_K", (ROWS, COLUMNS), blocks)})
    write_quantized(root / "gptq", quantized.gptq(band), 1)
    write_quantized(root / "awq", quantized.awq(band), 1)
    fp8 = quantized.fp8_block(band)
    fp8.tensors["weight"].view(np.uint8)[...] &= 0xFE  # a real model has no NaN
    write_quantized(root / "fp8", fp8, 0)
    module = loras.LAYER + "mlp.up_proj"
    weight = np.tile(loras.normal(*band, dtype="BF16"), (REPEATS, 1))
    loras.write_base(root / "base", {f"{module}.weight": weight})
    for rank in (16, 128):
        factors = loras.pair(module, ROWS, COLUMNS, rank=rank)
        loras.write_peft(root / f"rank{rank}", factors, r=rank)
    base = f"/models/base/tensors/{module}.weight"
    return {
        Q4_K: "/models/q4.gguf/tensors/w?dtype=bf16",
        "BF16 to f16": f"{base}?dtype=f16",
        "GPTQ to bf16": "/models/gptq/tensors/l.weight?dtype=bf16",
        "AWQ to bf16": "/models/awq/tensors/l.weight?dtype=bf16",
        "scaled FP8 to bf16": "/models/fp8/tensors/l.weight?dtype=bf16",
        "rank-16 merge": f"{base}?dtype=bf16&lora=rank16",
        LARGE_MERGE: f"{base}?dtype=bf16&lora=rank128",
    }


def download(port: int, target: str) -> tuple[float, float, list[str]]:
    """Fetches for SECONDS. Returns the GB, the GB/s and the device of each answer."""
    buffer, total, devices = bytearray(1 << 20), 0, []
    start = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while not total or time.perf_counter() - start < SECONDS:
            connection.request("GET", target)
            answer = connection.getresponse()
            assert answer.status == 200, (target, answer.read(600))
            devices.append(answer.headers.get("X-Tensor-Device", ""))
            while got := answer.readinto(buffer):
                total += got
            assert not answer.length, f"{target} ended early"
    return total / 1e9, total / 1e9 / (time.perf_counter() - start), devices


def download_at_once(
    clients: Executor, port: int, target: str, connections: int
) -> tuple[float, float, list[str]]:
    each = clients.map(download, [port] * connections, [target] * connections)
    sizes, rates, devices = zip(*each, strict=True)
    return sum(sizes), sum(rates), sum(devices, [])


@dataclass
class Figures:
    rate: float
    cpu_seconds: float  # for each GB
    gpu_share: float  # of the answers

    def __str__(self) -> str:
        return f"{self.rate:.2f} ({self.cpu_seconds:.2f})"


def measure(clients: Executor, daemon: Daemon, target: str, connections: int) -> dict[str, Figures]:
    """Medians by device. The devices take turns, which spreads a machine's noise."""

    def once(device: str) -> tuple[float, float, float]:
        before = daemon.cpu_seconds()
        size, rate, used = download_at_once(
            clients, daemon.port, f"{target}&device={device}", connections
        )
        return rate, (daemon.cpu_seconds() - before) / size, used.count("cuda") / len(used)

    rounds = [{device: once(device) for device in DEVICES} for _ in range(ROUNDS)]
    return {
        device: Figures(*map(statistics.median, zip(*(r[device] for r in rounds), strict=True)))
        for device in DEVICES
    }


def expect_the_same_bytes(daemon: Daemon, work: str, target: str) -> None:
    want = daemon.get(f"{target}&device=cpu").ok()
    assert len(want) == 2 * ROWS * COLUMNS
    for device in ("cuda", "auto"):
        assert_same_bytes(daemon.get(f"{target}&device={device}").ok(), want, (work, device))


def rate_row(work: str, connections: int, by: dict[str, Figures]) -> Row:
    cpu, cuda, auto = (by[device] for device in DEVICES)
    note = "" if cuda.gpu_share == 1 else f", only {cuda.gpu_share:.0%} on the GPU"
    ours = f"cuda {cuda}{note}; auto {auto}, {auto.gpu_share:.0%} on the GPU"
    return Row(f"{work}, {connections} conn.", ours, f"cpu {cpu}", cuda.rate / cpu.rate, None)


def target_rows(table: dict[tuple[str, int], dict[str, Figures]]) -> Iterator[Row]:
    for connections in CONNECTIONS:
        cpu, cuda, _ = table[Q4_K, connections].values()
        work = f"{Q4_K}, {connections} conn."
        yield Row(f"{work}: rate", "cuda", "cpu", cuda.rate / cpu.rate, 1)
        spent = cuda.cpu_seconds / cpu.cpu_seconds
        yield Row(f"{work}: CPU time", "cuda", "cpu", spent, 0.75, at_most=True)
    cpu, cuda, _ = table[LARGE_MERGE, 1].values()
    yield Row(f"{LARGE_MERGE}, 1 conn.: rate", "cuda", "cpu", cuda.rate / cpu.rate, 3)
    ratio, work, connections = min(
        (by["auto"].rate / max(by["cpu"].rate, by["cuda"].rate), *key) for key, by in table.items()
    )
    yield Row(f"auto's worst: {work}, {connections} conn.", "auto", "the better one", ratio, 0.9)


def nginx_rows(clients: Executor, root: Path, scratch: Path) -> Iterator[Row]:
    """What loopback and these clients allow."""

    def rate(port: int, connections: int = 1) -> float:
        return download_at_once(clients, port, "/base/model.safetensors", connections)[1]

    with nginx(root, scratch) as peer:
        settings, port = peer.fastest(rate, tries=1)
        for connections in CONNECTIONS:
            meter = Meter(peer, functools.partial(rate, port, connections))
            median = statistics.median(meter() for _ in range(ROUNDS))
            cell = f"nginx ({meter.cpu_seconds:.2f}); {settings}"
            yield Row(f"stored bytes, {connections} conn.", "", cell, median, None, " GB/s")


def daemon_rows(clients: Executor, root: Path, works: dict[str, str]) -> Iterator[Row]:
    options, others_mib = shlex.split(os.environ.get("TD_SERVE_OPTIONS", "")), gpus.used_mib()
    with Daemon(root, *options, env=gpus.WITH_GPU) as daemon:

        def memory_row(when: str) -> Row:
            pages = int(Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[1])
            daemon_mib, host_mib = gpus.used_mib() - others_mib, pages * mmap.PAGESIZE >> 20
            return Row(
                f"GPU memory {when}", f"{host_mib} MiB resident", "", daemon_mib, None, " MiB"
            )

        def converts_on_the_gpu() -> bool:
            answer = daemon.get(works[Q4_K] + "&device=cuda")
            return bool(answer.ok()) and answer.headers["X-Tensor-Device"] == "cuda"

        yield memory_row("before any work")
        start = time.perf_counter()
        wait_until(converts_on_the_gpu)
        yield Row("first answer from the GPU", "", "", time.perf_counter() - start, None, " s")
        table = {}
        for work, target in works.items():
            expect_the_same_bytes(daemon, work, target)
            for connections in CONNECTIONS:
                table[work, connections] = measure(clients, daemon, target, connections)
                yield rate_row(work, connections, table[work, connections])
        start = time.perf_counter()
        yield memory_row("at work")
        yield from target_rows(table)
        gpu = daemon.get("/info").json()["devices"][1]
        yield Row("chunks that fell back to the CPU", "", "", gpu["fallbacks"], None)
        assert not gpu["errors"], daemon.log[-600:]
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: gpus.used_mib() - others_mib <= gpus.IDLE_MIB, IDLE_SECONDS)
        yield memory_row(f"after {time.perf_counter() - start:.0f} idle seconds")


def run(scratch: Path) -> Iterator[Row]:
    if not gpus.card():
        print("(skipped: there is no GPU)")
        return
    root = scratch / "served"
    with ProcessPoolExecutor(max(CONNECTIONS)) as clients:  # threads would compete for the GIL
        clients.submit(int).result()  # they are forked now, before this process has sockets
        works = write_models(root)
        yield from daemon_rows(clients, root, works)
        yield from nginx_rows(clients, root, scratch)

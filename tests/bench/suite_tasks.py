"""Whole tasks, beside the best that a client can do with nginx and multipart ranges.

That client is given the file's table for nothing, and its time includes its own decoding.
"""

import contextlib
import http.client
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bench.load import Nginx, nginx
from bench.report import CORES, THREAD_COUNTS, Row, counted, fastest, seconds
from bench.suite_http import WIDTH, weights
from support.containers import read_safetensors
from support.daemon import Daemon
from support.files import Raw, write_gguf, write_safetensors
from support.ggml import Ggml, library_path

RANGES_A_REQUEST = 350  # as many as fit the 8 KiB that nginx allows a header
ROUNDS = 5


class Client:
    """Each thread that uses it has a connection. It notes the length of each answer."""

    def __init__(self, port: int, threads: int = 1) -> None:
        self.pool = ThreadPoolExecutor(threads)
        self.lengths: list[int] = []
        self._port = port
        self._connections: dict[int, http.client.HTTPConnection] = {}

    def close(self) -> None:
        self.pool.shutdown()
        for connection in self._connections.values():
            connection.close()

    def get(self, target: str, spans: Sequence[tuple[int, int]] = ()) -> bytes:
        connection = self._connections.setdefault(
            threading.get_ident(), http.client.HTTPConnection("127.0.0.1", self._port)
        )
        ranges = ",".join(f"{first}-{first + length - 1}" for first, length in spans)
        connection.request("GET", target, headers={"Range": f"bytes={ranges}"} if spans else {})
        answer = connection.getresponse()
        body = answer.read()
        assert answer.status == (206 if spans else 200), body[:300]
        self.lengths.append(len(body))
        return body

    def gather(self, target: str, spans: Sequence[tuple[int, int]]) -> bytes:
        parts = []
        for start in range(0, len(spans), RANGES_A_REQUEST):
            batch = spans[start : start + RANGES_A_REQUEST]
            body, at = self.get(target, batch), 0
            for _, length in batch:
                at = body.index(b"\r\n\r\n", at) + 4 if len(batch) > 1 else 0
                parts.append(memoryview(body)[at : at + length])
                at += length
        return b"".join(parts)


Task = Callable[[Client], object]
Result = TypeVar("Result")


def once(port: int, task: Callable[[Client], Result]) -> Result:
    with contextlib.closing(Client(port)) as client:
        return task(client)


def compare(work: str, port: int, ours: Task, peer: Nginx, ways: Sequence[Task]) -> Row:
    """The quickest round of each, since a delayed acknowledgement often costs the peer 40 ms."""

    def timed(port: int, task: Task, threads: int = 1) -> tuple[float, str]:
        with contextlib.closing(Client(port, threads)) as client:
            elapsed = seconds(lambda: task(client))
        cost = f"{counted(len(client.lengths), 'request')}, {sum(client.lengths) / 1e6:,.2f} MB"
        return elapsed, f"{cost}, {elapsed * 1e3:,.1f} ms"

    settings, best = peer.fastest(lambda port: 1 / timed(port, ways[0], CORES)[0], tries=1)
    way, threads = fastest(itertools.product(ways, THREAD_COUNTS), lambda w: 1 / timed(best, *w)[0])
    rounds = [(timed(port, ours), timed(best, way, threads)) for _ in range(ROUNDS)]
    (mine, cell), (theirs, other) = min(a for a, _ in rounds), min(b for _, b in rounds)
    return Row(
        work, cell, f"{other}; {settings}; {counted(threads, 'thread')}", theirs / mine, None
    )


def write_llama(path: Path) -> None:
    """Two layers as wide as those of an 8B model, with one NaN late in the file."""
    shapes = {f"self_attn.{p}_proj": (WIDTH, WIDTH) for p in "qkvo"}
    shapes |= {"mlp.gate_proj": (14336, WIDTH), "mlp.up_proj": (14336, WIDTH)}
    shapes |= {"mlp.down_proj": (WIDTH, 14336)}
    values = weights(14336).astype(np.float16).reshape(-1)
    tensors = {
        f"model.layers.{layer}.{part}.weight": Raw("F16", shape, values[: np.prod(shape)].tobytes())
        for layer in range(2)
        for part, shape in shapes.items()
    }
    values[12345] = np.nan
    tensors["model.layers.1.mlp.down_proj.weight"] = Raw("F16", (WIDTH, 14336), values.tobytes())
    write_safetensors(path, tensors)


def whole(client: Client, info: Any) -> NDArray[np.float16]:
    data = client.get("/llama.safetensors", [(info["offset"], info["bytes"])])
    return np.frombuffer(data, np.float16).reshape(info["shape"])


def rank_row(daemon: Daemon, peer: Nginx) -> Row:
    table = daemon.tensors("llama")
    target = "/models/llama/export?shard=3/8&split=*.o_proj.*:1&split=*.down_proj.*:1&split=*:0"

    def part(client: Client, name: str, multipart: bool) -> bytes:
        info, by_columns = table[name], ".o_proj" in name or ".down_proj" in name
        if by_columns and not multipart:
            return np.split(whole(client, info), 8, axis=1)[3].tobytes()
        runs = info["shape"][0] if by_columns else 1
        size = info["bytes"] // runs // 8
        spans = [(info["offset"] + (8 * run + 3) * size, size) for run in range(runs)]
        return client.gather("/llama.safetensors", spans)

    def rank(client: Client, multipart: bool) -> dict[str, bytes]:
        parts = client.pool.map(lambda name: part(client, name, multipart), table)
        return dict(zip(table, parts, strict=True))

    exported = read_safetensors(daemon.get(target).ok()).tensors
    ways = [lambda c: rank(c, False), lambda c: rank(c, True)]
    assert once(peer.ports["sendfile"], ways[1]) == {name: t.data for name, t in exported.items()}
    work = "one rank of 8, from 973 MB of Llama layers"
    return compare(work, daemon.port, lambda c: c.get(target), peer, ways)


def nan_row(daemon: Daemon, peer: Nginx) -> Row:
    table = daemon.tensors("llama")

    def search(client: Client) -> list[str]:
        # Comparing bits is several times as fast as isnan on halves.
        def has_nan(name: str) -> bool:
            return bool((whole(client, table[name]).view(np.uint16) & 0x7FFF).max() > 0x7C00)

        return list(itertools.compress(table, client.pool.map(has_nan, table)))

    found = [t["name"] for t in daemon.get("/models/llama/stats").json()["tensors"] if t["nan"]]
    assert found == once(peer.ports["sendfile"], search) != []
    return compare(
        "finding the tensor with a NaN among them",
        daemon.port,
        lambda c: c.get("/models/llama/stats"),
        peer,
        [search],
    )


def rows_row(daemon: Daemon, peer: Nginx, ggml: Ggml) -> Row:
    info = daemon.tensors("embedding")["w"]
    size = info["bytes"] // info["shape"][0]
    rows = np.random.default_rng(0).integers(0, info["shape"][0], 512).tolist()
    target = f"/models/embedding/tensors/w?dtype=f32&rows={','.join(map(str, rows))}"

    def decode(client: Client) -> NDArray[np.float32]:
        spans = [(info["offset"] + row * size, size) for row in rows]
        return ggml.dequantize("Q4_K", client.gather("/embedding.gguf", spans))

    assert once(peer.ports["sendfile"], decode).tobytes() == daemon.get(target).ok()
    work = "512 rows of a Q4_K embedding, as f32"
    return compare(work, daemon.port, lambda c: c.get(target), peer, [decode])


def run(scratch: Path) -> Iterator[Row]:
    models, path = scratch / "models", library_path()
    write_llama(models / "llama.safetensors")
    if path:
        blocks = Ggml(path).quantize("Q4_K", weights(128)) * 1000
        write_gguf(models / "embedding.gguf", {"w": Raw("Q4_K", (128_000, WIDTH), blocks)})
    with Daemon(models, "--stats-cache", 0) as daemon, nginx(models, scratch) as peer:
        yield rank_row(daemon, peer)
        if path:
            yield rows_row(daemon, peer, Ggml(path))
        else:
            print("(embedding rows are skipped: they need libggml)")
        yield nan_row(daemon, peer)

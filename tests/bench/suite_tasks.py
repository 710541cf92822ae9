"""Whole tasks, beside the best that a client can do with nginx and multipart ranges.

That client is given the file's table for nothing, and its time includes its own decoding.
"""

import contextlib
import http.client
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.load import nginx
from bench.report import Row, seconds
from bench.suite_http import WIDTH, weights
from support.containers import read_safetensors
from support.daemon import Daemon
from support.files import Raw, write_gguf, write_safetensors
from support.ggml import Ggml, library_path

RANGES_A_REQUEST = 350  # as many as fit the 8 KiB that nginx allows a header
ROUNDS = 7


class Client:
    """Counts its requests, and the bytes of their answers."""

    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.requests = self.received = 0

    def get(self, target: str, spans: Sequence[tuple[int, int]] = ()) -> bytes:
        ranges = ",".join(f"{first}-{first + length - 1}" for first, length in spans)
        self.connection.request(
            "GET", target, headers={"Range": f"bytes={ranges}"} if spans else {}
        )
        answer = self.connection.getresponse()
        body = answer.read()
        assert answer.status == (206 if spans else 200), body[:300]
        self.requests += 1
        self.received += len(body)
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


def compare(work: str, port: int, ours: Task, peer: int, ways: Sequence[Task]) -> Row:
    """The quickest round of each, since a delayed acknowledgement often costs the peer 40 ms."""
    costs = {}

    def timed(port: int, task: Task) -> float:
        client = Client(port)
        with contextlib.closing(client.connection):
            elapsed = seconds(lambda: task(client))
        costs[task] = f"{client.requests:,} requests, {client.received / 1e6:,.3f} MB"
        return elapsed

    rounds = [[timed(port, ours), *(timed(peer, way) for way in ways)] for _ in range(ROUNDS)]
    mine, *others = map(min, zip(*rounds, strict=True))
    theirs = min(others)
    best = ways[others.index(theirs)]
    cells = f"{costs[ours]}, {mine * 1e3:.1f} ms", f"{costs[best]}, {theirs * 1e3:.1f} ms"
    return Row(work, *cells, theirs / mine, None)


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


def rank_row(daemon: Daemon, peer: int) -> Row:
    table = daemon.tensors("llama")
    target = "/models/llama/export?shard=3/8&split=*.o_proj.*:1&split=*.down_proj.*:1&split=*:0"

    def rank(client: Client, multipart: bool) -> dict[str, bytes]:
        parts = {}
        for name, info in table.items():
            by_columns = ".o_proj" in name or ".down_proj" in name
            if by_columns and not multipart:
                parts[name] = np.split(whole(client, info), 8, axis=1)[3].tobytes()
                continue
            runs = info["shape"][0] if by_columns else 1
            size = info["bytes"] // runs // 8
            spans = [(info["offset"] + (8 * run + 3) * size, size) for run in range(runs)]
            parts[name] = client.gather("/llama.safetensors", spans)
        return parts

    exported = read_safetensors(daemon.get(target).ok()).tensors
    assert rank(Client(peer), True) == {name: t.data for name, t in exported.items()}
    ways = [lambda c: rank(c, True), lambda c: rank(c, False)]
    return compare("one rank of 8", daemon.port, lambda c: c.get(target), peer, ways)


def nan_row(daemon: Daemon, peer: int) -> Row:
    table = daemon.tensors("llama")

    def search(client: Client) -> list[str]:
        # Comparing bits is several times as fast as isnan on halves.
        bits = ((name, whole(client, info).view(np.uint16)) for name, info in table.items())
        return [name for name, each in bits if (each & 0x7FFF).max() > 0x7C00]

    found = [t["name"] for t in daemon.get("/models/llama/stats").json()["tensors"] if t["nan"]]
    assert found == search(Client(peer)) != []
    return compare(
        "finding a NaN", daemon.port, lambda c: c.get("/models/llama/stats"), peer, [search]
    )


def rows_row(daemon: Daemon, peer: int, ggml: Ggml) -> Row:
    info = daemon.tensors("embedding")["w"]
    size = info["bytes"] // info["shape"][0]
    rows = np.random.default_rng(0).integers(0, info["shape"][0], 512).tolist()
    target = f"/models/embedding/tensors/w?dtype=f32&rows={','.join(map(str, rows))}"

    def decode(client: Client) -> NDArray[np.float32]:
        spans = [(info["offset"] + row * size, size) for row in rows]
        return ggml.dequantize("Q4_K", client.gather("/embedding.gguf", spans))

    assert decode(Client(peer)).tobytes() == daemon.get(target).ok()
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
